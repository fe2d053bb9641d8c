"""Sizes as people write them."""

from __future__ import annotations

import re
from decimal import Decimal

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([KMGT])(I?))?B?")


def parse_bytes(size: str | int) -> int:
    """The bytes in `"8GiB"`, `"1.5 GB"` or `4096`. KiB and Ki are 1024; kB and K are 1000."""
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        number, prefix, binary = match.groups()
        power = "KMGT".index(prefix) + 1 if prefix else 0
        if (count := int(Decimal(number) * (1024 if binary else 1000) ** power)) > 0:
            return count
    raise ValueError(f"{size!r} is not a positive size; write it like 512MiB, 8GiB or 1.5GB")
