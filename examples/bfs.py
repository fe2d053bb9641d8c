"""Breadth-first search, written directly on a conveyor. `herds.apps.bfs` is the tuned one.

Vertex v belongs to PE `v % npes`. At each level, every PE pushes the neighbours of its frontier to
their owners. The graph is a hypercube, so a vertex's depth is the number of ones in its bits.
"""

import numpy as np

import herds

DIMENSIONS = 18


def neighbours(vertices):
    return (vertices[:, None] ^ (1 << np.arange(DIMENSIONS))).ravel()


def bfs(ctx, source):
    mine = np.arange(ctx.pe, 2**DIMENSIONS, ctx.npes)
    depths = np.where(mine == source, 0, -1)
    level = 0

    def visit(vertices):
        slots = vertices // ctx.npes
        depths[slots[depths[slots] < 0]] = level + 1

    while ctx.allreduce(len(frontier := mine[depths == level])):
        with ctx.conveyor(visit) as conveyor:  # Its exit waits until all is delivered.
            reached = neighbours(frontier)
            conveyor.push(reached % ctx.npes, reached)
        level += 1
    return mine, depths


if __name__ == "__main__":
    with herds.local(2) as cluster:
        vertices, depths = np.hstack(cluster.run(bfs, 0))

    assert np.array_equal(depths, np.bitwise_count(vertices))
    print(f"Reached {len(vertices):,} vertices; at each depth: {np.bincount(depths).tolist()}")
