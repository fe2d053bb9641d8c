"""Without faults, the cluster does just what a serial model does: lazily, and once."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.sim.chaos import Trial
from tests.sim.workload import STEPS
from tests.sim.world import simulation

seeds = st.integers(0, 1 << 16)
scripts = st.lists(st.tuples(st.sampled_from(STEPS), seeds), min_size=8, max_size=40)


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=HealthCheck)
@given(st.lists(scripts, min_size=1, max_size=2), st.integers(1, 4), seeds, st.booleans())
def test_random_graphs_match_the_model(scripts, npes, seed, slow):
    with simulation(seed, npes) as world:
        world.delays = (0.01, 0.05) if slow else ()
        trial = Trial(world, scripts)
        trial.run()
        trial.audit()
