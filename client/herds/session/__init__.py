"""A caller's links to all nodes, and the protocols that it runs over them."""
