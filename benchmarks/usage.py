"""What a local cluster's nodes take of the machine, as Linux counts it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def _kibibytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def private_bytes(cluster):
    """The nodes' resident memory that no file backs, summed."""
    return sum(_kibibytes(pid, "RssAnon") for pid in cluster.pids) << 10


def peak_bytes(cluster):
    """The most that any one node has had resident, with its mapped files and libraries."""
    return max(_kibibytes(pid, "VmHWM") for pid in cluster.pids) << 10


def descriptors(cluster):
    return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in cluster.pids)


def disk_bytes(cluster):
    """The size of the scratch data's files, each counted once however many names it has."""
    sizes = {}
    for directory, _, names in os.walk(cluster.peers_file.parent):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(Path(directory, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
