"""One node's share of the memory and the cores: of its host's, or of its cgroup's if that is less.

The nodes on a host are taken to be in one cgroup, unless each is `contained` in its own.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def memory_bytes(nodes_on_host: int, *, contained: bool = False, root: Path = Path("/")) -> int:
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [
        numbers[0]
        for group in _groups("memory", root)
        if (numbers := _numbers(group / "memory.max", group / "memory.limit_in_bytes"))
    ]
    return _share(host, limits, nodes_on_host, contained)


def cores(nodes_on_host: int, *, contained: bool = False, root: Path = Path("/")) -> int:
    host = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = [
        math.ceil(numbers[0] / numbers[1])
        for group in _groups("cpu", root)
        if (numbers := _numbers(*(group / name for name in files)))
    ]
    return max(1, _share(host, limits, nodes_on_host, contained))


def _share(host: int, limits: list[int], nodes_on_host: int, contained: bool) -> int:
    nodes_in_group = 1 if contained else nodes_on_host
    return min([host // nodes_on_host, *(limit // nodes_in_group for limit in limits)])


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The directories of the cgroups, of either version, whose limits bind this process."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = mount / controller if controllers else mount
            # Every ancestor's limit applies, and a container sees its own group at the top.
            group = PurePosixPath(name.lstrip("/"))
            yield from (top / ancestor for ancestor in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """What is in those of the files that exist; nothing if they say `max` or -1, for no limit."""
    words = [word for file in files for word in _read(file).split()]
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
