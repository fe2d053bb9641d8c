"""The link between a caller and a node."""
