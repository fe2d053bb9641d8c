"""A command that prints named figures, each of HERDS alone."""

from __future__ import annotations

import argparse


class Figures:
    """Decorates figures. One takes a function that scales its sizes, and yields lines of text."""

    def __init__(self, command, description):
        self._parser = argparse.ArgumentParser(command, description=description)
        self._figures = {}

    def __call__(self, function):
        self._figures[function.__name__.replace("_", "-")] = function
        return function

    def main(self, arguments=None):
        add = self._parser.add_argument
        add("--only", nargs="+", choices=self._figures, default=list(self._figures))
        add("--scale", type=float, default=1, help="multiply every size, as for a quick try")
        options = self._parser.parse_args(arguments)
        if not options.scale > 0:
            self._parser.error("--scale must be positive")
        for name in options.only:
            figure = self._figures[name]
            print(f"{name}: {figure.__doc__}", flush=True)
            for line in figure(lambda full: max(8, round(full * options.scale))):
                print(f"  {line}", flush=True)
