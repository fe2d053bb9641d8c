"""How values are stored, compared and put into messages.

A value is frozen once, at the call that hands it over, and thawed into a private copy for each
reader. Everything in between handles only its immutable stored form.
"""

from herds_proto.values.codec import Codec
from herds_proto.values.fingerprints import fingerprint
from herds_proto.values.layout import VALUE_BYTES_MAX
from herds_proto.values.packed import Packed, PackedHook
from herds_proto.values.store import FileStore, Large
from herds_proto.values.stored import (
    FROZEN,
    LARGE_BYTES_MIN,
    Stored,
    freeze,
    is_canonical,
    same,
    thaw,
)

__all__ = [
    "FROZEN",
    "LARGE_BYTES_MIN",
    "VALUE_BYTES_MAX",
    "Codec",
    "FileStore",
    "Large",
    "Packed",
    "PackedHook",
    "Stored",
    "fingerprint",
    "freeze",
    "is_canonical",
    "same",
    "thaw",
]
