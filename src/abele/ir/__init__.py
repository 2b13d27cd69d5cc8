"""The data that the engine's parts hand to each other."""

from abele.ir.primitive import PRIMITIVES, Primitive, primitive
from abele.ir.routine import RANDOM_KEY, Routine, TensorSpec, constant, has_effect, spec_of
from abele.ir.step import Model, OutputMode, Result, StepConfig

__all__ = [
    "PRIMITIVES",
    "RANDOM_KEY",
    "Model",
    "OutputMode",
    "Primitive",
    "Result",
    "Routine",
    "StepConfig",
    "TensorSpec",
    "constant",
    "has_effect",
    "primitive",
    "spec_of",
]
