"""For tests of the executor and of Dask graphs, whose keys must not outlive their use."""

import time

_PATIENCE_S = 60


def anonymous_keys(cluster):
    return [
        ref for ref in cluster.keys() if str(ref.key.namespace).startswith(("executor", "dask"))
    ]


def eventually(condition):
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def wait_for_file(path):
    eventually(path.exists)
