"""Loops compile wherever the package is installed."""

import runpy

import numba
import pytest

SOURCE = """
from herds.program.compiled import compiled

@compiled
def double(x):
    return 2 * x
"""


@pytest.mark.parametrize("has_home", [True, False])
def test_a_package_that_cannot_be_written_to(tmp_path, monkeypatch, has_home):
    # Permissions do not stop root, but a file in a directory's place does.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").mkdir() if has_home else (tmp_path / "home").touch()
    (tmp_path / "loops.py").write_text(SOURCE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home" / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for is_again in (False, True):
        double = runpy.run_path(str(tmp_path / "loops.py"), run_name="numbers")["double"]
        assert double(4) == 8
        assert bool(double.stats.cache_hits) == (is_again and has_home)
