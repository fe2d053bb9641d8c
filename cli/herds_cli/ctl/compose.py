"""The files of `herdsctl init --compose`."""

from __future__ import annotations

NODE_PORT = 7400  # Within its container.

_CLUSTER = """\
# A HERDS cluster on this machine, as `herdsctl init --compose {nodes}` writes it.
#
#   docker compose up --wait
#
# That leaves peers.yaml and the credentials here, for `herds.connect` and `herdsctl`.

x-image: &image
  image: ${{COMPOSE_PROJECT_NAME}}-node
  pull_policy: never

x-node: &node
  <<: *image
  depends_on:
    setup: {{condition: service_completed_successfully}}
  environment:
    HERDS_REBUILD: HERDS_PYTHON={{python}} docker compose up --build --wait
  restart: unless-stopped
  init: true
  mem_limit: ${{HERDS_MEMORY:-0}}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {{driver: local}}  # It rotates.

x-health: &health
  interval: 10s
  timeout: 20s
  start_period: 10m  # A long journal takes a while to recover.

services:
  setup:
    <<: *image
    build:
      context: ${{HERDS_SOURCE:-.}}
      dockerfile: deploy/Dockerfile
      args:
        BASE: ${{HERDS_BASE:-python:${{HERDS_PYTHON:-3.11}}-slim}}
        BUILDER: ${{HERDS_BUILDER:-${{HERDS_BASE:-python:${{HERDS_PYTHON:-3.11}}-slim}}}}
        EXTRAS: ${{HERDS_EXTRAS:-}}
        PACKAGES: ${{HERDS_PACKAGES:-}}
    command: >-
      python3 -m herds_cli.compose_setup /host /etc/herds
      --nodes={nodes} --copies={copies} --port={port} --host-port={host_port}
    user: root
    network_mode: none
    volumes: [".:/host", "config:/etc/herds"]
{services}
volumes:
  config:
{volumes}"""

_NODE = """
  node{rank}:
    <<: *node
    command: herds-node --rank={rank} --data-dir=/var/lib/herds
    healthcheck: {{<<: *health, test: [CMD, herdsctl, health, "{rank}"]}}
    ports: ["127.0.0.1:{host_port}:{port}"]
    volumes: ["config:/etc/herds:ro", "data{rank}:/var/lib/herds"]
"""

_GPU_OVERRIDE = """\
# The same cluster with NVIDIA GPUs, which the ranks take in turn.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --wait

x-node: &node
  image: &image ${{COMPOSE_PROJECT_NAME}}-node-gpu
  environment:
    HERDS_REBUILD: >-
      HERDS_PYTHON={{python}} docker compose -f docker-compose.yml -f docker-compose.gpu.yml
      up --build --wait
  deploy:
    resources:
      reservations:
        devices: [{{driver: nvidia, count: all, capabilities: [gpu]}}]

services:
  setup:
    image: *image
    build:
      args:
        EXTRAS: cuda${{HERDS_CUDA:-12}} ${{HERDS_EXTRAS:-}}
{services}"""


def compose_files(nodes: int, copies: int, host_port: int) -> dict[str, str]:
    """Each file's name and text. Rank r is published on `host_port + r`."""
    ranks = range(nodes)
    return {
        "docker-compose.yml": _CLUSTER.format(
            nodes=nodes,
            copies=copies,
            port=NODE_PORT,
            host_port=host_port,
            services="".join(
                _NODE.format(rank=rank, port=NODE_PORT, host_port=host_port + rank)
                for rank in ranks
            ),
            volumes="".join(f"  data{rank}:\n" for rank in ranks),
        ),
        "docker-compose.gpu.yml": _GPU_OVERRIDE.format(
            services="".join(f"  node{rank}: *node\n" for rank in ranks)
        ),
    }
