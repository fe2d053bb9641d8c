from benchmarks import launch
from benchmarks.rows import CORNERS, ROWS


def test_every_herds_workload_gives_the_right_result():
    names = {row.name for row in ROWS + CORNERS} - {"metg"}  # That one needs idle cores.
    outcome = launch.measure("herds", names, repeats=1, scale=0.002)
    assert not outcome.failed
    assert names - {"idle-memory"} <= set(outcome.samples)


def test_a_durable_cluster_of_another_size():
    outcome = launch.measure("herds", {"runs", "stencil"}, 1, 0.002, pes=3, durable=True)
    assert not outcome.failed
    assert set(outcome.samples) == {"runs", "stencil"}
