"""What differs under IPython and Jupyter. Nothing here imports them unless they are running."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from herds_proto.notation import printable


def shell() -> Any:
    """The IPython shell that runs this process, if there is one."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def shows_html() -> bool:
    return hasattr(shell(), "kernel")


def card(title: str, facts: Mapping[str, object]) -> str:
    """An object's `_repr_html_`."""
    rows = "".join(
        f'<tr><th style="text-align: left">{_text(name)}</th>'
        f'<td style="text-align: left">{_text(value)}</td></tr>'
        for name, value in facts.items()
    )
    caption = f'<caption style="caption-side: top; text-align: left">{_text(title)}</caption>'
    # The classes keep MathJax from reading a name's dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{rows}</table>'


def _text(value: object) -> str:
    import html  # Not with `import herds`: its tables are large.

    return html.escape(printable(str(value)))
