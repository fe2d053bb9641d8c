"""Logistic regression by gradient descent, with a version of the weights for each step.

The shards stay where they are put, and only weights and gradients move. The loop merely declares
the steps: one fetch at the end runs them all, with no round trip to this script in between.
"""

import numpy as np

import herds

SHARDS, ROWS, STEPS, RATE = 4, 5_000, 200, 4.0
TRUTH = np.array([1.5, -2.0, 0.5, 0.0, 1.0])


def probability(x, weights):
    return 1 / (1 + np.exp(-x @ weights))


def make_shard():
    rng = herds.context().rng  # Seeded by the key: each shard is different, and can be replayed.
    x = rng.normal(size=(ROWS, len(TRUTH)))
    return x, rng.random(ROWS) < probability(x, TRUTH)


def gradient(shard, weights):
    x, y = shard
    return x.T @ (probability(x, weights) - y) / len(y)


def descend(weights, *gradients):
    return weights - RATE * np.mean(gradients, axis=0)


if __name__ == "__main__":
    with herds.local(2) as cluster:
        shards = [cluster.transform(("shard", i, 0), make_shard) for i in range(SHARDS)]
        weights = cluster.put(("weights", 0, 0), np.zeros(len(TRUTH)))
        for step in range(STEPS):
            gradients = [
                # It has its shard's index, and so lives on the same PE.
                cluster.transform(("gradient", i, step), gradient, [shard, weights])
                for i, shard in enumerate(shards)
            ]
            weights = cluster.transform(("weights", 0, step + 1), descend, [weights, *gradients])

        cluster.fetch(weights)
        for step in (1, 10, STEPS):  # Every version can still be read.
            print(f"step {step:3}: {cluster.fetch(('weights', 0, step)).round(2)}")
        cluster.drop("gradient")  # What was computed from them keeps its value.
        assert np.abs(cluster.fetch(weights) - TRUTH).max() < 0.1
