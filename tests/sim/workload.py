"""A client that takes random steps, and checks every answer against its serial model.

A script is a list of `(step, seed)`. Clients keep to their own namespaces, but for `SHARED` keys.
"""

import contextlib
import itertools
import random
from functools import partial

import numpy as np
import pytest

from herds import KeyRange, Ref
from herds_proto import ops
from herds_proto.errors import CycleError, DuplicateKey, HerdsError, MissingKey, NodeLost, Timeout
from tests.sim.kernels import NOISE, child_of, number, shaped
from tests.sim.model import Key, Model

STEPS = (
    *["put", "fetch"] * 3,
    *["transform"] * 5,
    *["delete", "fill", "region", "spawn", "renew"] * 2,
    *("pair", "guarded", "transfer", "concat", "block", "map", "dangle", "fail", "mend", "repeat"),
    *("clash", "contest", "ring", "await_key", "flush", "glance", "drop", "listing"),
)
_DEFINING = ("put", "transform", "transform", "spawn", "pair", "guarded", "transfer", "map")
_FORMS = ("", "", "", "small", "large")
_RANGE_KEYS_MAX = 8


class Workload:
    def __init__(self, world, name, script, shared):
        self.world, self.script, self.shared = world, script, shared
        self.model = Model()
        self.acknowledged = {}  # Keys that must survive anything, with their signals.
        self.allowed_runs = {}  # By salt, for kernels that something has needed.
        self.finished = False
        self._name = name
        self._fresh = itertools.count(1000 * name + 1)
        self._runs_each = {}
        self._vacant = []  # Deleted, or named as an input and not yet defined.
        self._ranges = []
        self._region = None

    def __call__(self, client):
        self.client, self.kernel = client, self.shared.kernel
        try:
            for step, seed in self.script:
                self.rng = random.Random(seed)
                getattr(self, step)()
            self.flush()
            client.close()
            self.finished = True
        except NodeLost:
            assert self.world.node_timeout < 60, "a node was given up on too soon"
            client.network.close()

    # Choices

    def _new_ref(self):
        key = (f"{self._name}{self.rng.choice('ab')}", next(self._fresh), 0)
        return Ref(key, self.rng.randrange(self.world.npes))

    def _some(self, refs, most):
        recent = list(refs)[-8:]
        return [self.rng.choice(recent) for _ in range(self.rng.randint(1, most) if recent else 0)]

    def _inputs(self):
        return self._some(self.model.keys if self._region is None else self.model.valued(), 3)

    def _style(self, kind):
        """A value's form, and whether it is noisy. A power cut may lose what is not a number."""
        form, noisy = self.rng.choice(_FORMS), self.rng.random() < 0.5
        fragile = form == "large" or kind in ("parent", "forward", "pair")
        return form, noisy and kind != "corrupt" and not (fragile and self.world.power_cuts)

    # Definitions

    def _note(self, ref, key):
        self.model.keys[ref] = key
        if self._region is not None and key.kind != "put":
            self._region.append(ref)

    def _define(self, out, kind, inputs, runs=1, **options):
        salt = next(self._fresh)
        args = (kind, salt, *self._style(kind))
        define = partial(self.client.transform, out, self.kernel, inputs, args=args, **options)
        group = out if isinstance(out, list) else []
        for offset, ref in enumerate(group or [out]):
            self._note(ref, Key(kind, salt, tuple(inputs), offset, group, define))
        self._runs_each[salt] = runs
        define()

    def put(self, ref=None):
        ref, signal = ref or self._new_ref(), next(self._fresh)
        put = partial(self.client.put, ref, shaped(signal * NOISE, self.rng.choice(_FORMS)))
        self._note(ref, Key("put", signal, repeat=put))
        put()

    def transform(self):
        self._define(self._new_ref(), "plain", self._inputs())

    def fail(self):
        self._define(self._new_ref(), "fail", self._inputs())

    def spawn(self):
        self._define(self._new_ref(), self.rng.choice(["parent", "forward"]), self._inputs())

    def pair(self):
        inputs = self._some(self.model.valued(), 2)
        self._define([self._new_ref(), self._new_ref()], "pair", inputs)

    def guarded(self):
        """One replica of the first attempt is corrupted."""
        replicas = self.rng.randint(1, 3)
        spread = replicas <= self.world.npes and self.rng.random() < 0.6
        check = self.shared.is_sound if replicas == 1 or self.rng.random() < 0.3 else None
        options = {"replicas": replicas, "spread": spread, "validate": check}
        runs = float("inf") if spread else 2 * replicas  # Withdrawn ballots are cast again.
        self._define(self._new_ref(), "corrupt", self._inputs(), runs, **options)

    def dangle(self):
        self._vacant.append(absent := self._new_ref())
        self._define(self._new_ref(), "plain", [*self._inputs(), absent])

    def fill(self):
        """Define a key that others may be waiting for, perhaps in terms of those."""
        if self._vacant:
            ref = self._vacant.pop(self.rng.randrange(len(self._vacant)))
            if self.rng.random() < 0.5:
                self.put(ref)
            else:
                self._define(ref, "plain", self._inputs())
            self._fetch(self._some(self.model.with_dependents([ref]), 1))

    def mend(self):
        """See a kernel fail, define its key anew, and at once read what depends on it."""
        keys = self.model.keys
        if self.rng.random() < 0.7:
            self._define(self._new_ref(), "fail", [])
            self._define(self._new_ref(), "fail", [])
            self._define(self._new_ref(), "plain", list(keys)[-2:])
            self._fetch(list(keys)[-1:])
        ripe = [r for r, k in keys.items() if k.kind == "fail" and not self._errors(k.inputs)]
        refs, amnesias = ripe[-2:], None
        while amnesias != self.world.amnesias:  # A node that forgot a failure would refuse.
            amnesias = self.world.amnesias
            for ref in refs:
                self._fetch([ref])
                if self.world.power_cuts:
                    self.client._session.ask(ref.pe, ops.Sync)
        for ref in refs:
            self._define(ref, "plain", self._some(self.model.valued(), 2))
        if self.rng.random() < 0.5:
            self.region(refs)
        self._fetch(self.model.with_dependents(refs)[-1:])

    def transfer(self):
        for source in self._some(self.model.valued(), 1):
            out = self._new_ref()
            self._note(out, Key("alias", inputs=(source,)))
            if self.rng.random() < 0.5:
                self._need([out])
                self.client.transfer_to_remote(source, out.pe, as_key=out.key)
            else:
                self.client.transfer_from_remote(source, source.pe, as_key=out)

    def concat(self):
        if inputs := self._inputs():
            self._note(out := self._new_ref(), Key("concat", inputs=tuple(inputs)))
            self.client.concat(out, inputs)

    def _new_range(self, count, key_at, chunk=_RANGE_KEYS_MAX):
        start = self.rng.randrange(3)
        keys = KeyRange(f"{self._name}r", range(start, start + count), next(self._fresh))
        refs = self._refs(keys)
        for position, ref in enumerate(refs):
            self._note(ref, key := key_at(position))
            key.group = [ref] if chunk == 1 else [other for other in refs if other.pe == ref.pe]
        self._ranges.append(keys)
        return keys

    def _refs(self, keys):
        return [Ref(key, self.client.home(key)) for key in keys]

    def block(self):
        signals = [next(self._fresh) for _ in range(self.rng.randint(1, _RANGE_KEYS_MAX))]
        keys = self._new_range(len(signals), lambda position: Key("put", signals[position]))
        values = np.array(signals) * NOISE
        self.client.put(keys, values if self.rng.random() < 0.5 else values.tolist())

    def map(self):
        for source in self._some(self._whole_ranges(), 1):
            salt, refs = next(self._fresh), self._refs(source)
            kind = self.rng.choice(["plain", "vectorized"])
            chunk = self.rng.choice([1, _RANGE_KEYS_MAX])
            keys = [Key("plain", salt, (ref,)) for ref in refs]
            out = self._new_range(len(refs), keys.__getitem__, chunk)
            self._runs_each[salt] = len(refs)
            args = (kind, salt, "", kind == "plain" and not self.world.power_cuts)
            self.client.map(
                out, self.kernel, [source], args=args, vectorized=kind != "plain", chunk=chunk
            )

    def _whole_ranges(self):
        return [r for r in self._ranges if all(ref in self.model.keys for ref in self._refs(r))]

    # One key, one value

    def repeat(self):
        for ref in self._some([r for r, key in self.model.keys.items() if key.repeat], 1):
            if self.model.keys[ref].kind != "fail":
                self.model.keys[ref].repeat()

    def clash(self):
        for ref in self._some(self.model.valued(), 1):
            self.client.put(ref, "another value")
            with pytest.raises(DuplicateKey):
                self.client.flush() if self.rng.random() < 0.5 else self._fetch([ref])
            self.flush()

    def contest(self):
        """Of the clients that put one key, exactly one is not refused."""
        key = ("contested", self.rng.randrange(2), 0)
        self.client.put(key, self._name)
        won = False
        with contextlib.suppress(DuplicateKey):
            self.client.flush()
            won = True
        winner = self.client.fetch(key)
        assert won == (winner == self._name), "DuplicateKey was not raised exactly once"
        assert self.shared.winners.setdefault(key, winner) == winner, "a key shows two values"

    def ring(self):
        """Each client enters the same cycle at a key of its own."""
        ring = [("ring", index, 0) for index in range(4)]
        for key, source in zip(ring, [*ring[1:], ring[0]], strict=True):
            self.client.transform(key, self.kernel, [source])
        with pytest.raises(CycleError):
            self.client.fetch(ring[2 * self._name % 4], wait=self.rng.random() < 0.5)

    def await_key(self):
        """Wait for an input that another client has yet to put."""
        late, out, salt = ("late", next(self._fresh), 0), self._new_ref(), next(self._fresh)
        self.shared.put_later(late, self.rng.choice([0.001, 0.05]))
        self._note(out, Key("put", salt))
        self.allowed_runs[salt] = 1
        self.client.transform(out, self.kernel, [late], args=("plain", salt, "", False))
        self._fetch([out], wait=True)

    # Reads

    def _errors(self, refs):
        return set().union(*map(self.model.errors, refs))

    def _need(self, refs):
        for key in self.model.ancestry(refs).values():
            if key.salt in self._runs_each and key.kind != "put":
                self.allowed_runs[key.salt] = self._runs_each[key.salt]

    def _fetch(self, refs, keys=None, **options):
        self._need(refs)
        if errors := self._errors(refs):
            with pytest.raises(tuple(errors)):
                self.client.fetch(refs, **options)
            return
        amnesias = self.world.amnesias
        for ref, value in zip(refs, self.client.fetch(keys or refs, **options), strict=True):
            key = self.model.keys[ref]
            self.check(ref, key, self.model.signal(ref), value, amnesias)
            if key.kind in ("parent", "forward"):
                self._check_child(key, value, amnesias)

    def _check_child(self, key, value, amnesias):
        """A fetch acknowledges nothing, so a power cut may undo a result along with its child."""
        try:
            child = self.client.fetch(child_of(key.salt, 0, self.world.npes))
        except MissingKey:
            if key.settled or amnesias == self.world.amnesias:
                raise
        else:
            assert number(child) == number(value), "a kernel's definitions happened twice"

    def check(self, ref, key, signal, value, amnesias):
        assert number(value) // NOISE == signal, f"{ref} has a wrong value"
        if key.seen and (key.settled or key.seen[1] == self.world.amnesias):
            assert number(value) == key.seen[0], f"{ref} shows two values"
        key.seen = number(value), amnesias

    def fetch(self):
        if self.rng.random() < 0.25 and (ranges := self._whole_ranges()):
            keys = self.rng.choice(ranges)[:: self.rng.choice([1, 2, -1])]
            self._fetch(self._refs(keys), keys)
        else:
            self._fetch(self._some(self.model.keys, 3))

    def glance(self, refs=()):
        """Give up on a fetch, most likely while its work is under way."""
        refs = refs or self._some(self.model.keys, 3)
        self._need(refs)
        with contextlib.suppress(Timeout, *self._errors(refs)):
            self.client.fetch(refs, wait=True, timeout=self.rng.choice([0.0005, 0.002, 0.02]))

    def listing(self):
        listed = [ref for letter in "abr" for ref in self.client.keys(f"{self._name}{letter}")]
        assert len(listed) == len(set(listed))
        assert not (wrong := set(listed) ^ self.model.keys.keys()), f"wrongly listed: {wrong}"

    # Acknowledgements

    def flush(self):
        self.client.flush()
        self.acknowledged = {
            ref: (self.model.keys[ref], self.model.signal(ref)) for ref in self.model.valued()
        }

    def region(self, inputs=()):
        self._region = inside = []
        with self.client.comm_region():
            if inputs and not self._errors(inputs):
                self._define(self._new_ref(), "plain", inputs)
            for _ in range(self.rng.randint(1, 4)):
                getattr(self, self.rng.choice(_DEFINING))()
            self._need(inside)
        self._region = None
        for ref in inside:
            key = self.model.keys[ref]
            key.settled = True
            assert key.kind == "alias" or self.shared.lab.runs[key.salt], f"{ref} did not run"
            self.acknowledged[ref] = key, self.model.signal(ref)

    # Deletion

    def delete(self):
        if self.rng.random() < 0.25 and self._ranges:
            keys = self.rng.choice(self._ranges)[self.rng.randrange(2) :: self.rng.randint(1, 3)]
            self._remove(self._refs(keys), partial(self.client.delete, keys))
        elif refs := self._some(self.model.keys, 2):
            keys = self.model.keys
            refs += [other for ref in refs if keys[ref].kind == "pair" for other in keys[ref].group]
            self._remove(refs, partial(self.client.delete, refs))

    def renew(self):
        """Give a key another value, and read it at once on a PE that had, or wanted, the old."""
        keys = self.model.keys
        for ref in self._some([r for r in self.model.valued() if not keys[r].group], 1):
            self._define(reader := self._new_ref(), "plain", [ref])
            self.glance([reader]) if self.rng.random() < 0.5 else self._fetch([reader])
            self._remove([ref], partial(self.client.delete, ref))
            if ref not in keys:
                self._vacant.remove(ref)
                self.put(ref)
                self._define(reader := Ref(self._new_ref().key, reader.pe), "plain", [ref])
                self._fetch([reader])

    def drop(self):
        namespace = f"{self._name}{self.rng.choice('abr')}"
        keys = self.model.keys
        named = [*keys, *(source for key in keys.values() for source in key.inputs)]
        refs = [ref for ref in dict.fromkeys(named) if ref.key.namespace == namespace]
        if all(set(keys[ref].group) <= set(refs) for ref in refs if ref in keys):
            self._remove(refs, partial(self.client.drop, namespace))

    def _insist(self, delete):
        try:
            delete()
        except HerdsError as error:
            if not (self.world.power_cuts and "call it again" in str(error)):
                raise
            self._insist(delete)

    def _remove(self, refs, call):
        model, dependents = self.model, self.rng.random() < 0.4
        refs = model.with_dependents(refs) if dependents else refs
        readers = model.readers(refs)
        self._need([*readers, *refs])
        for ref in refs:
            self.acknowledged.pop(ref, None)
        try:
            self._insist(partial(call, dependents=dependents))
        except HerdsError as error:
            if type(error) not in self._errors(readers) or "nothing was deleted" not in str(error):
                raise
            return
        for reader in readers:
            harmed = [s for s in model.keys[reader].inputs if s in refs and not model.errors(s)]
            assert not (harmed and model.errors(reader)) or model.keys[reader].kind == "fail"
        plain = [ref for ref in refs if ref in model.keys and not model.keys[ref].group]
        self._vacant += dict.fromkeys(plain)
        model.delete(refs)
        for key in model.keys.values():
            key.group = [ref for ref in key.group if ref in model.keys]
