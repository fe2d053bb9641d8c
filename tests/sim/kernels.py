"""The simulation's kernels, which report their runs to a lab and take its noise.

A value is `signal * NOISE + noise`, alone or repeated in an array. The signal follows from the
inputs' signals, so a model can predict it; the noise differs from run to run.
"""

import sys
from collections import Counter

import numpy as np

import herds

NOISE = 1000


class Lab:
    def __init__(self, rng):
        self.rng = rng
        self.runs = Counter()  # By salt.


lab = None


def kernel(*arguments):
    # Code travels by value, which would give each node a lab of its own.
    return sys.modules["tests.sim.kernels"].compute(*arguments)


def is_sound(value):
    return bool(np.all(value >= 0))


def number(value):
    return int(np.ravel(value)[-1]) if isinstance(value, np.ndarray) else int(value)


def mix(salt, signals):
    return (salt + sum(31 * position * s for position, s in enumerate(signals, 1))) % 1_000_003


def shaped(value, form):
    return np.full({"small": 3, "large": 600}[form], value) if form else value


def child_of(salt, depth, npes):
    return herds.Ref(("children", salt, depth), (salt + depth) % npes)


def compute(*arguments):
    *inputs, kind, salt, form, noisy = arguments
    lab.runs[salt] += 1
    if kind == "vectorized":
        return (salt + 31 * (inputs[0] // NOISE)) % 1_000_003 * NOISE
    signal = mix(salt, [number(value) // NOISE for value in inputs])
    value = shaped(signal * NOISE + (lab.rng.randrange(NOISE) if noisy else 0), form)
    context = herds.context()
    match kind:
        case "fail":
            raise ZeroDivisionError(salt)
        case "pair":
            return value, value + NOISE
        case "corrupt" if context.attempt == 0 and context.replica == salt % 2:
            return -value - 1
        case "parent":
            context.put(child_of(salt, 0, context.npes), value)
        case "forward":
            return descend(salt, 2, value)
    return value


def descend(salt, depth, value):
    """Hands a value down a chain of kernels, each of which returns the next one's `Ref`."""
    context = herds.context()
    child = child_of(salt, depth - 1, context.npes)
    if depth == 1:
        return context.put(child, value)
    return context.transform(child, descend, args=(salt, depth - 1, value))
