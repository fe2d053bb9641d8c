"""The double refuses what it says it does. Otherwise the other tests would show little."""

import numpy as np
import pytest

from tests.gpu import double


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(double, "CHIP", double.Chip())
    monkeypatch.setattr(double.MAIN, "clock", {})
    device = double.Double.__new__(double.Double)  # Without turning numba's simulator on here.
    device.activate()
    return device


def test_streams_must_be_ordered(device):
    array, stream = device.xp.ones(8, np.uint8), device.new_stream()
    with pytest.raises(double.Misuse, match="another stream"):
        device.copy_out(array, 0, device.pin(8), stream)
    stream.wait_event(device.record(device.main))
    device.copy_out(array, 0, device.pin(8), stream)
    with pytest.raises(double.Misuse, match="another stream"):
        array += 1


def test_the_host_must_wait_for_a_copy(device):
    array, stream, pinned = device.xp.ones(8, np.uint8), device.new_stream(), device.pin(8)
    stream.wait_event(device.record(device.main))
    device.copy_out(array, 0, pinned, stream)
    assert (pinned != 1).all()
    stream.synchronize()
    assert (pinned == 1).all()
    device.copy_in(array, 0, pinned, stream)
    pinned[0] = 2
    with pytest.raises(double.Misuse, match="while the device was reading"):
        stream.synchronize()


def test_host_and_device_memory_do_not_mix(device):
    array = device.xp.ones(8, np.uint8)
    with pytest.raises(TypeError):
        np.asarray(array)
    with pytest.raises(TypeError):
        array + np.ones(8)
    with pytest.raises(double.Misuse, match="pinned"):
        device.copy_in(array, 0, np.ones(8, np.uint8), device.new_stream())
