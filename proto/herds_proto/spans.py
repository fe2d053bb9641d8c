"""Arithmetic on spans: the evenly spaced indices that one block holds."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np


def ascending(span: range) -> range:
    return span if span.step > 0 else span[::-1]


def overlap(a: range, b: range) -> range:
    """The indices in both, ascending."""
    a, b = ascending(a), ascending(b)
    common = math.gcd(a.step, b.step)
    if not a or not b or (b.start - a.start) % common:
        return range(0)
    # The Chinese remainder theorem gives one index on both grids; the rest follow at their lcm.
    period = b.step // common
    strides = (b.start - a.start) // common * pow(a.step // common, -1, period)
    step = a.step * period
    low = max(a.start, b.start)
    return range(low + (a.start + strides * a.step - low) % step, min(a[-1], b[-1]) + 1, step)


def positions(outer: range, inner: range) -> slice:
    """The slice of `outer` that gives `inner`, a non-empty part of it."""
    first, last = outer.index(inner[0]), outer.index(inner[-1])
    if first <= last:
        return slice(first, last + 1, inner.step // outer.step if first < last else 1)
    return slice(first, last - 1 if last else None, inner.step // outer.step)


def remainder(span: range, removed: Iterable[range]) -> list[range]:
    """What is left of `span` without `removed`, as few spans as a greedy pass finds."""
    kept = np.ones(len(span), bool)
    for other in removed:
        if common := overlap(span, other):
            kept[positions(span, common)] = False
    left = np.flatnonzero(kept)
    gaps = np.diff(left)
    turns = np.append(np.flatnonzero(np.diff(gaps)) + 1, len(left) - 1)
    pieces, first = [], 0
    while first < len(left) - 1:
        last = int(turns[np.searchsorted(turns, first, side="right")])
        pieces.append(span[left[first] : left[last] + 1 : gaps[first]])
        first = last + 1
    return pieces + [span[position : position + 1] for position in left[first:]]
