"""One small function for each op, in files by family. Importing a file registers its rules or constraints."""

from abele.onnx.rules import (  # noqa: F401
    activations,
    arithmetic,
    collectives,
    control,
    indexing,
    linear,
    losses,
    mistakes,
    normalization,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    windows,
)
