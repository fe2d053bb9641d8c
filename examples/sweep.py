"""A parameter sweep: fit a curve with each setting, and find the one that predicts best.

A trial's key is its setting. So a wider sweep computes only the trials that are new, and with
`herds.local(2, data_dir=...)` that holds across runs of the script too.
"""

import itertools

import numpy as np

import herds


def sample(rng, n):
    x = rng.uniform(-1, 1, n)
    return x, 1 - 2 * x + 4 * x**3 + rng.normal(0, 0.1, n)


def held_out_error(train, test, degree, penalty):
    """Ridge regression on the powers of x."""
    (x, y), (test_x, test_y) = train, test
    powers = np.vander(x, degree + 1)
    weights = np.linalg.solve(powers.T @ powers + penalty * np.eye(degree + 1), powers.T @ y)
    return np.mean((np.polyval(weights, test_x) - test_y) ** 2)


def sweep(cluster, data, degrees, penalties):
    settings = list(itertools.product(degrees, penalties))
    trials = [
        cluster.transform(("error", str(setting), 0), held_out_error, data, args=setting)
        for setting in settings
    ]
    return min(zip(cluster.fetch(trials), settings, strict=True))


if __name__ == "__main__":
    rng = np.random.default_rng(1)
    penalties = [1e-4, 1e-2, 1, 100]
    with herds.local(2) as cluster:
        data = [
            cluster.put(("train", 0, 0), sample(rng, 50)),
            cluster.put(("test", 0, 0), sample(rng, 10_000)),
        ]
        for degrees in (range(3), range(12)):
            error, (degree, penalty) = sweep(cluster, data, degrees, penalties)
            fits = sum(node.kernels_run for node in cluster.status())
            print(f"After {fits} fits: degree {degree}, penalty {penalty}, error {error:.4f}")

    assert fits == 12 * len(penalties)  # None ran twice.
    assert degree == 3 and error < 0.012  # The noise alone makes 0.01.
