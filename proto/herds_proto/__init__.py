"""The protocol: what both ends of a connection must agree on."""
