"""Divide and conquer: count the ways to place N queens so that none attacks another.

A kernel never waits for its subproblems. It defines them, and returns the `Ref` of their sum, which
then stands for its own value. So the recursion spreads over the cluster and holds no PE idle.
"""

import herds

N, SPLIT_ROWS = 10, 3


def extensions(queens):
    """Each safe way to add a queen in the next row. `queens[row]` is a column."""
    return [
        (*queens, column)
        for column in range(N)
        if all(abs(column - q) not in (0, len(queens) - row) for row, q in enumerate(queens))
    ]


def count_here(queens):
    return 1 if len(queens) == N else sum(map(count_here, extensions(queens)))


def count(queens):
    if len(queens) == SPLIT_ROWS:
        return count_here(queens)
    ctx = herds.context()
    parts = []
    for board in extensions(queens):
        key = ("count", str(board), 0)
        # Without `pe`, a key that a kernel defines stays on the kernel's PE.
        parts.append(ctx.transform(key, count, args=[board], pe=ctx.home(key)))
    return ctx.transform(("sum", str(queens), 0), lambda *counts: sum(counts), parts)


if __name__ == "__main__":
    with herds.local(2) as cluster:
        solutions = cluster.fetch(cluster.transform(("count", "()", 0), count, args=[()]))
        kernels = [node.kernels_run for node in cluster.status()]

    assert solutions == 724
    print(f"{N} queens can be placed in {solutions} ways. Kernels on each PE: {kernels}")
