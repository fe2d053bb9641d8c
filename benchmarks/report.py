"""Samples as a table of ratios. A ratio above 1 always means that HERDS is ahead."""

from __future__ import annotations

import statistics

from benchmarks.launch import Outcome
from benchmarks.rows import SYSTEMS, Row

Outcomes = dict[str, Outcome]


def median(row: Row, system: str, outcomes: Outcomes) -> float | None:
    samples = _samples(row, system, outcomes)
    return statistics.median(samples) if samples and None not in samples else None


def ratio(row: Row, outcomes: Outcomes) -> float | None:
    """How many times better HERDS is than the best rival; None unless all were measured."""
    ours, *theirs = medians = [median(row, name, outcomes) for name in ("herds", *row.rivals)]
    if None in medians:
        return None
    return ours / max(theirs) if row.unit.more_is_better else min(theirs) / ours


def table(rows: list[Row], outcomes: Outcomes) -> str:
    shown = [s for s in outcomes if any(_samples(row, s, outcomes) for row in rows)]
    names = [SYSTEMS[system] for system in shown]
    lines = [["row", "workload", *names, "ratio", "against", "must reach", "goal", "verdict"]]
    for row in rows:
        achieved = ratio(row, outcomes)
        lines.append(
            [
                row.name,
                row.title,
                *(_cell(row, system, outcomes) for system in shown),
                "" if achieved is None else f"{figure(achieved)}x",
                ", ".join(SYSTEMS[rival] for rival in row.rivals),
                f"{row.must_reach:,}x",
                f"{row.goal:,}x",
                verdict(row, achieved),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    text = [
        "  ".join(
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    ]
    for system, outcome in outcomes.items():
        if outcome.missing:
            text.append(f"{SYSTEMS[system]} is not installed: it needs {outcome.missing}.")
        elif outcome.failed:
            text.append(f"{SYSTEMS[system]} failed; its output is above.")
    return "\n".join(text)


def _samples(row: Row, system: str, outcomes: Outcomes) -> list[float | None]:
    return outcomes.get(system, Outcome()).samples.get(row.name_for(system), [])


def _cell(row: Row, system: str, outcomes: Outcomes) -> str:
    if (value := median(row, system, outcomes)) is None:
        return "FAILED" if _samples(row, system, outcomes) else ""
    return figure(value * row.unit.per_base) + row.unit.label


def figure(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:#.3g}"


def verdict(row: Row, achieved: float | None) -> str:
    if achieved is None:
        return ""
    return "goal" if achieved >= row.goal else "reached" if achieved >= row.must_reach else "MISSED"
