"""`cluster.get`, a scheduler for Dask.

shuffles   Dask's shuffles through a directory, rewritten as ordinary tasks
groups     which tasks are better off in one kernel
lowering   a group's tasks as a flat list of steps
steps      the kernel that runs those; the only module that nodes load, and it needs no Dask
scheduler  which group runs where and when, and when its values are freed
"""
