"""`herdsctl`: the group of commands, and the one place where an error becomes a message.

A command's module is loaded when it is named, or to list it in `--help`. So that help stays quick,
these modules import NumPy, gRPC and rich only inside their functions.
"""

from __future__ import annotations

import importlib
import itertools
import re
import signal
import sys
import warnings
from typing import Any

import click

from herds_cli.ctl.options import json_option, peers_option
from herds_cli.ctl.terminal import lines
from herds_proto.errors import HerdsError

# Each command, and the module here that has a function of its name.
COMMANDS = {
    "app": "app",
    "cancel": "work",
    "completion": "completion",
    "delete": "values",
    "describe": "listing",
    "down": "lifecycle",
    "drop": "values",
    "get": "values",
    "graph": "dependencies",
    "health": "nodes",
    "init": "init",
    "keys": "listing",
    "launch": "launch",
    "logs": "logs",
    "put": "values",
    "restart": "lifecycle",
    "run": "work",
    "stack": "stack",
    "status": "nodes",
    "top": "top",
    "trace": "trace",
    "transforms": "listing",
    "up": "lifecycle",
    "why": "dependencies",
}

_NEGATIVE = re.compile(r"-\.?\d")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command and any(map(_NEGATIVE.match, words)):
            words = _options_first(command, words)
        return name, command, words

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # As in `| head`. Click ends quietly.
        except (HerdsError, OSError, ValueError, TypeError, MemoryError) as error:
            raise click.ClickException(_message(error)) from error


@click.group("herdsctl", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="herds-kv")
@peers_option
@json_option
def herdsctl() -> None:
    """Work with a HERDS cluster.

    A KEY is written namespace,index,version, and a range of them as in prices,0:1000,0.

    \b
    Examples:
      herdsctl init --nodes 4 && herdsctl up
      herdsctl put prices,7,0 19.5
      herdsctl why total,0,0
      herdsctl app triangles edges.txt --local 4
    """


def main() -> None:
    # Unwind as for Ctrl-C, so that a command removes its temporary keys.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.set_int_max_str_digits(0)  # A stored integer may have any length.
    warnings.showwarning = lambda message, *_, **__: click.echo(
        f"Warning: {lines(str(message))}", err=True
    )
    herdsctl(prog_name="herdsctl")


def _options_first(command: click.Command, words: list[str]) -> list[str]:
    """The same line with `--` before its arguments, as click takes `-1,0,0` for an option."""
    if not command.context_settings.get("allow_interspersed_args", command.allow_interspersed_args):
        return words
    with_value = {
        name
        for option in command.params
        if isinstance(option, click.Option) and not option.is_flag
        for name in option.opts
    }
    options, arguments, rest = [], list[str](), iter(words)
    for word in rest:
        if word == "--":
            arguments += rest
        elif word.startswith("-") and word != "-" and not _NEGATIVE.match(word):
            options += [word, *itertools.islice(rest, word in with_value)]
        else:
            arguments.append(word)
    return [*options, "--", *arguments]


def _message(error: Exception) -> str:
    text, _, remote = str(error).partition("\n\nRemote ")
    if frames := re.findall(r'^  File "(.*)", (line \d+, in .*)$', remote, re.MULTILINE):
        text += "\n  at " + ", ".join(frames[-1])
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    return lines(text or type(error).__name__)
