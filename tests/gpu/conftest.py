"""These tests run on the double, or on what `HERDS_TEST_DEVICE` names, as `make test-gpu` does."""

import pytest

import herds
from tests.gpu.tools import DEVICE, environment


@pytest.fixture(scope="package")
def start():
    """Starts a local cluster whose nodes have the device, with so much memory."""

    def start(npes=1, capacity_bytes=1 << 30, **options):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment(capacity_bytes).items():
                patch.setenv(name, value)
            return herds.local(npes, **{"devices": DEVICE} | options)

    return start


@pytest.fixture(scope="package")
def gpus(start):
    """PEs 0 and 1 have the device, and PE 2 has none."""
    with start(3, devices=[DEVICE, DEVICE, "cpu"]) as shared:
        yield shared
