"""What a region and a conveyor cost does not grow faster with the cluster than the docs say."""

import math

import pytest

from tests.sim.crowd import MIB, Crowd, client_region, flood, program_region
from tests.sim.world import simulation


@pytest.mark.parametrize("npes", [5, 48])
def test_a_region_takes_a_few_packets_a_pe_however_many_keys_it_has(npes):
    with simulation(0, npes, Crowd) as world:
        for keys_each in (1, 100):
            assert 4 * npes <= client_region(world, keys_each) <= 7 * npes
        letters, _ = program_region(world)
        assert letters == math.ceil(math.log2(npes))


@pytest.mark.parametrize("way", ["out", "in"])
def test_the_rows_that_wait_are_bounded_by_credit(way):
    with simulation(0, 48, Crowd) as world:
        assert MIB < flood(world, way) <= 12 * MIB
