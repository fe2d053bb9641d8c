# The same cluster with NVIDIA GPUs, which the ranks take in turn.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --wait

x-node: &node
  image: &image ${COMPOSE_PROJECT_NAME}-node-gpu
  environment:
    HERDS_REBUILD: >-
      HERDS_PYTHON={python} docker compose -f docker-compose.yml -f docker-compose.gpu.yml
      up --build --wait
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  setup:
    image: *image
    build:
      args:
        EXTRAS: cuda${HERDS_CUDA:-12} ${HERDS_EXTRAS:-}
  node0: *node
  node1: *node
  node2: *node
  node3: *node
