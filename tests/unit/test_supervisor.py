"""When the supervisor restarts a process that keeps dying, and when it gives up."""

import math
import os
import time

from herds_cli.supervisor import Node


def shell(script):
    return lambda options: os.execv("/bin/sh", ["sh", "-c", script, "sh", *options])


def live_once(node):
    """Start the node now and see it die. Returns the pause that it has earned."""
    node.start_at = 0
    node.tend()
    os.waitid(os.P_PID, node.pid, os.WEXITED | os.WNOWAIT)
    node.tend()
    if node.pid is not None:  # Restarted at once.
        node.reap(block=True)
        return 0
    return node.start_at - time.monotonic()


def test_early_deaths_are_forgiven_and_then_slowed_down(tmp_path):
    node = Node(0, shell("exit 2"), str(tmp_path))
    pauses = [live_once(node) for _ in range(40)]
    assert pauses[:3] == [0, 0, 0]
    assert 0 < pauses[-1] <= 5
    assert (tmp_path / "0.exit").read_text() == "2"


def test_a_node_that_says_why_it_cannot_start_is_left_down(tmp_path):
    write_failure = 'echo "no disk" > "$4"'  # $4 follows --failure-file.
    node = Node(0, shell(write_failure), str(tmp_path))
    assert live_once(node) == math.inf
