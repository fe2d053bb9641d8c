"""SPMD programs: collectives and conveyors over the mailbox that a node provides."""
