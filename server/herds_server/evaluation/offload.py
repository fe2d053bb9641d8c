"""Calls kernels on an accelerator: their arrays go to it, and the arrays they return stay there."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from herds.device import CPU
from herds.kernel import KernelContext
from herds_proto.ops import Transform
from herds_proto.values import FileStore, Stored, thaw
from herds_server.core.residents import Resident
from herds_server.devices.memory import Memory
from herds_server.devices.readers import only_reads
from herds_server.evaluation.kernels import Kernels
from herds_server.evaluation.library import Library
from herds_server.evaluation.voting import Judge, Result


class DeviceKernels(Kernels):
    def __init__(
        self,
        context: KernelContext,
        library: Library,
        files: FileStore,
        judge: Judge,
        memory: Memory,
    ) -> None:
        super().__init__(context, library, files, judge)
        self._memory, self._device, self._faults = memory, memory.device, memory.faults
        self._device.activate()  # Loading a kernel's modules may already make arrays.

    def _call(self, function: Callable[..., Any], values: list[Any], outputs: int = 0) -> Any:
        device, faults, context = self._device, self._faults, self._context
        with faults:
            faults.before_kernel(context.recipe.out)
            self._take_device()
            arguments = list(map(self._memory.lend, values))
            context.device = device
            try:
                if only_reads(function, arguments, device):
                    returned = [function(*arguments)]
                else:
                    returned = [self._call_untrusted(function, arguments)]
            finally:
                context.device = CPU
            del arguments
            faults.after_kernel()
            if outputs and self._is_sequence(returned[0]):
                return self._kept(list(returned.pop()))
            return self._kept(returned)[0]

    def _call_untrusted(self, function: Callable[..., Any], arguments: list[Any]) -> Any:
        """It may write to its arguments, and it or any library that it calls may use streams."""
        for position, value in enumerate(arguments):  # In place, so that each can be evicted.
            if self._memory.holds(value):
                arguments[position] = value = value.copy()
        self._faults.fork()
        try:
            return function(*arguments)
        finally:
            self._take_device()
            self._faults.join()

    def _take_device(self) -> None:
        self._device.activate()
        self._device.main.use()

    def _is_sequence(self, value: Any) -> bool:
        return isinstance(value, tuple | list) or (self._memory.holds(value) and value.ndim > 0)

    def _kept(self, results: list[Any]) -> list[Any]:
        """Each array as a resident. One that the kernel can still reach, to write, is copied."""
        results.append(object())  # How many references an object has if only this list holds it.
        *counts, alone = [sys.getrefcount(result) for result in results]
        kept = []
        for result, count in zip(results, counts, strict=False):
            if self._memory.holds(result):
                is_own = count == alone and result.flags.c_contiguous and self._device.owns(result)
                result = self._memory.keep(result if is_own else result.copy("C"))
            kept.append(result)
        return kept

    def _column(self, block: Any) -> Any:
        if type(block) is Resident or type(thaw(block)) is np.ndarray:
            return block  # As it is stored, by which its copy on the device is found.
        return super()._column(block)

    def _each(self, recipe: Transform, inputs: list[Stored], attempt: int, replica: int) -> Result:
        return self._apart(recipe, inputs, lambda once: once(attempt, replica))
