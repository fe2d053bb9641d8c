"""Runs `herdsctl` in this process, against a real cluster."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

from click.testing import CliRunner

from herds_cli.ctl import herdsctl


class Ctl:
    def __init__(self, peers_file):
        self.peers_file = peers_file

    def result(self, *words, code=0, **options):
        line = list(map(str, ["--peers", self.peers_file, *words]))
        result = CliRunner().invoke(herdsctl, line, catch_exceptions=False, **options)
        assert result.exit_code == code, result.output
        return result

    def __call__(self, *words, **options):
        return self.result(*words, **options).stdout

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options))

    def error(self, *words, code=1):
        result = self.result(*words, code=code)
        assert not result.stdout and "Traceback" not in result.stderr
        return result.stderr


@contextlib.contextmanager
def meanwhile(function, *args, **options):
    """The future of a call on another thread. Leaving the block waits for it."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(function, *args, **options)
