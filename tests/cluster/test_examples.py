"""The examples run as they are, and check their own results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*arguments):
    finished = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vector_add", r"^\[1 2 3 4 5 6 7 8\]$"),
        ("randperm", r"200,000 darts, [\d,]+/s"),
        ("sweep", "After 48 fits: degree 3"),
        ("logistic_regression", r"step 200: \[ 1\.[45]"),
        ("word_count", r"^[\d,]+ words in \d+ files"),
        ("n_queens", "in 724 ways"),
        ("bfs", r"Reached 262,144 vertices; at each depth: \[1, 18, 153,"),
        ("demo", r"verified; .* million elements/s"),
    ],
)
def test_example(name, expected):
    assert re.search(expected, run(ROOT / "examples" / f"{name}.py"))
