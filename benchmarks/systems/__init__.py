"""The workloads, one module per system, each written as that system's users would write it."""
