"""Workloads of many shapes, each written once against `Tasks`, which each system implements."""
