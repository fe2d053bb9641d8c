from benchmarks import launch
from benchmarks.rows import ROWS


def test_every_herds_workload_gives_the_right_result():
    names = {row.name for row in ROWS}
    outcome = launch.measure("herds", names, repeats=1, scale=0.002)
    assert not outcome.failed
    assert names - {"idle-memory"} <= set(outcome.samples)
