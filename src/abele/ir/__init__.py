"""The data that the engine's parts hand to each other."""

from abele.ir.primitive import PRIMITIVES, Primitive, primitive
from abele.ir.routine import RANDOM_KEY, Routine, TensorSpec, constant, has_effect, spec_of
from abele.ir.step import CHANGED, Grouping, Model, OutputMode, Result, StepConfig, Tensors, Watch

__all__ = [
    "CHANGED",
    "PRIMITIVES",
    "RANDOM_KEY",
    "Grouping",
    "Model",
    "OutputMode",
    "Primitive",
    "Result",
    "Routine",
    "StepConfig",
    "TensorSpec",
    "Tensors",
    "Watch",
    "constant",
    "has_effect",
    "primitive",
    "spec_of",
]
