import resource
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from herds_proto.values import Codec, FileStore, freeze, thaw
from herds_server.storage.memory import Spiller

BUDGET = 200_000


@pytest.fixture
def store():
    return FileStore(None)


@pytest.fixture
def spiller(tmp_path, store):
    spiller = Spiller(tmp_path, BUDGET)
    spiller.attach(store)
    yield spiller
    spiller.close()


def value(i):
    return b"%9999d" % i


def disk_bytes(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def test_values_past_the_budget_spill_and_read_back_from_any_thread(store, spiller):
    codec = Codec(store)
    decode = codec.decoder(Any)

    def make(i):
        return decode(codec.encode(freeze(value(i), store))[0])[0]

    with ThreadPoolExecutor(3) as pool:
        stored = list(pool.map(make, range(300)))
        assert list(pool.map(thaw, stored)) == [value(i) for i in range(300)]
    assert 0 < spiller.resident_bytes <= BUDGET
    assert spiller.resident_bytes + spiller.spilled_bytes == 300 * 10_000


def test_a_value_in_use_stays_in_memory(store, spiller):
    cold = [freeze(value(i), store) for i in range(50)]
    hot = freeze(value(-1), store)
    data = hot.read()
    for i in range(200):
        cold.append(freeze(value(i), store))
        assert hot.read() is data
    assert spiller.spilled_bytes > 0


def test_dead_values_free_their_memory_and_disk(tmp_path, store, spiller):
    stored = [freeze(value(i), store) for i in range(300)]
    assert disk_bytes(tmp_path) > 2_000_000
    stored.clear()
    assert spiller.resident_bytes == spiller.spilled_bytes == 0
    assert disk_bytes(tmp_path) < 50_000


@pytest.mark.parametrize("room", [0, 500_000])
def test_with_a_full_disk_values_stay_in_memory(store, spiller, room):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        stored = [freeze(value(i), store) for i in range(200)]
        values = thaw(stored)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert values == [value(i) for i in range(200)]
    assert spiller.resident_bytes > BUDGET
    stored += [freeze(value(i), store) for i in range(200, 210)]
    assert spiller.resident_bytes <= BUDGET
    assert thaw(stored) == [value(i) for i in range(210)]
