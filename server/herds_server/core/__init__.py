"""What a node decides, with no I/O, threads or clock: events in, effects out."""
