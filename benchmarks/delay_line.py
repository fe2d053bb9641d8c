"""Holds each packet of netfilter's queue 0 for some seconds, where a kernel may lack netem.

The packets stay in the kernel, which sends only their numbers. TCP's own acknowledgements are held
too, so its windows feel the delay, as they would not through a proxy.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import sys
import time
from collections import deque

# From linux/netlink.h and linux/netfilter/nfnetlink_queue.h.
NETLINK_NETFILTER, SUBSYSTEM_QUEUE, REQUEST, SO_RCVBUFFORCE = 12, 3, 1, 33
PACKET, CONFIG, VERDICT_BATCH = 0, 2, 3
COMMAND, PARAMETERS, LENGTH_MAX, MASK, FLAGS, VERDICT = 1, 2, 3, 4, 5, 2
BIND, COPY_NO_PAYLOAD, KEEP_GSO, ACCEPT = 1, 1, 4, 1
PACKET_ID_OFFSET = 24  # After the two headers, in the first attribute.

TICK_S = 0.0005


def message(kind: int, attributes: dict[int, bytes]) -> bytes:
    body = bytes(4)  # Any family, version 0, queue 0.
    for name, value in attributes.items():
        body += struct.pack("HH", 4 + len(value), name) + value + bytes(-len(value) % 4)
    return struct.pack("IHHII", 16 + len(body), SUBSYSTEM_QUEUE << 8 | kind, REQUEST, 0, 0) + body


def open_queue() -> socket.socket:
    queue = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
    with contextlib.suppress(PermissionError):  # Without these, a busy machine adds to the delay.
        queue.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    settings = {
        COMMAND: struct.pack("!BxH", BIND, 0),
        PARAMETERS: struct.pack("!IB", 0, COPY_NO_PAYLOAD),
        LENGTH_MAX: struct.pack("!I", 1 << 16),
        MASK: struct.pack("!I", KEEP_GSO),
        FLAGS: struct.pack("!I", KEEP_GSO),
    }
    queue.send(message(CONFIG, settings))
    queue.setblocking(False)
    return queue


def hold(queue: socket.socket, seconds: float) -> None:
    """Waking for each packet would take a tenth of a small machine, so it works in ticks.

    A packet is held for `seconds` from the tick that finds it: never less, and up to a tick more.
    """
    held: deque[tuple[float, bytes]] = deque()
    while True:
        if held:
            time.sleep(min(TICK_S, max(0, held[0][0] - time.monotonic())))
        else:
            select.select([queue], [], [])
        if newest := newest_packet(queue):
            held.append((time.monotonic() + seconds, newest))
        while held and held[0][0] <= time.monotonic():  # A verdict frees all up to its packet.
            verdict = struct.pack("!I", ACCEPT) + held.popleft()[1]
            queue.send(message(VERDICT_BATCH, {VERDICT: verdict}))


def newest_packet(queue: socket.socket) -> bytes | None:
    notice = None
    with contextlib.suppress(BlockingIOError):
        while True:
            notice = queue.recv(256)
    if notice and struct.unpack_from("H", notice, 4)[0] != SUBSYSTEM_QUEUE << 8 | PACKET:
        raise OSError(-struct.unpack_from("i", notice, 16)[0], "netfilter refused")
    return notice and notice[PACKET_ID_OFFSET : PACKET_ID_OFFSET + 4]


if __name__ == "__main__":
    with open_queue() as packets:
        print("ready", flush=True)
        hold(packets, float(sys.argv[1]))
