"""The benchmarks' arithmetic, and that their checks can fail."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import chart, launch, report, work
from benchmarks.corners import stencil
from benchmarks.harness import WrongResult
from benchmarks.launch import Outcome
from benchmarks.rows import ROWS

ROW = {row.name: row for row in ROWS}


@pytest.mark.parametrize(
    ("name", "samples", "ratio", "verdict"),
    [
        ("chain", {"herds": [1, 990, 9999], "ray": [10]}, 99, "MISSED"),
        ("latency", {"herds": [2], "ray": [8]}, 4, "reached"),
        ("large-in", {"herds": [6], "ray": [1], "dask": [3]}, 2, "goal"),
        ("large-in", {"herds": [6], "ray": [1]}, None, "2x"),
        ("chain", {"herds": [None], "ray": [10]}, None, "above."),
    ],
)
def test_ratios(name, samples, ratio, verdict):
    outcomes = {system: Outcome({name: values}) for system, values in samples.items()}
    assert report.ratio(ROW[name], outcomes) == ratio
    assert report.table([ROW[name]], outcomes).endswith(verdict)


def test_an_absent_peer_is_reported(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    outcomes = {"ray": launch.measure("ray", {"chain"}, 1, 1)}
    assert "Ray is not installed" in report.table([ROW["chain"]], outcomes)
    assert not outcomes["ray"].failed


def test_checks_refuse_wrong_results():
    table, shuffled = work.CyclicTable(0, 2, 1000), np.random.default_rng(0).permutation(1000)
    work.check_shuffled([shuffled], 1000)
    for check, *wrong in [
        (work.check_shuffled, [np.arange(1000)], 1000),
        (work.check_shuffled, [shuffled[1:], shuffled[1:2]], 1000),
        (work.check_increments, [1, 2], 3),
        (work.check_large, np.zeros(3), 3),
        (table.check_counts, table.zeros()),
        (table.check_gathered, table.indices),
    ]:
        with pytest.raises(WrongResult):
            check(*wrong)


def test_metg_is_twice_a_fixed_overhead(monkeypatch):
    monkeypatch.setattr(stencil, "seconds_per_step", lambda *args: 0.001 + args[-1])
    assert stencil.metg(None, 10) == pytest.approx(0.002, rel=0.02)


def test_the_chart_draws_measured_rows_on_a_log_scale(tmp_path):
    ratios = {"chain": 100, "tree": 10, "hops": 0.1, "puts": None}
    run, svg = tmp_path / "run.json", tmp_path / "run.svg"
    run.write_text(json.dumps({"setting": "<two> & more", "ratios": ratios}))
    chart.main([str(run), str(svg)])
    shapes = ElementTree.parse(svg).getroot()
    assert {"<two> & more", *ratios} - {shape.text for shape in shapes} == {"puts"}
    bars = [shape for shape in shapes if shape.get("height") == "12"][-3:]
    chain, hops, tree = (float(bar.get("width")) for bar in bars)
    assert (chain, hops) == pytest.approx((2 * tree, tree))
