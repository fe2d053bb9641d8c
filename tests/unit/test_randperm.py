import importlib
import math
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chi2

from herds import apps
from herds.apps import darts
from herds_proto.errors import ProgramError
from tests.unit.ranks import run

module = importlib.import_module("herds.apps.randperm")


def sample(npes, n, count):
    pieces = run(npes, lambda ctx: [apps.randperm(ctx, n, seed) for seed in range(count)])
    return np.array([np.concatenate(each) for each in zip(*pieces, strict=True)])


def p_orders(perms):
    """Chi-squared over all n! orders."""
    count, n = perms.shape
    orders = math.factorial(n)
    seen = np.array(list(Counter(map(bytes, perms)).values()))
    return chi2.sf((seen**2).sum() * orders / count - count, orders - 1)


def p_positions(perms):
    """Chi-squared over how often each number stands at each position."""
    count, n = perms.shape
    table = np.array([np.bincount(column, minlength=n) for column in perms.T])
    return chi2.sf(((table - count / n) ** 2).sum() * (n - 1) / count, (n - 1) ** 2)


def p_pairs(perms):
    """Chi-squared over how often each number is followed by each other."""
    count, n = perms.shape
    table = np.bincount((perms[:, :-1] * n + perms[:, 1:]).ravel(), minlength=n * n)
    seen = table.reshape(n, n)[~np.eye(n, dtype=bool)]
    return chi2.sf(((seen - count / n) ** 2).sum() * n / count, n * (n - 2))


@pytest.mark.parametrize("npes", [1, 2, 3, 7])
@pytest.mark.parametrize("n", [0, 1, 2, 5, 300_001])
def test_it_is_a_permutation(npes, n):
    (perm,) = sample(npes, n, 1)
    assert perm.dtype == np.int64
    assert np.array_equal(np.sort(perm), np.arange(n))


def test_the_seed_alone_decides_whatever_the_timing():
    def permutation(seed, timing):
        return np.concatenate(run(3, apps.randperm, 2_000_000, seed, seed=timing, slow=timing))

    first = permutation(5, 0)
    assert np.array_equal(first, permutation(5, 1))
    assert np.array_equal(first, permutation(5, 2))
    assert not np.array_equal(first, permutation(6, 0))
    assert not np.array_equal(permutation(None, 0), permutation(None, 0))


@pytest.mark.parametrize("npes", [1, 2, 3])
def test_orders_positions_and_pairs_are_uniform(npes, monkeypatch):
    monkeypatch.setattr(module, "_BUCKET_DARTS", 3)  # So that there are several buckets.
    assert p_orders(sample(npes, 4, 400)) > 0.001
    perms = sample(npes, 12, 400)
    assert p_positions(perms) > 0.001
    assert p_pairs(perms) > 0.001


def test_a_large_permutation_mixes_all_its_parts():
    n, parts = 1 << 20, 64
    (perm,) = sample(3, n, 1) * parts // n
    for other in np.arange(n) * parts // n, np.roll(perm, 1):
        table = np.bincount(perm * parts + other, minlength=parts**2)
        statistic = ((table - table.mean()) ** 2).sum() / table.mean()
        assert 0.001 < chi2.sf(statistic, (parts - 1) ** 2) < 0.999


def test_the_statistics_catch_biased_permutations(monkeypatch):
    rotations = (np.arange(12) + np.arange(408)[:, None]) % 12  # Uniform in every position.
    assert p_positions(rotations) > 0.001
    assert p_pairs(rotations) < 1e-9

    def sattolo(items, draws):  # Fisher-Yates with the classic off-by-one.
        for top, draw in zip(range(len(items) - 1, 0, -1), draws, strict=True):
            items[[top, draw % top]] = items[[draw % top, top]]
        return 1

    monkeypatch.setattr(darts, "shuffle", sattolo)
    assert p_orders(sample(2, 4, 400)) < 1e-9
    assert p_positions(sample(2, 12, 400)) < 1e-9


@pytest.mark.parametrize("bound", [1, 2, 3, 7, 672])
def test_every_pe_is_chosen_by_equally_many_draws(bound):
    share = (1 << 16) // bound
    rows, fill = np.empty((bound, share + 2), np.uint32), np.zeros(bound, np.uint64)
    assert darts.throw(np.arange(1 << 16, dtype=np.uint16), 0, rows, fill) == share * bound
    assert fill.tolist() == [share] * bound


def test_the_shuffle_rejects_the_draw_that_would_bias_it():
    items = np.arange(3)  # 2**32 % 3 is 1, so one draw is too many.
    assert darts.shuffle(items, np.array([0], np.uint32)) == 3
    assert darts.shuffle(items, np.array([1], np.uint32)) == 2
    assert items.tolist() == [2, 1, 0]


def test_bad_arguments():
    with pytest.raises(ValueError, match="n must not be negative"):
        run(1, apps.randperm, -1)
    with pytest.raises(ValueError, match="seed must not be negative"):
        run(1, apps.randperm, 1, -1)
    with pytest.raises(TypeError):
        run(1, apps.randperm, 1.5)
    with pytest.raises(ProgramError, match=r"different n: \[5, 6\]"):
        run(2, lambda ctx: apps.randperm(ctx, 5 + ctx.pe))
