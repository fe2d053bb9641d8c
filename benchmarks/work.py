"""The kernels, inputs and checks that every system shares."""

from __future__ import annotations

import numpy as np

from benchmarks.harness import check

LARGE_ELEMENTS = (256 << 20) // 8
BULK_PER_PE = 10_000_000
WIDE_PER_PE = 4_000_000
WIDE_SLOTS_PER_ACCESS = 5  # So many that every access has to travel to its slot.


def increment(x):
    return x + 1


def add(x, y):
    return x + y


def make_large(n):
    return np.arange(n, dtype=np.int64)


def read_large(array):
    return int(array.sum())


def sum_below(n):
    return n * (n - 1) // 2


def check_increments(values, n):
    check(np.array_equal(values, np.arange(1, n + 1)))


def check_large(array, n):
    check(np.array_equal(array, make_large(n)))


def check_shuffled(pieces, n):
    values = np.concatenate(pieces).astype(np.int64, copy=False)
    seen = np.zeros(n, bool)
    seen[values] = True
    check(len(values) == n and values.min() == 0 and seen.all())
    # A uniform permutation rises at n/2 of its steps, give or take sqrt(n/12).
    rises = np.count_nonzero(values[1:] > values[:-1])
    check(abs(rises - n / 2) < 3 * n**0.5)


class CyclicTable:
    """One PE's view of a table dealt cyclically, and its `n` random accesses to it."""

    def __init__(self, pe, npes, n, slots_per_access=0.1):
        self._pe, self._npes, self._n = pe, npes, n
        self._slots = max(1, int(n * slots_per_access))
        self.indices = self._indices_of(pe)

    def zeros(self):
        return np.full(self._slots, 0, np.int64)  # Unlike np.zeros, this touches the pages.

    def contents(self):
        return self._content_at(np.arange(self._slots) * self._npes + self._pe)

    def check_counts(self, counts):
        indices = np.concatenate([self._indices_of(pe) for pe in range(self._npes)])
        mine = indices.compress(indices % self._npes == self._pe) // self._npes
        check(np.array_equal(counts, np.bincount(mine, minlength=self._slots)))

    def check_gathered(self, values):
        check(np.array_equal(values, self._content_at(self.indices)))

    def _indices_of(self, pe):
        return np.random.default_rng(pe).integers(self._slots * self._npes, size=self._n)

    @staticmethod
    def _content_at(indices):
        return indices * 0x1_0000_0001 + 1  # Needs all 64 bits.
