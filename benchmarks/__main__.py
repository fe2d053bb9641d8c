"""Measure HERDS beside its peers, one system at a time, and print the ratios."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
import sys
from pathlib import Path

from benchmarks import launch, report
from benchmarks.rows import NPES, ROWS, SYSTEMS


def parse_options() -> argparse.Namespace:
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="ROW", help=", ".join(names))
    add("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    add("--repeats", type=int, default=5, help="samples per row, after one warm-up (default 5)")
    add("--scale", type=float, default=1, help="multiply every size, as for a quick try")
    add("--json", type=Path, metavar="FILE", help="save the samples and ratios")
    options = parser.parse_args()
    if options.repeats < 1 or not options.scale > 0:
        parser.error("--repeats and --scale must be positive")
    return options


def main() -> int:
    options = parse_options()
    rows = [row for row in ROWS if row.name in options.only]
    outcomes = {}
    for system in options.systems:
        print(f"Measuring {SYSTEMS[system]} ...", file=sys.stderr)
        names = {row.name_for(system) for row in rows}
        outcomes[system] = launch.measure(system, names, options.repeats, options.scale)

    setting = (
        f"{NPES} PEs or workers on {os.cpu_count()} cores ({platform.machine()}), "
        f"Python {platform.python_version()}, median of {options.repeats}"
    )
    if options.scale != 1:
        setting += f", at {options.scale:g} of the stated sizes"
    print(f"\n{setting}\n\n{report.table(rows, outcomes)}")
    if options.json:
        saved = {
            "setting": setting,
            "ratios": {row.name: report.ratio(row, outcomes) for row in rows},
            "systems": {name: dataclasses.asdict(outcome) for name, outcome in outcomes.items()},
        }
        options.json.write_text(json.dumps(saved, indent=2) + "\n")
    return int(any(outcome.failed for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
