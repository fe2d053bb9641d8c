import contextlib

import pytest
import yaml

from tests.cluster.signals import eventually
from tests.containers.pods import Pod

# The kernel opens a pipe and then reads it in C, holding the GIL, until somebody writes to it.
HOLD_THE_GIL = """
import ctypes, os, herds

def hold():
    os.mkfifo("/tmp/pipe")
    ctypes.PyDLL(None).read(os.open("/tmp/pipe", os.O_RDWR), ctypes.create_string_buffer(1), 1)

with herds.connect() as cluster:
    cluster.fetch(cluster.transform(("hold", 0, 0), hold))
"""


def names(objects):
    return [item["metadata"]["name"] for item in objects]


def test_every_rank_gets_a_pod_and_a_claim_though_none_is_ready(applied):
    assert names(applied["Pod"]) == [f"herds-{rank}" for rank in range(4)]
    assert names(applied["PersistentVolumeClaim"]) == [f"data-herds-{rank}" for rank in range(4)]


def test_the_service_gives_each_pod_the_name_in_the_peers_file(applied):
    (service,), (peers,) = applied["Service"], applied["ConfigMap"]
    assert service["spec"]["clusterIP"] == "None" and service["spec"]["publishNotReadyAddresses"]
    addresses = yaml.safe_load(peers["data"]["peers.yaml"])["peers"]
    for pod, address in zip(applied["Pod"], addresses, strict=True):
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert pod["spec"]["subdomain"] == service["metadata"]["name"]
        assert address == "{hostname}.{subdomain}:7400".format(**pod["spec"])


@pytest.fixture
def pods(applied, project):
    with contextlib.ExitStack() as stack:
        network = project.engine.networks.create(f"{project.name}-pods", internal=True)
        stack.callback(network.remove)
        yield [
            stack.enter_context(
                contextlib.closing(Pod(pod, applied, project.engine, project.image, network))
            )
            for pod in applied["Pod"]
        ]


def test_the_pods_form_a_cluster_and_only_a_frozen_one_would_be_killed(pods):
    first = pods[0]
    first.start()  # It cannot finish its recovery without the next rank.
    eventually(lambda: first.passes("livenessProbe"))
    assert not first.passes("readinessProbe")

    for pod in pods[1:]:
        pod.start()
    for pod in pods:
        eventually(lambda pod=pod: pod.passes("readinessProbe"))

    pods[1].container.exec_run(["python3", "-c", HOLD_THE_GIL], detach=True)
    eventually(lambda: not first.passes("readinessProbe"))
    assert first.passes("livenessProbe")
    assert first.container.exec_run(["sh", "-c", "test -p /tmp/pipe && echo >/tmp/pipe"])[0] == 0
    eventually(lambda: first.passes("readinessProbe"))

    first.container.kill("SIGSTOP")
    assert not first.passes("livenessProbe", "--timeout=0.5")
    first.container.kill("SIGCONT")

    first.container.kill("SIGTERM")  # It is process 1, which only a handler lets this end.
    assert first.container.wait()["StatusCode"] == 0
