"""Works through a plan. It reads the shard's values and writes only to the plan."""

from __future__ import annotations

from functools import partial
from mmap import mmap
from typing import TYPE_CHECKING, Any

import msgspec

from herds.kernel import KernelContext, current
from herds_proto.code import Loaded
from herds_proto.errors import (
    AttemptsFailed,
    Fault,
    HerdsError,
    TransformError,
    ValidationFailed,
)
from herds_proto.keys import INT64_MAX, INT64_MIN, Address, Ref, describe, owner, parse
from herds_proto.ops import Builtin, Transform, Trial, Upload
from herds_proto.values import Codec, FileStore, Packed, Stored, freeze, thaw
from herds_server.core.plan import Bounce, Failure, Irregular, Outcome, Plan, Retry, Spawn, Tally
from herds_server.core.records import Nested, Spawning
from herds_server.core.residents import on_host, residents_in
from herds_server.core.shard import Shard
from herds_server.evaluation import builtins
from herds_server.evaluation.kernels import Kernels
from herds_server.evaluation.library import TO_THAW, Library, thawed
from herds_server.evaluation.voting import NOT_THE_KERNELS_FAULT, Ballot, Judge, Rejected, Result
from herds_server.worker import Interrupted

if TYPE_CHECKING:
    from herds_server.devices.slot import Slot

_BUILTINS = frozenset(map(int, Builtin))
_BOUNCE = Bounce()
_PLAN_BYTES_MAX = 8 << 20


class Evaluator:
    """One for each thread that runs plans."""

    def __init__(
        self,
        shard: Shard,
        npes: int,
        files: FileStore,
        tally: Tally,
        marker: mmap | bytearray,
        slot: Slot | None = None,
    ) -> None:
        """The address of each key goes into `marker` before its kernel runs."""
        self._shard, self._files, self._marker, self._slot = shard, files, marker, slot
        self._context = KernelContext(shard.rank, npes, files)
        self._library = Library(shard.codes)
        self._judge = Judge(shard.rank, tally)
        self._kernels = Kernels(self._context, self._library, files, self._judge)
        self._device_kernels: Kernels | None = None
        self._cutter = builtins.Cutter(files)
        self._codec = Codec(files)
        self._decode_spawn = self._codec.decoder(tuple[list[Nested], list[Upload]])

    @property
    def context(self) -> KernelContext:
        return self._context

    def run(self, plan: Plan) -> None:
        current.context = self._context
        self._reset()
        try:
            self._run(plan)
        finally:
            self._marker[0] = 0
            self._cutter.forget()
            self._context.recipe = Transform(b"", 0)  # Or it would keep its arguments' files.

    def _run(self, plan: Plan) -> None:
        """The loop that every small task pays for, so the common case is spelled out."""
        values, marker, context = self._shard.values, self._marker, self._context
        loaded, report = self._library.loaded, plan.outcomes.append
        made: dict[Address, Stored] = {}
        room = _PLAN_BYTES_MAX
        outcome: Outcome
        inputs: Any
        kernel: Loaded | None = None
        code = None  # That of the last recipe, which the next one tends to share.
        for recipe in plan.recipes:
            if plan.cancelled:
                return
            if inputs := recipe.inputs:
                inputs = []
                try:
                    for source in recipe.inputs:
                        inputs.append(made[source] if source in made else values[source])
                except KeyError:
                    report(_BOUNCE)
                    continue
            address = recipe.out
            marker[: len(address)] = address
            context.recipe = recipe
            try:
                if recipe.code is not code:
                    kernel = None if recipe.code in _BUILTINS else loaded(recipe.code)
                    code = recipe.code
                if kernel is None or recipe.options is not None:
                    outcome = self._run_unusual(recipe, list(inputs))
                    if address in self._shard.lost:  # It must be compared before any use.
                        outcome = on_host(outcome)
                else:
                    inputs += recipe.args
                    for value in inputs:
                        if type(value) in TO_THAW:
                            inputs = thawed(inputs)
                            break
                    if (function := kernel.fixed) is None:
                        captures: Any = recipe.captures
                        for value in captures:
                            if type(value) in TO_THAW:
                                captures = thawed(captures)
                                break
                        function = kernel.bind(captures)
                    value = function(*inputs)
                    kind = type(value)
                    if context.definitions or kind is Ref:
                        outcome = _outcome(address, self._kernels.result(value))
                    elif (kind is int and INT64_MIN <= value <= INT64_MAX) or kind is float:
                        made[address] = value
                        report(value)
                        continue
                    else:
                        outcome = freeze(value, self._files)
            except Interrupted:
                raise
            except BaseException as error:
                outcome = self._failure(recipe, error)
                self._reset()
            if not isinstance(outcome, Irregular):
                made[address] = outcome
            report(outcome)
            if type(outcome) is Packed and (room := room - outcome.nbytes) < 0:
                return  # The rest is planned again, once the journal has taken these.

    def _reset(self) -> None:
        context = self._context
        context.pe, context.attempt, context.replica = context.host, 0, 0
        context.seeded, context.elements_done = None, None
        context.definitions, context.uploads = [], {}

    def _run_unusual(self, recipe: Transform, inputs: list[Any]) -> Outcome:
        outcome: Outcome
        match recipe.code:
            case Builtin.ALIAS:
                return inputs[0]  # type: ignore[no-any-return]
            case Builtin.PICK:
                picked = inputs[0][recipe.args[0]]
                if type(picked) is list:
                    return _outcome(recipe.out, Result(None, picked[0], [], []))
                return picked  # type: ignore[no-any-return]
            case Builtin.ASSEMBLE:
                return self._cutter.cut(recipe, self._on_host(inputs))
            case Builtin.LIST:
                return freeze(thawed(inputs or recipe.args), self._files)
            case Builtin.CONCAT:
                return builtins.concat(recipe, self._on_host(inputs), self._files)
            case Builtin.FINISH:
                for resident in residents_in(inputs[0]):
                    resident.keeper.finish(resident)
                return inputs[0]  # type: ignore[no-any-return]
            case Builtin.DOWNLOAD:
                return self._on_host(inputs)[0]
            case Builtin.TRIAL:
                outcome = self._trial(recipe.args[0], inputs)
            case Builtin.VOTE:
                outcome = self._vote(recipe, inputs)
            case _:
                outcome = _outcome(recipe.out, self._kernels_for(recipe).accepted(recipe, inputs))
        self._reset()
        return outcome

    # Devices

    def _kernels_for(self, recipe: Transform) -> Kernels:
        if recipe.options is None or recipe.options.device == "cpu" or self._slot is None:
            return self._kernels
        if self._device_kernels is None and (memory := self._slot.open()):
            from herds_server.evaluation.offload import DeviceKernels

            self._shard.has_residents = True
            self._device_kernels = DeviceKernels(
                self._context, self._library, self._files, self._judge, memory
            )
        if self._device_kernels is None and recipe.options.device == "gpu":
            raise self._slot.unavailable()
        return self._device_kernels or self._kernels

    def _on_host(self, inputs: list[Stored]) -> list[Stored]:
        return on_host(inputs) if self._shard.has_residents else inputs

    # Spread replicas. A ballot travels as the bundle [digest, value, forward, definitions, files],
    # or as [fault] if the kernel raised.

    def _trial(self, trial: Trial, inputs: list[Stored]) -> Stored:
        recipe = trial.recipe
        assert recipe.options is not None
        self._marker[: len(recipe.out)] = recipe.out
        self._context.pe = owner(recipe.out)
        kernels = self._kernels_for(recipe)

        def once(attempt: int, replica: int) -> Result:
            result = kernels.once(recipe, inputs, attempt, replica)
            result.value = on_host(result.value)  # The ballot travels.
            return result

        _, digest, result = self._judge.cast(once, trial.attempt, trial.replica, recipe.options, [])
        if isinstance(result, BaseException):
            return [msgspec.msgpack.encode(self._raised(TransformError, recipe, "", result))]
        encoded, files = self._codec.encode((result.definitions, result.uploads))
        return [digest, result.value, result.forward, freeze(encoded, self._files), [*files]]

    def _vote(self, vote: Transform, bundles: list[Any]) -> Outcome:
        recipe, attempt = vote.args
        self._context.recipe = recipe
        ballots = [self._ballot(owner(a), b) for a, b in zip(vote.inputs, bundles, strict=True)]
        validate = partial(self._kernels_for(recipe).validate, recipe)
        result = self._judge.decide(ballots, attempt, recipe.options, validate)
        return _outcome(recipe.out, result) if result else Retry()

    def _ballot(self, pe: int, bundle: list[Any]) -> Ballot:
        if len(bundle) == 1:
            return Ballot(pe, b"", msgspec.msgpack.decode(bundle[0], type=Fault).error())
        digest, value, forward, encoded, _ = bundle
        (definitions, uploads), _ = self._decode_spawn(thaw(encoded))
        return Ballot(pe, digest, Result(value, forward, definitions, uploads))

    # Errors

    def _failure(self, recipe: Transform, error: BaseException) -> Failure:
        if recipe.code in (Builtin.TRIAL, Builtin.VOTE):
            recipe = recipe.args[0].recipe if recipe.code == Builtin.TRIAL else recipe.args[0]
        if isinstance(error, NOT_THE_KERNELS_FAULT):
            message = f"{self._subject(recipe)} cannot run: {error}"
            return Failure(Fault(type(error).__name__, message), lasting=False)
        if isinstance(error, Rejected):
            if cause := error.__cause__:
                return Failure(self._raised(AttemptsFailed, recipe, f" {error}", cause))
            message = (
                f"{self._subject(recipe)} gave no acceptable result: {error}. Check that the "
                "kernel is deterministic, and see cluster.status() for a PE with many mismatches."
            )
            return Failure(Fault.of(ValidationFailed(message)))
        # A package may yet be installed.
        lasting = not isinstance(error, ModuleNotFoundError)
        return Failure(self._raised(TransformError, recipe, "", error), lasting)

    def _raised(
        self, kind: type[HerdsError], recipe: Transform, detail: str, error: BaseException
    ) -> Fault:
        return Fault.raised(kind, f"{self._subject(recipe)}{detail}", without_our_frames(error))

    def _subject(self, recipe: Transform) -> str:
        place, done = parse(recipe.out), self._context.elements_done
        address = recipe.out
        if done is not None and len(done) < len(place.indices):
            address = place.at(place.indices[len(done)])
        return f"{self._library.name(recipe.code)}, computing {describe(address)},"


def _outcome(address: Address, result: Result) -> Outcome:
    if result.definitions or result.forward:
        # This record is journalled, and the keys that it defines fit no other value.
        spawning = Spawning(address, on_host(result.value), result.forward, result.definitions)
        return Spawn(spawning, result.uploads)
    return result.value  # type: ignore[no-any-return]


def without_our_frames(error: BaseException) -> BaseException:
    """Start the traceback at the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("herds_server."):
        frames = frames.tb_next
    return error.with_traceback(frames)
