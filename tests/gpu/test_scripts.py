"""The examples and the benchmark run, and check their own results."""

import os
import re
import subprocess
import sys

import pytest

from tests.gpu.tools import DEVICE, ROOT, environment


@pytest.mark.parametrize(
    ("command", "device", "expected"),
    [
        ("examples/gpu_vector_add.py", DEVICE, r"^\[1 2 3 4 5 6 7 8\] on the GPU$"),
        ("examples/gpu_vector_add.py", "cpu", r"^\[1 2 3 4 5 6 7 8\] on the CPU$"),
        ("examples/kmeans.py", DEVICE, r"Found all 5 .*\n40 kernels .* sent 12.8 MB"),
        ("examples/kmeans.py", "cpu", r"Found all 5 .*\n0 kernels"),
        ("-m benchmarks.gpu --scale 0.001", DEVICE, r"(?s)bare.*us added.*pinned.*NumPy"),
    ],
)
def test_script(command, device, expected):
    env = os.environ | environment() | {"HERDS_DEVICE": device}
    finished = subprocess.run(
        [sys.executable, *command.split()], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    assert re.search(expected, finished.stdout)
