"""Draw the ratios of a run that was saved with --json, as an SVG."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks import report
from benchmarks.rows import SYSTEMS, TABLES, Row

_WIDTH, _TOP, _BOTTOM, _ROW = 860, 104, 16, 21
_TITLES, _LEFT, _RIGHT = 128, 350, 690
_AGAINST = _RIGHT + 68
_INK, _FAINT, _GRID = "#1f2328", "#656d76", "#e2e5e9"
_COLOURS = {"goal": "#1a6fb5", "reached": "#8fbfe3", "MISSED": "#d9731a"}
_LEGEND = {"goal": "at the goal", "reached": "reached", "MISSED": "missed"}


class _Axis:
    """Logarithmic, over the whole decades that hold the given ratios and 1."""

    def __init__(self, ratios: list[float]) -> None:
        self._low = math.floor(math.log10(min(1, *ratios)))
        self._high = math.ceil(math.log10(max(10, *ratios)))
        self.ticks = [10**power for power in range(self._low, self._high + 1)]

    def __call__(self, ratio: float) -> float:
        share = (math.log10(ratio) - self._low) / (self._high - self._low)
        return _LEFT + share * (_RIGHT - _LEFT)


def chart(ratios: dict[Row, float], setting: str) -> str:
    axis = _Axis([x for row, ratio in ratios.items() for x in (ratio, row.must_reach, row.goal)])
    floor = _TOP + _ROW * len(ratios)
    shapes = [
        _box(0, 0, _WIDTH, floor + _BOTTOM, "#fff"),
        _text(16, 24, "How many times better HERDS does than its best peer", size=15, bold=True),
        _text(16, 44, setting, _FAINT),
        *_legend(66),
        _text(_AGAINST, _TOP - 12, "against", _FAINT),
    ]
    for tick in axis.ticks:
        shapes.append(_box(axis(tick) - 0.5, _TOP - 2, 1, floor - _TOP + 4, _GRID))
        shapes.append(_text(axis(tick), _TOP - 12, f"{tick:,}×", _FAINT, "middle"))  # noqa: RUF001
    for position, (row, ratio) in enumerate(ratios.items()):
        shapes += _row(row, ratio, axis, _TOP + _ROW * (position + 0.5))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {floor + _BOTTOM}" '
        f'width="{_WIDTH}" font-family="Helvetica, Arial, sans-serif" role="img">\n'
        "<title>HERDS beside its peers</title>\n" + "\n".join(shapes) + "\n</svg>\n"
    )


def _row(row: Row, ratio: float, axis: _Axis, y: float) -> Iterator[str]:
    start, end = sorted([axis(1), axis(ratio)])
    yield _text(16, y, row.name, bold=True)
    yield _text(_TITLES, y, row.title, _FAINT)
    yield _box(start, y - 6, max(end - start, 2), 12, _COLOURS[report.verdict(row, ratio)])
    yield _must_reach(axis(row.must_reach), y)
    yield _goal(axis(row.goal), y)
    yield _text(_AGAINST - 14, y, f"{report.figure(ratio)}×", anchor="end", bold=True)  # noqa: RUF001
    yield _text(_AGAINST, y, ", ".join(SYSTEMS[rival] for rival in row.rivals), _FAINT)


def _legend(y: float) -> Iterator[str]:
    for position, (verdict, label) in enumerate(_LEGEND.items()):
        yield _box(16 + 100 * position, y - 6, 16, 12, _COLOURS[verdict])
        yield _text(38 + 100 * position, y, label)
    yield _must_reach(_LEFT, y) + _text(_LEFT + 10, y, "must reach")
    yield _goal(_LEFT + 100, y) + _text(_LEFT + 110, y, "goal")


def _must_reach(x: float, y: float) -> str:
    return _box(x - 0.75, y - 8, 1.5, 16, _INK)


def _goal(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.2" fill="#fff" stroke="{_INK}"/>'


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def _text(
    x: float,
    y: float,
    text: str,
    fill: str = _INK,
    anchor: str = "start",
    *,
    size: int = 12,
    bold: bool = False,
) -> str:
    """Centred on `y`."""
    style = f'fill="{fill}" font-size="{size}" text-anchor="{anchor}"'
    style += ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y + size / 3:.1f}" {style}>{escape(text)}</text>'


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("run", type=Path, help="what `python -m benchmarks --json` saved")
    parser.add_argument("svg", type=Path)
    parser.add_argument("--table", choices=TABLES, default="main")
    options = parser.parse_args(arguments)
    run = json.loads(options.run.read_text())
    ratios = {row: ratio for row in TABLES[options.table] if (ratio := run["ratios"].get(row.name))}
    if not ratios:
        parser.error(f"{options.run} has no ratios for the table {options.table!r}")
    options.svg.write_text(chart(ratios, run["setting"]), encoding="utf-8")


if __name__ == "__main__":
    main()
