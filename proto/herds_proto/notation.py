"""Keys as people type and read them: `namespace,index,version`.

A field is an integer, bare text, or text in JSON's double quotes, as in `"a,b"` or `"7"`. An index
may be a range, `start:stop` or `start:stop:step`. What `spell` writes, `read_key` reads back.
"""

from __future__ import annotations

import json
import re

from herds_proto.keys import Field, Key, KeyRange, check_key

_INTEGER = r"(?:0|-?[1-9][0-9]*)"
_NUMERIC = re.compile(rf"{_INTEGER}(?::{_INTEGER}){{0,2}}")
_BARE = re.compile(r"\w[\w.+/@=-]*")
_FIELD = r'\s*("(?:[^"\\]|\\.)*"|[^,"\s](?:[^,]*[^,\s])?)\s*'
_KEY = re.compile(",".join([_FIELD] * 3))


def printable(text: str) -> str:
    """`text`, with what a terminal would obey or hide spelled out as in Python."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def spell(key: Key | KeyRange) -> str:
    index = key.range if isinstance(key, KeyRange) else key.index
    return ",".join(map(spell_field, (key.namespace, index, key.version)))


def spell_field(field: Field | range) -> str:
    if isinstance(field, range):
        stop = field[-1] + (1 if field.step > 0 else -1) if field else field.start
        return f"{field.start}:{stop}" + (f":{field.step}" if field.step != 1 else "")
    if isinstance(field, int) or (_BARE.fullmatch(field) and not _NUMERIC.fullmatch(field)):
        return str(field)
    quoted = json.dumps(field, ensure_ascii=False)
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in quoted)


def read_key(text: str) -> Key | KeyRange:
    """Raises a ValueError that says how to write one."""
    fields = text.strip()
    as_in_python = fields.startswith("(") and fields.endswith(")")
    if not (match := _KEY.fullmatch(fields[1:-1] if as_in_python else fields)):
        raise ValueError(
            f"{text!r:.80} is not a key. Write namespace,index,version, as in prices,7,0, "
            "and put double quotes around a field that is empty or holds a comma."
        )
    namespace, index, version = match.groups()
    if ":" in index and _NUMERIC.fullmatch(index):
        bounds = list(map(int, index.split(":")))
        if bounds[2:] == [0]:
            raise ValueError(f"the range {index} has a step of 0")
        return KeyRange(read_field(namespace), range(*bounds), read_field(version))
    return check_key(tuple(map(read_field, match.groups())))


def read_field(text: str) -> Field:
    if text.startswith('"'):
        try:
            return str(json.loads(text))
        except ValueError:
            raise ValueError(f"{printable(text):.80} is not a JSON string") from None
    if len(text) > 1 and text[0] == text[-1] == "'":  # As error messages write it.
        return text[1:-1]
    return int(text) if re.fullmatch(_INTEGER, text) else text
