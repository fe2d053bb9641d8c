"""`herdsctl completion`: the script that teaches a shell our commands and the cluster's keys."""

from __future__ import annotations

import click
from click.shell_completion import shell_complete


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a script that completes commands and keys in a shell.

    \b
    Examples:
      eval "$(herdsctl completion bash)"
      herdsctl completion fish > ~/.config/fish/completions/herdsctl.fish
    """
    shell_complete(ctx.find_root().command, {}, "herdsctl", "_HERDSCTL_COMPLETE", f"{shell}_source")
