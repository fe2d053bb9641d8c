"""The workloads. All but the latencies give tasks or values per second."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import operator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks import work
from benchmarks.corners import payloads, stencil
from benchmarks.harness import Stopwatch, Suite, check
from benchmarks.rows import NPES

_CLIENTS = 4
_OUTPUTS = 4

_workloads = {}
_serials = itertools.count(1)


def row(name, size, *, paced=True):
    """The size is Ray's, and every system's if the time goes into bytes rather than tasks."""

    def register(workload):
        _workloads[name] = workload, size, paced
        return workload

    return register


def add_rows(suite: Suite, tasks_class) -> None:
    def sample(workload, handle, n):
        with tasks_class(handle) as tasks:
            return workload(tasks, n)

    for name, (workload, size, paced) in _workloads.items():
        size *= tasks_class.pace if paced else 1
        suite.row(name, size)(functools.partial(sample, workload))


def increments(work_out, n):
    """The rate of `work_out()`, which gives 1 to n."""
    with Stopwatch() as clock:
        values = work_out()
    work.check_increments(values, n)
    return n / clock.seconds


# Values


def _seeds(n):
    first = next(_serials) << 32
    return range(first, first + n)


def puts(kind, tasks, n):
    values = [payloads.make(kind, seed) for seed in _seeds(n)]
    with Stopwatch() as clock:
        refs = tasks.put_all(values)
    check(all(itertools.starmap(payloads.same, zip(tasks.get(refs), values, strict=True))))
    return n / clock.seconds


def arguments(kind, tasks, n):
    seeds = _seeds(n)
    values = [payloads.make(kind, seed) for seed in seeds]
    with Stopwatch() as clock:
        found = tasks.get(tasks.map(payloads.seed_of, values))
    check(found == list(seeds))
    return n / clock.seconds


@functools.cache
def _maker(kind):
    return lambda seed: payloads.make(kind, seed)


def results(kind, tasks, n):
    seeds = _seeds(n)
    with Stopwatch() as clock:
        values = tasks.get(tasks.map(_maker(kind), seeds))
    check(all(payloads.same(v, payloads.make(kind, s)) for v, s in zip(values, seeds, strict=True)))
    return n / clock.seconds


_UNPACED = {"100KiB": 400, "10MiB": 12, "frame": 200}
for _kind, (_role, _workload) in itertools.product(
    payloads.MAKERS, [("put", puts), ("arg", arguments), ("result", results)]
):
    _row = row(f"{_role}-{_kind}", _UNPACED.get(_kind, 600), paced=_kind not in _UNPACED)
    _row(functools.partial(_workload, _kind))


@row("str-keys", 800)
def str_keys(tasks, n):
    names = [f"user{i}" for i in range(n)]
    return increments(lambda: tasks.get(tasks.map_named(work.increment, range(n), names)), n)


# Graphs


def _element(array, i):
    return int(array[i + 1])


def _total(*values):
    return sum(values)


def _successors(first):
    return tuple(range(first + 1, first + 1 + _OUTPUTS))


@row("shared-input", 600)
def shared_input(tasks, n):
    array = work.make_large(max(n + 1, (10 << 20) // 8))
    array[0] = next(_serials)
    return increments(lambda: tasks.get(tasks.map(_element, range(n), [tasks.put(array)])), n)


@row("fan-in", 800)
def fan_in(tasks, n):
    with Stopwatch() as clock:
        total = tasks.get(tasks.submit(_total, tasks.map(work.increment, range(n))))
    check(total == work.sum_below(n + 1))
    return n / clock.seconds


@row("fan-out", 800)
def fan_out(tasks, n):
    def work_out():
        one = tasks.submit(work.increment, args=(0,))
        return tasks.get(tasks.map(work.add, range(n), [one]))

    return increments(work_out, n)


row("stencil", 600)(stencil.tasks_per_second)
row("metg", 40)(stencil.metg)


@row("outputs", 300)
def outputs(tasks, n):
    def work_out():
        groups = [tasks.submit_outputs(_successors, _OUTPUTS, (_OUTPUTS * i,)) for i in range(n)]
        return tasks.get([ref for group in groups for ref in group])

    return increments(work_out, _OUTPUTS * n) / _OUTPUTS


# Functions


class Counter:
    def __init__(self, count):
        self.count = count

    def following(self):
        return self.count + 1


def fresh(callable_for, tasks, n):
    return increments(lambda: tasks.get([tasks.submit_fresh(callable_for(i)) for i in range(n)]), n)


row("partial", 400)(functools.partial(fresh, lambda i: functools.partial(work.add, i, y=1)))
row("lambda", 400)(functools.partial(fresh, lambda i: lambda i=i: i + 1))
row("method", 400)(functools.partial(fresh, lambda i: Counter(i).following))


@row("first-call", 20, paced=False)
def first_call(tasks, n):
    """Seconds until a function that the cluster has never seen gives its result."""
    salt = next(_serials)
    functions = [eval(f"lambda x: x + {i + salt}", {"__name__": "__main__"}) for i in range(n)]
    return 1 / increments(
        lambda: [tasks.get(tasks.submit(fn, args=(1 - salt,))) for fn in functions], n
    )


def _is_positive(value):
    return value > 0


@row("retries", 600)
def retries(tasks, n, validate=None):
    return increments(
        lambda: tasks.get(tasks.map_checked(work.increment, range(n), 2, validate)), n
    )


row("validate", 600)(functools.partial(retries, validate=_is_positive))


# Small steps


@row("put-get", 100)
def put_get(tasks, n):
    return 1 / increments(lambda: [tasks.get(tasks.put(i + 1)) for i in range(n)], n)


@row("churn", 40)
def churn(tasks, n):
    def once(i):
        refs = [tasks.submit(work.increment, args=(i,))]
        value = tasks.get(refs[0])
        tasks.delete(refs)
        return value

    return 1 / increments(lambda: [once(i) for i in range(n)], n)


@row("delete", 1000)
def delete(tasks, n):
    refs = tasks.put_all([0])
    with Stopwatch() as clock:
        tasks.delete(tasks.put_all(list(range(1, n + 1))))
    check(tasks.get(refs) == [0])
    return n / clock.seconds


@row("regions", 40)
def regions(tasks, n):
    with Stopwatch() as clock:
        groups = [tasks.complete(work.increment, range(4 * i, 4 * i + 4)) for i in range(n)]
    work.check_increments(tasks.get([ref for group in groups for ref in group]), 4 * n)
    return clock.seconds / n


def _one():
    return 1


@row("runs", 40)
def runs(tasks, n):
    with Stopwatch() as clock:
        answers = [tasks.on_each_worker(_one) for _ in range(n)]
    check(answers == [[1] * NPES] * n)
    return clock.seconds / n


# Several callers. These come last, since Ray starts more workers for them, which slow other rows.


def _in_batches(tasks, numbers):
    """As a server would: a few tasks for each request, and then a wait."""
    batches = (numbers[at : at + 20] for at in range(0, len(numbers), 20))
    return [value for batch in batches for value in tasks.get(tasks.map(work.increment, batch))]


def _shared_out(pool, client, n):
    shares = [range(n * k // _CLIENTS, n * (k + 1) // _CLIENTS) for k in range(_CLIENTS)]
    return increments(lambda: functools.reduce(operator.iadd, pool.map(client, shares), []), n)


@row("threads", 800)
def threads(tasks, n):
    with ThreadPoolExecutor(_CLIENTS) as pool:
        return _shared_out(pool, functools.partial(_in_batches, tasks), n)


_client = {}  # In a client process.


def _connect(tasks_class, connect, all_connected):
    _client["tasks"] = tasks = tasks_class(connect())
    _in_batches(tasks, range(20 * NPES))  # Ray starts workers for each client.
    all_connected.wait()


def _as_client(numbers):
    return _in_batches(_client["tasks"], numbers)


@row("processes", 800)
def processes(tasks, n):
    context = multiprocessing.get_context("spawn")
    setting = type(tasks), tasks.connector(), context.Barrier(_CLIENTS)
    with ProcessPoolExecutor(_CLIENTS, context, _connect, setting) as pool:
        list(pool.map(abs, range(_CLIENTS)))  # Starts them all.
        return _shared_out(pool, _as_client, n)


@row("recursion", 60)
def recursion(tasks, calls):
    """The peers need a worker or a thread for each task that waits, so they get few."""
    n, value, following = 1, 1, 1
    while 2 * following - 1 < calls:  # So many calls does fib(n) take.
        n, value, following = n + 1, following, value + following
    with Stopwatch() as clock:
        result = tasks.fibonacci(n)
    check(result == value)
    return (2 * following - 1) / clock.seconds
