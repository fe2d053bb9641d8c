"""What `herds-node` does before it serves."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from herds_cli import node


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("peers: [a:1, a:1]", ["--rank=0"], "duplicate address"),
        ("peers: [a:1, b:1]", ["--rank=2"], "there is no rank 2"),
        ("peers: [a:1, b:1]", ["--rank=0", "--memory-limit=lots"], "like 512MiB"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(tmp_path, content, options, cause):
    (tmp_path / "peers.yaml").write_text(content)
    result = CliRunner().invoke(node.main, options, env={"HERDS_PEERS": f"{tmp_path}/peers.yaml"})
    assert result.exit_code == 2
    assert cause in result.output
    assert os.listdir(tmp_path) == ["peers.yaml"]


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, ("1", "1", "1")),
        ({"OPENBLAS_NUM_THREADS": "7"}, ("1", "7", "1")),
        ({"OMP_NUM_THREADS": "7", "NUMBA_NUM_THREADS": "5"}, ("7", None, "5")),
    ],
)
def test_threads_are_capped_unless_the_user_chose(monkeypatch, chosen, expected):
    monkeypatch.setattr(os, "environ", dict(chosen))
    node.cap_threads(nodes_on_host=os.cpu_count() + 1)
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
    assert tuple(map(os.environ.get, names)) == expected


def test_numpy_is_not_imported_before_the_threads_are_capped():
    code = "import sys, herds_cli.node; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
