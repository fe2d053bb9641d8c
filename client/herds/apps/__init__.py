"""Applications built on the public API. Each takes a `Cluster`, or collectively a program's ctx."""

from herds.apps.randperm import randperm

__all__ = ["randperm"]
