"""`delete` and `drop`: what goes leaves no trace on any PE, and what stays keeps its value."""

import itertools
import operator
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import herds
from herds import KeyRange


def increment(x):
    return x + 1


def chain(cluster, keys):
    cluster.put(keys[0], 0)
    step = cluster.register(increment)
    for source, key in itertools.pairwise(keys):
        cluster.transform(key, step, [source])


def indices(cluster, ns):
    return sorted(ref.key.index for ref in cluster.keys(ns))


def test_a_deleted_key_is_gone_and_can_be_defined_anew(cluster, ns):
    ref = cluster.put((ns, 0, 0), "old")
    cluster.delete([ref, (ns, 99, 0)])
    assert not cluster.contains(ref)
    with pytest.raises(herds.MissingKey):
        cluster.fetch(ref)
    cluster.put(ref, "new")
    assert cluster.fetch(ref) == "new"


@pytest.mark.parametrize("evaluated", [False, True])
def test_dependents_on_any_pe_keep_their_values(cluster, ns, evaluated):
    source = cluster.put((ns, 0, 0), 10)
    readers = [cluster.transform((ns, pe, 1), increment, [source]) for pe in range(3)]
    further = cluster.transform((ns, 2, 2), increment, [readers[1]])
    if evaluated:
        cluster.fetch(readers)
    cluster.delete(source)
    assert cluster.inspect(further).state == "lazy"
    cluster.put(source, 500)
    assert cluster.fetch([*readers, further]) == [11, 11, 11, 12]
    cluster.transform(readers[1], increment, [source])
    with pytest.raises(herds.DuplicateKey):
        cluster.flush()


def test_dependents_go_too_on_request_and_nothing_runs(cluster, ns):
    keys = [(ns, i, 0) for i in range(12)]
    chain(cluster, keys)
    ran = sum(node.kernels_run for node in cluster.status())
    cluster.delete(keys[4], dependents=True)
    assert indices(cluster, ns) == [0, 1, 2, 3]
    assert sum(node.kernels_run for node in cluster.status()) == ran


@pytest.mark.parametrize("dependents", [False, True])
@pytest.mark.parametrize("how", ["delete", "drop"])
@pytest.mark.parametrize("size", [1, 100_000], ids=["small", "large"])
def test_no_pe_keeps_a_stale_copy(cluster, ns, size, how, dependents):
    for round_ in range(5):
        source = cluster.put((ns, 0, 0), np.full(size, round_))
        readers = [cluster.transform((f"{ns} out", pe, round_), max, [source]) for pe in range(3)]
        assert cluster.fetch(readers) == [round_] * 3
        getattr(cluster, how)(source if how == "delete" else ns, dependents=dependents)
        assert [cluster.contains(reader) for reader in readers] == [not dependents] * 3


def test_a_copy_goes_even_if_its_reader_went_before(cluster, ns):
    source, reader = (ns, 0, 0), (ns, 1, 0)
    for value in (1, 100):
        cluster.put(source, value)
        assert cluster.fetch(cluster.transform(reader, increment, [source])) == value + 1
        cluster.delete(reader)
        cluster.delete(source)


def test_drop_takes_one_namespace_and_spares_its_readers(cluster, ns):
    chain(cluster, [(ns, i, 0) for i in range(9)])
    cluster.put(KeyRange(ns, range(100, 200)), np.arange(100))
    cluster.transform([(ns, 300, 0), (ns, 301, 0)], divmod, args=(7, 2))
    reader = cluster.concat((f"{ns} out", 1, 0), [(ns, 8, 0), (ns, 150, 0), (ns, 301, 0)])
    cluster.drop(ns)
    assert indices(cluster, ns) == []
    assert cluster.fetch(reader).tolist() == [8, 50, 1]


def test_all_that_was_defined_is_freed(cluster, ns):
    before = [node.keys for node in cluster.status()]
    outs = cluster.transform([(ns, i, 0) for i in range(4)], lambda: [*"abcd"])
    cluster.fetch(outs)
    for ref in reversed(outs):
        cluster.delete(ref)
    assert [node.keys for node in cluster.status()] == before


@pytest.mark.parametrize("victim", range(4))
def test_each_of_several_outputs_can_go_alone(cluster, ns, victim):
    source = cluster.put((ns, "source", 0), 10)
    outs = cluster.transform([(ns, i, 0) for i in range(4)], lambda n: range(n, n + 4), [source])
    cluster.delete(outs[victim], dependents=True)
    cluster.delete(source)
    cluster.put(source, 99)
    cluster.put(outs[victim], "new")
    assert cluster.fetch(outs) == ["new" if i == victim else 10 + i for i in range(4)]


def test_several_outputs_follow_their_input(cluster, ns):
    for value in (7, 9):
        source = cluster.put((ns, 0, 1), value)
        outs = cluster.transform([(ns, 1, 0), (ns, 2, 0)], divmod, [source], args=(4,))
        assert cluster.fetch(outs) == [*divmod(value, 4)]
        cluster.delete(source, dependents=True)
        assert indices(cluster, ns) == []


@pytest.mark.parametrize("dependents", [False, True])
def test_part_of_a_range_can_go(cluster, ns, dependents):
    source = cluster.put(KeyRange(ns, range(30)), np.arange(30))
    out = KeyRange(f"{ns} out", range(1, 31))  # Shifted, so that each block is pulled.
    cluster.map(out, increment, [source], vectorized=True)
    cluster.fetch(out)
    cluster.delete(KeyRange(ns, range(10, 20)), dependents=dependents)
    assert indices(cluster, ns) == [*range(10), *range(20, 30)]
    left = [*range(1, 11), *range(21, 31)] if dependents else [*range(1, 31)]
    assert cluster.fetch([(out.namespace, i, 0) for i in left]) == left
    assert indices(cluster, out.namespace) == left
    cluster.put(KeyRange(ns, range(10, 20)), np.zeros(10, int))
    again = cluster.map(KeyRange(out.namespace, range(1, 31), 1), abs, [source], vectorized=True)
    assert cluster.fetch(again).tolist() == [*range(10), *[0] * 10, *range(20, 30)]


def test_a_key_that_stands_for_another_is_its_dependent(cluster, ns):
    def defer():
        return herds.context().put((ns, 1, herds.context().key.version), "first", pe=1)

    kept, taken = (cluster.transform((ns, 0, version), defer) for version in (0, 1))
    cluster.fetch([kept, taken])
    cluster.delete((ns, 1, 0))
    cluster.delete((ns, 1, 1), dependents=True)
    cluster.put((ns, 1, 0), "second")
    assert cluster.fetch(kept) == "first" and not cluster.contains(taken)


def test_a_dependent_that_cannot_be_evaluated_yet_stops_the_delete(cluster, ns):
    source = cluster.put((ns, 0, 0), 1)
    reader = cluster.transform((ns, 1, 0), operator.add, [source, (ns, 2, 0)])
    with pytest.raises(herds.MissingKey, match=r"nothing was deleted.*dependents=True"):
        cluster.delete(source)
    cluster.put((ns, 2, 0), 2)
    cluster.delete(source)
    assert cluster.fetch(reader) == 3


def test_failed_keys_and_cycles_can_be_deleted(cluster, ns):
    zero = cluster.put((ns, 0, 0), 0)
    failing = cluster.transform((ns, 1, 0), lambda x: 1 // x, [zero])
    reader = cluster.transform((ns, 2, 0), increment, [failing])
    cluster.delete(zero)
    cluster.delete(failing)
    cluster.put(failing, 5)
    assert cluster.fetch(reader) == 6
    for i in range(3):
        cluster.transform((ns, i, 1), increment, [(ns, (i + 1) % 3, 1)])
    cluster.delete((ns, 0, 1))
    cluster.put((ns, 0, 1), 0)
    assert cluster.fetch((ns, 1, 1)) == 2


def test_a_result_that_comes_after_its_delete_is_not_the_new_keys(cluster, ns, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    ref = cluster.transform((ns, 0, 0), gate.read_text)
    fetched = []
    waiter = threading.Thread(target=lambda: fetched.append(cluster.fetch(ref, wait=True)))
    waiter.start()
    with gate.open("w") as running:
        cluster.delete(ref)
        cluster.transform(ref, str, args=("new",))
        cluster.flush()
        running.write("old")
    waiter.join()
    assert [*fetched, cluster.fetch(ref)] == ["new", "new"]


def test_a_long_chain_goes_from_its_root(cluster, ns):
    chain(cluster, [(ns, 0, i) for i in range(100_000)])
    cluster.delete((ns, 0, 1), dependents=True)
    assert indices(cluster, ns) == [0]


def test_a_long_chain_across_pes_leaves_its_end(cluster, ns):
    keys = [(ns, i, 0) for i in range(1500)]
    chain(cluster, keys)
    cluster.delete(keys[:1000])
    assert cluster.fetch(keys[1001]) == 1001
    cluster.delete(keys[1000], dependents=True)
    assert indices(cluster, ns) == []


def reciprocals(cluster, ns, **options):
    """Three ranges, each mapped from the one before, in which index 3 fails its chunk."""
    x, y, z = (KeyRange(ns, range(30), version) for version in range(3))
    cluster.put(x, [0 if i == 3 else 1 for i in range(30)])
    cluster.map(y, lambda value: 6 // value, [x], chunk=8, **options)
    cluster.map(z, increment, [y], chunk=8)
    return x, y, z


@pytest.mark.parametrize("evaluated", [False, True])
def test_a_bad_element_can_go_with_its_dependents_and_its_chunk_recovers(cluster, ns, evaluated):
    x, _, z = reciprocals(cluster, ns)
    if evaluated:
        with pytest.raises(herds.TransformError):
            cluster.fetch(z)
    cluster.delete(x[3], dependents=True)
    assert not cluster.contains(z[3])
    assert cluster.fetch([z[:3], z[4:]]) == [[7] * 3, [7] * 26]


@pytest.mark.parametrize("deleted_first", [False, True])
def test_one_key_of_a_failed_chunk_can_be_defined_anew(cluster, ns, deleted_first):
    _, y, z = reciprocals(cluster, ns, retries=1)
    with pytest.raises(herds.TransformError):
        cluster.fetch(z)
    if deleted_first:
        cluster.delete(y[3])
    cluster.put(y[3], -1)
    assert cluster.fetch(z) == [0 if i == 3 else 7 for i in range(30)]


def test_cutting_a_block_that_cannot_be_evaluated_yet_loses_none_of_its_inputs(cluster, ns):
    x = cluster.put(KeyRange(ns, range(12)), range(12))
    y = cluster.map(KeyRange(ns, range(12), 1), operator.add, [x, (ns, 0, "late")], chunk=4)
    with pytest.raises(herds.MissingKey, match="nothing was deleted"):
        cluster.delete([x[3], y[0]])
    cluster.delete([x[3], y[3]])
    cluster.put((ns, 0, "late"), 100)
    assert cluster.fetch(y[::6]) == [100, 106]


def test_threads_can_cut_one_block_at_once(cluster, ns):
    keys = cluster.put(KeyRange(ns, range(40)), np.arange(40), pe=0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: cluster.delete((ns, index, 0), pe=0), range(0, 40, 2)))
    assert indices(cluster, ns) == list(range(1, 40, 2))
    assert cluster.fetch(keys.key[1::2], pe=0).tolist() == list(range(1, 40, 2))


def test_dependents_that_the_deletion_itself_brings_about_keep_their_values(cluster, ns):
    def breed(value, index):
        context = herds.context()
        if index < 3:
            context.transform((ns, index + 1, 1), breed, context.inputs, args=[index + 1], pe=index)
        return value + index

    source = cluster.put((ns, 1, 0), 10)
    cluster.transform((ns, 0, 1), breed, [source], args=[0])
    cluster.delete(source)
    assert sorted(cluster.fetch(list(cluster.keys(ns)))) == [10, 11, 12, 13]
