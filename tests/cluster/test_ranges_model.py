"""Random calls on ranges, checked against a plain dict."""

import random

import numpy as np
import pytest

from herds import KeyRange, MissingKey, Ragged

FORMS = (np.array, list, lambda values: list(np.array(values)))


class Model:
    """Makes each call on the cluster, and on a dict of what every key must hold."""

    def __init__(self, cluster, namespace, seed):
        self.cluster, self.namespace, self.random = cluster, namespace, random.Random(seed)
        self.values = {}

    def range(self, *, defined, count=None):
        """A range whose keys are all defined, or all free; `None` if none turns up."""
        for _ in range(300):
            step = self.random.choice([1, 1, 1, 2, 3, 6, -1, -3])
            start, length = self.random.randrange(-10, 30), count or self.random.randint(1, 14)
            indices = range(start, start + step * length, step)
            keys = KeyRange(self.namespace, indices, self.random.randrange(3))
            if all((key in self.values) == defined for key in keys) and (
                count or len(keys) > 2 or self.random.random() < 0.05
            ):
                return keys
        return None

    def put(self):
        if keys := self.range(defined=False):
            values = [self.random.randrange(1000) for _ in keys]
            self.values.update(zip(keys, values, strict=True))
            if self.random.random() < 0.2:
                for key, value in zip(keys, values, strict=True):
                    self.cluster.put(key, value)
            else:
                self.cluster.put(keys, self.random.choice(FORMS)(values))

    def map(self):
        if (a := self.range(defined=True)) and (out := self.range(defined=False, count=len(a))):
            b = self.range(defined=True, count=len(a)) or a
            self.cluster.map(out, lambda x, y: x - y, [a, b], vectorized=self.random.random() < 0.5)
            for key, x, y in zip(out, a, b, strict=True):
                self.values[key] = self.values[x] - self.values[y]

    def delete(self):
        if keys := self.range(defined=True):
            self.cluster.delete(keys)
            for key in keys:
                del self.values[key]

    def fetch(self):
        if keys := self.range(defined=True):
            assert list(self.cluster.fetch(keys)) == [self.values[key] for key in keys]

    def miss(self):
        if keys := self.range(defined=False):
            assert not self.cluster.contains(keys)
            with pytest.raises(MissingKey):
                self.cluster.fetch(keys)


@pytest.mark.parametrize("seed", range(12))
def test_ranges_behave_as_a_dict(cluster, ns, seed):
    model = Model(cluster, ns, seed)
    calls = [model.put, model.map, model.delete, model.fetch, model.miss]
    for call in model.random.choices(calls, [3, 4, 3, 3, 1], k=50):
        call()
    assert sorted(ref.key for ref in cluster.keys(ns)) == sorted(model.values)
    assert cluster.fetch(list(model.values)) == list(model.values.values())


@pytest.mark.parametrize("seed", range(3))
def test_slices_of_a_ragged_are_those_of_a_list(seed):
    choose = random.Random(seed)
    rows = [[choose.randrange(100) for _ in range(choose.randrange(4))] for _ in range(12)]
    block = Ragged(np.cumsum([0, *map(len, rows)]), [item for row in rows for item in row])
    for _ in range(200):
        ends = [choose.choice([None, choose.randint(-14, 14)]) for _ in range(2)]
        part = slice(*ends, choose.choice([1, 2, 5, -1, -3]))
        assert [list(row) for row in block[part]] == rows[part]
