"""What a node says about its process."""

from __future__ import annotations

import os
import platform

from herds_proto import RELEASE
from herds_proto.reports import NodeFacts
from herds_server.tuning import private_bytes


def node_facts(uptime_s: float, memory_limit_bytes: int, device: str) -> NodeFacts:
    return NodeFacts(
        release=RELEASE,
        python=platform.python_version(),
        host=platform.node(),
        pid=os.getpid(),
        uptime_s=round(uptime_s, 1),
        memory_bytes=private_bytes(),
        memory_limit_bytes=memory_limit_bytes,
        device=device,
    )
