# A HERDS cluster on this machine, as `herdsctl init --compose 4` writes it.
#
#   docker compose up --wait
#
# That leaves peers.yaml and the credentials here, for `herds.connect` and `herdsctl`.

x-image: &image
  image: ${COMPOSE_PROJECT_NAME}-node
  pull_policy: never

x-node: &node
  <<: *image
  depends_on:
    setup: {condition: service_completed_successfully}
  environment:
    HERDS_REBUILD: HERDS_PYTHON={python} docker compose up --build --wait
  restart: unless-stopped
  init: true
  mem_limit: ${HERDS_MEMORY:-0}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # It rotates.

x-health: &health
  interval: 10s
  timeout: 20s
  start_period: 10m  # A long journal takes a while to recover.

services:
  setup:
    <<: *image
    build:
      context: ${HERDS_SOURCE:-.}
      dockerfile: deploy/Dockerfile
      args:
        BASE: ${HERDS_BASE:-python:${HERDS_PYTHON:-3.11}-slim}
        BUILDER: ${HERDS_BUILDER:-${HERDS_BASE:-python:${HERDS_PYTHON:-3.11}-slim}}
        EXTRAS: ${HERDS_EXTRAS:-}
        PACKAGES: ${HERDS_PACKAGES:-}
    command: >-
      python3 -m herds_cli.compose_setup /host /etc/herds
      --nodes=4 --copies=2 --port=7400 --host-port=7400
    user: root
    network_mode: none
    volumes: [".:/host", "config:/etc/herds"]

  node0:
    <<: *node
    command: herds-node --rank=0 --data-dir=/var/lib/herds
    healthcheck: {<<: *health, test: [CMD, herdsctl, health, "0"]}
    ports: ["127.0.0.1:7400:7400"]
    volumes: ["config:/etc/herds:ro", "data0:/var/lib/herds"]

  node1:
    <<: *node
    command: herds-node --rank=1 --data-dir=/var/lib/herds
    healthcheck: {<<: *health, test: [CMD, herdsctl, health, "1"]}
    ports: ["127.0.0.1:7401:7400"]
    volumes: ["config:/etc/herds:ro", "data1:/var/lib/herds"]

  node2:
    <<: *node
    command: herds-node --rank=2 --data-dir=/var/lib/herds
    healthcheck: {<<: *health, test: [CMD, herdsctl, health, "2"]}
    ports: ["127.0.0.1:7402:7400"]
    volumes: ["config:/etc/herds:ro", "data2:/var/lib/herds"]

  node3:
    <<: *node
    command: herds-node --rank=3 --data-dir=/var/lib/herds
    healthcheck: {<<: *health, test: [CMD, herdsctl, health, "3"]}
    ports: ["127.0.0.1:7403:7400"]
    volumes: ["config:/etc/herds:ro", "data3:/var/lib/herds"]

volumes:
  config:
  data0:
  data1:
  data2:
  data3:
