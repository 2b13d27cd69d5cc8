"""Tells a model's weights from the constants that today's exporters store beside them."""

import re
from collections.abc import Iterable, Mapping

import onnx

from abele.onnx.registry import LAST_POPART_OPSET, ONNX

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


def exported_constants(model: onnx.ModelProto, opsets: Mapping[str, int]) -> set[str]:
    """The initializers that must not be trained, such as the scale of attention or a table of positions.

    To PopART every initializer is a weight, and that holds for the opsets that it knew and for any initializer that is
    also listed as an input. Otherwise a scalar is a constant, unless torch's exporter recorded that it is a parameter.
    So is a buffer, and whatever the exporter computed without using a parameter.
    """
    if opsets.get(ONNX, 1) <= LAST_POPART_OPSET:
        return set()
    roles = re.findall(
        r"^\S+: ([A-Z_]+) target='([^']*)'", _notes(model.graph.metadata_props).get(_SIGNATURE, ""), re.M
    )
    parameters = {name for role, name in roles if role == "PARAMETER"}
    buffers = {name for _, name in roles} - parameters
    notes = {value.name: _notes(value.metadata_props) for value in model.graph.value_info}
    constants = set()
    for tensor in model.graph.initializer:
        folded = (notes.get(tensor.name, {}) | _notes(tensor.metadata_props)).get(_FOLDED_FROM)
        sources = {tensor.name, *re.findall(r"'([^']*)'", folded or "")}
        known_constant = tensor.name in buffers or (folded is not None and roles)
        if tensor.name not in parameters and (not tensor.dims or (known_constant and sources.isdisjoint(parameters))):
            constants.add(tensor.name)
    return constants.difference(value.name for value in model.graph.input)


def _notes(entries: Iterable[onnx.StringStringEntryProto]) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries}
