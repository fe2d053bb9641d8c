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
from benchmarks.rows import NPES, SYSTEMS, TABLES


def parse_options() -> argparse.Namespace:
    names = [*TABLES, *(row.name for table in TABLES.values() for row in table)]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="ROW", help=", ".join(names))
    add("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    add("--repeats", type=int, default=5, help="samples per row, after warming up (default 5)")
    add("--scale", type=float, default=1, help="multiply every size, as for a quick try")
    add("--pes", type=int, default=NPES, help=f"PEs or workers (default {NPES})")
    add("--durable", action="store_true", help="HERDS as deployed: TLS, fsync and two copies")
    add("--json", type=Path, metavar="FILE", help="save the samples and ratios")
    options = parser.parse_args()
    if min(options.repeats, options.pes) < 1 or not options.scale > 0:
        parser.error("--repeats, --pes and --scale must be positive")
    return options


def main() -> int:
    options = parse_options()
    tables = [
        [row for row in table if name in options.only or row.name in options.only]
        for name, table in TABLES.items()
    ]
    rows = [row for table in tables for row in table]
    outcomes = {}
    for system in options.systems:
        print(f"Measuring {SYSTEMS[system]} ...", file=sys.stderr)
        names = {row.name_for(system) for row in rows}
        outcomes[system] = launch.measure(
            system, names, options.repeats, options.scale, options.pes, options.durable
        )

    setting = (
        f"{options.pes} PEs or workers on {os.cpu_count()} cores ({platform.machine()}), "
        f"Python {platform.python_version()}, median of {options.repeats}"
    )
    if options.scale != 1:
        setting += f", at {options.scale:g} of the stated sizes"
    if options.durable:
        setting += "; HERDS with mutual TLS, fsync and two copies"
    print(f"\n{setting}", *(report.table(t, outcomes) for t in tables if t), sep="\n\n")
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
