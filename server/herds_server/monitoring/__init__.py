"""What a node tells about its work: users' output, its log, counters, stacks and timelines."""
