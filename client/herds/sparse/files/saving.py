"""Writing a file so that it is whole or untouched, and so that its ids stay text."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# A spreadsheet runs a cell that starts like this, even a quoted one, unless an apostrophe leads.
FORMULA = r"'*[=+\-@\t\r]"


def shield(name: str) -> str:
    return f"'{name}" if re.match(FORMULA, name) else name


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes `path`'s place only if the block succeeds."""
    if path.exists() and not path.is_file():  # A pipe or a terminal.
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    draft = target.with_name(f".herds-{secrets.token_hex(8)}")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
