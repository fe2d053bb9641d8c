"""What one client's keys should be, worked out serially."""

from dataclasses import dataclass, field

from herds_proto.errors import CycleError, MissingKey, TransformError
from tests.sim.kernels import mix


@dataclass(eq=False)
class Key:
    kind: str  # "put", "alias", "concat", or what its kernel does.
    salt: int = 0  # For a put, the signal itself.
    inputs: tuple = ()
    offset: int = 0  # Added to the signal: the position among several outputs.
    group: list = field(default_factory=list)  # The keys that one recipe or block defines.
    repeat: object = None  # Makes the very same definition again.
    seen: tuple | None = None  # The value first fetched, and the amnesias before that.
    settled: bool = False  # A region has acknowledged its value.


class Model:
    def __init__(self):
        self.keys = {}

    def ancestry(self, refs):
        """The defined keys that evaluating `refs` may need."""
        found, stack = {}, list(refs)
        while stack:
            if (ref := stack.pop()) in self.keys and ref not in found:
                found[ref] = key = self.keys[ref]
                stack += [*key.inputs, *key.group]
        return found

    def errors(self, ref, path=(), known=None):
        """Each error that a fetch may raise; none if the key has a value."""
        known = {} if known is None else known
        if ref in path:
            return {CycleError}
        if (key := self.keys.get(ref)) is None:
            return {MissingKey}
        if ref not in known:
            inherited = (self.errors(source, (*path, ref), known) for source in key.inputs)
            known[ref] = set().union(*inherited, [TransformError] if key.kind == "fail" else [])
        return known[ref]

    def signal(self, ref):
        key = self.keys[ref]
        if key.kind == "put":
            return key.salt
        if key.kind in ("alias", "concat"):
            return self.signal(key.inputs[-1])
        return mix(key.salt, map(self.signal, key.inputs)) + key.offset

    def valued(self):
        known = {}
        return [ref for ref in self.keys if not self.errors(ref, (), known)]

    def readers(self, refs):
        return [r for r, key in self.keys.items() if r not in refs and set(key.inputs) & set(refs)]

    def with_dependents(self, refs):
        while readers := self.readers(refs):
            refs = [*refs, *readers]
        return refs

    def delete(self, refs):
        """What read these keys, or shared a block with one, is stored by value."""
        touched = [*self.readers(refs), *(ref for ref in refs if ref in self.keys)]
        kept = [member for ref in touched for member in self.keys[ref].group or [ref]]
        signals = {ref: self.signal(ref) for ref in kept if not self.errors(ref)}
        for ref, signal in signals.items():
            key = self.keys[ref]
            if key.kind != "put":
                key.kind, key.salt, key.inputs, key.repeat = "put", signal, (), None
        for ref in refs:
            self.keys.pop(ref, None)
