"""Messages of any size over a mailbox whose letters are limited."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from herds.program.mailbox import LETTER_BYTES_MAX, Letter, Mailbox

_PIECE_BYTES = 1 << 19  # gRPC is fastest at about this size.


class Post:
    """Sends a large message as a letter that announces its buffers, then their pieces."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        # By sender: the message that is arriving in pieces, and the gaps left in its buffers.
        self._arriving: dict[int, tuple[Letter, deque[memoryview]]] = {}

    def send(self, pe: int, header: Any, buffers: Sequence[memoryview] = ()) -> None:
        sizes = [buffer.nbytes for buffer in buffers]
        if sum(sizes) <= LETTER_BYTES_MAX:
            self._mailbox.send(pe, (header, None), buffers)
            return
        self._mailbox.send(pe, (header, sizes))
        for piece in _pieces(buffers):
            self._mailbox.send(pe, None, [piece])

    def receive(self, *, block: bool) -> Letter | None:
        while letter := self._mailbox.receive(block=block):
            source = letter.source
            if source in self._arriving:
                message, gaps = self._arriving[source]
                gaps.popleft()[:] = letter.buffers[0]
                if not gaps:
                    del self._arriving[source]
                    return message
                continue
            header, sizes = letter.header
            if sizes is None:
                return Letter(source, header, letter.buffers)
            buffers = [np.empty(size, np.uint8).data for size in sizes]
            self._arriving[source] = Letter(source, header, buffers), _pieces(buffers)
        return None


def _pieces(buffers: Sequence[memoryview]) -> deque[memoryview]:
    return deque(
        buffer[start : start + _PIECE_BYTES]
        for buffer in buffers
        for start in range(0, buffer.nbytes, _PIECE_BYTES)
    )
