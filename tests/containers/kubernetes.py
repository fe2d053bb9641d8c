"""A real control plane on loopback. It has no scheduler and no kubelet, so no pod ever starts."""

import contextlib
import json
import secrets
import shutil
import socket
import subprocess
import time
from collections import defaultdict

from tests.containers.project import REPOSITORY, herdsctl, run

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")

_PATIENCE_S = 90
_KINDS = "pods,persistentvolumeclaims,services,configmaps,secrets,poddisruptionbudgets"


@contextlib.contextmanager
def control_plane(directory):
    """Yields a function that runs `kubectl`."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    token = secrets.token_hex()
    (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run(["openssl", "genrsa", "-out", "accounts.key", "2048"], cwd=directory)
    authority = "certificates/apiserver.crt"
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": authority}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "config").write_text(json.dumps(config))
    command = ["kubectl", "--kubeconfig=config", "--cache-dir=cache"]

    with contextlib.ExitStack() as stack, (directory / "log").open("w") as log:

        def start(line):
            process = subprocess.Popen(line.split(), cwd=directory, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        def serves():
            ask = [*command, "get", "--raw=/readyz"]
            return not subprocess.run(ask, cwd=directory, capture_output=True).returncode

        # To etcd, unix://NAME:PORT is a socket of that name in its working directory.
        start("""etcd --data-dir=etcd --listen-peer-urls=unix://peer:0
            --listen-client-urls=unix://client:0 --advertise-client-urls=unix://client:0""")
        start(f"""kube-apiserver --etcd-servers=unix://client:0 --cert-dir=certificates
            --bind-address=127.0.0.1 --secure-port={port} --token-auth-file=tokens
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=test
            --service-account-key-file=accounts.key
            --service-account-signing-key-file=accounts.key""")
        _wait_for(serves, directory)
        start("""kube-controller-manager --kubeconfig=config --secure-port=0 --leader-elect=false
            --controllers=statefulset,serviceaccount,disruption""")
        yield lambda *words: run([*command, *words], cwd=directory)


def apply_base(kubectl, directory):
    """Do as the manual says, in a namespace that admits only the most restricted pods."""
    shutil.copytree(
        REPOSITORY / "deploy/kubernetes",
        directory / "base",
        ignore=shutil.ignore_patterns("peers.yaml", ".herds"),
    )
    hosts = ",".join(f"herds-{rank}.herds" for rank in range(4))
    herdsctl(directory, "init", f"--hosts={hosts}", "--peers=base/peers.yaml")
    kubectl("create", "namespace", "herds")
    kubectl("label", "namespace", "herds", "pod-security.kubernetes.io/enforce=restricted")
    kubectl("apply", "--namespace=herds", "-k", "base", "--validate=strict", "--warnings-as-errors")
    objects = defaultdict(list)

    def controllers_are_done():
        objects.clear()
        for item in json.loads(kubectl("get", _KINDS, "--namespace=herds", "-ojson"))["items"]:
            objects[item["kind"]].append(item)
        return (
            objects["PodDisruptionBudget"][0]["status"]["expectedPods"] == len(objects["Pod"]) == 4
        )

    _wait_for(controllers_are_done, directory)
    return objects


def _wait_for(condition, directory):
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, (directory / "log").read_text()[-5000:]
        time.sleep(0.3)
