"""Calls of one micro-batch that never leave native code, with none of the streams that others need."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from abele.ir import TensorSpec
from abele.ir.step import INPUT, OUTPUT
from abele.passes.draft import mode_of
from abele.passes.streams import MOMENTS, TIMES
from abele.runtime.engine import Engine

_address = Tensor.data_ptr


def is_as_slot(tensor: Tensor, spec: TensorSpec) -> bool:
    """Whether native code can read its memory as it is."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.dtype == spec.dtype and tensor.is_contiguous()


class Direct:
    """For the program that the engine has just run."""

    @staticmethod
    def fits(engine: Engine) -> bool:
        compiled, config = engine.variant.compiled, engine.config
        if not (compiled and engine.step.routine and hasattr(compiled.executable, "at_addresses")):
            return False
        is_plain = engine.compiler.per_call == 1 and not config.distributed and not compiled.executable.departures
        return is_plain and all(mode_of(name, config).kind != "sum" for name in engine.outputs)

    def __init__(self, engine: Engine, outputs: Sequence[str]) -> None:
        """`outputs` are all that it has, in the order in which they are wanted."""
        assert engine.variant.compiled
        self._engine, self.compiled = engine, engine.variant.compiled
        self._times = torch.empty(1, 1, len(MOMENTS), dtype=torch.float64, device="cpu")
        slots = [*(INPUT + name for name in engine.inputs), *(OUTPUT + name for name in outputs)]
        self._run = self.compiled.executable.at_addresses(slots, {TIMES: self._times})  # type: ignore[attr-defined]
        models = (torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in map(engine.outputs.get, outputs))  # type: ignore[misc]
        self._makers = [functools.partial(torch.empty_like, model) for model in models]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Each input `is_as_slot`. None, with nothing changed, if the call takes the engine's `run`."""
        outputs = list(map(operator.call, self._makers))
        addresses = map(_address, (*inputs, *outputs))
        return outputs if self._engine.run_at(self.compiled, self._run, addresses, self._times) else None
