"""HERDS beside Ray, Dask and mpi4py: `python -m benchmarks --help`.

To add a row, describe it in `rows.py` and give it a workload in each module of `systems/` that
should run it, or once for HERDS, Ray and Dask in `corners/workloads.py`.
"""
