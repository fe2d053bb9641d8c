"""The protocol: what both ends of a connection must agree on."""

RELEASE = "0.1.0"
