"""ONNX models on disk, and initializers that are stored beside them."""

import copy
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import uses_external_data

from abele.frontends.popart.errors import popart_exception, popart_runtime_error
from abele.onnx import external_path, read_model, to_numpy, to_tensor, trust_file
from abele.onnx.files import LINKED
from abele.runtime.saved import atomic_write

Source = bytes | str | os.PathLike[str]
#: Marks a model that the builder made, as opposed to one that it loaded.
PRODUCER = "abele.popart"
_INTEGER_FIELDS: dict[int, str] = {TensorProto.INT32: "int32_data", TensorProto.INT64: "int64_data"}


def make_tensor(array: np.ndarray, name: str = "") -> TensorProto:
    """The tensor, with its values in the field where programs that read PopART's models look for them."""
    try:
        tensor = numpy_helper.from_array(array, name)
    except (ValueError, KeyError, NotImplementedError):
        raise popart_exception(
            f"Unsupported data type for initialized data ({array.dtype}) of '{name}'. Convert it with astype."
        ) from None
    if tensor.data_type == TensorProto.FLOAT and array.size:
        # Packed floats and raw bytes are encoded alike but for the first byte, the field's tag. Changing that is far
        # quicker than appending numbers one by one.
        encoded = bytearray(TensorProto(raw_data=tensor.raw_data).SerializeToString())
        encoded[0] = TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2
        tensor.ClearField("raw_data")
        tensor.MergeFromString(bytes(encoded))
    elif tensor.data_type in _INTEGER_FIELDS:
        tensor.ClearField("raw_data")
        getattr(tensor, _INTEGER_FIELDS[tensor.data_type]).extend(array.ravel().tolist())
    return tensor


def _paired_halves(array: np.ndarray, name: str) -> TensorProto:
    """Two values to an int32, where ONNX has one. The SDK saved trained weights so, and programs read them so."""
    pairs = np.pad(array.ravel(), (0, array.size % 2)).view(np.int32)
    return TensorProto(name=name, dims=array.shape, data_type=TensorProto.FLOAT16, int32_data=pairs.tolist())


def to_array(tensor: TensorProto) -> np.ndarray:
    return to_numpy(to_tensor(tensor))


def load(source: Source) -> onnx.ModelProto:
    """Read a model, with float16 in the standard layout and external files named so as to be found from anywhere."""
    model, folder = read_model(source)
    for name in (name for name in _names_in(model) if not isinstance(name, str)):
        shown = "The model" if folder is None else f"The model in {os.fsdecode(source)}"
        raise popart_exception(f"{shown} is damaged: the name {name!r} is not UTF-8 text.")
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16 and tensor.int32_data:
            tensor.CopyFrom(make_tensor(to_array(tensor), tensor.name))
    if folder is not None:
        for tensor in _external_tensors(model.graph):
            path = external_path(tensor, folder)
            trust_file(path)
            _entries(tensor)["location"].value = str(path)
    return model


def _names_in(model: onnx.ModelProto) -> Iterable[str | bytes]:
    """Protobuf gives a name that it cannot decode as bytes."""
    yield from (entry.domain for entry in model.opset_import)
    yield from (text for entry in model.metadata_props for text in (entry.key, entry.value))
    for graph in graphs_in(model.graph):
        yield from (value.name for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer))
        for node in graph.node:
            yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
            yield from (attribute.name for attribute in node.attribute)


def serialized(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise popart_exception(
            "The model is over the 2 GB that ONNX allows. Move its weights out with saveInitializersExternally."
        ) from error


def save(model: onnx.ModelProto, filename: Source) -> None:
    """Write the model whole or not at all. External files within its folder are named from there, as ONNX asks."""
    path = Path(os.fsdecode(filename))
    folder = path.resolve().parent
    files = [(_entries(tensor)["location"], external_path(tensor, None)) for tensor in _external_tensors(model.graph)]
    locations = [entry.value for entry, _ in files]
    for entry, file in files:
        entry.value = str(file.relative_to(folder) if file.is_relative_to(folder) else file)
    try:
        data = serialized(model)
    finally:
        for (entry, _), location in zip(files, locations, strict=True):
            entry.value = location
    _write(path, [data])


def store_externally(model: onnx.ModelProto, ids: Iterable[str], filename: Source) -> None:
    """Move these initializers' values into one new file."""
    location = os.fsdecode(filename)
    if not Path(location).parent.is_dir():
        raise popart_exception(f"Saving tensor data to file {location}, but its parent directory does not exist")
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    ids = list(dict.fromkeys(ids))
    for name in ids:
        if name not in initializers:
            raise popart_exception(f"Tensor '{name}' is not an initializer, so it cannot be stored externally.")
        if uses_external_data(initializers[name]):
            raise popart_exception(f"Tensor '{name}' already has an external data_location")
    if residents := _by_file(model).get(Path(location).resolve()):
        raise popart_exception(f"{location} already holds '{residents[0].name}' of this model. Choose another file.")
    _write_file(location, [initializers[name] for name in ids], {})


def with_values(model: onnx.ModelProto, values: Mapping[str, np.ndarray], owners: Mapping[str, str]) -> onnx.ModelProto:
    """A copy of the model with new values, which also replace those in its external files.

    A value that is not an initializer yet becomes one. If its owner is stored externally, it joins it there.
    """
    updated = copy.deepcopy(model)
    graph, files = updated.graph, _by_file(updated)
    homes = {tensor.name: file for file, tensors in files.items() for tensor in tensors}
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for name, array in values.items():
        if name not in initializers:
            initializers[name] = graph.initializer.add(name=name)
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
            if home := homes.get(owners.get(name, "")):
                files[homes.setdefault(name, home)].append(initializers[name])
        if name not in homes:
            if array.dtype == np.float16 and model.producer_name == PRODUCER:
                tensor = _paired_halves(array, name)
            else:
                was_raw = initializers[name].HasField("raw_data")
                tensor = numpy_helper.from_array(array, name) if was_raw else make_tensor(array, name)
            initializers[name].CopyFrom(tensor)
    for file, tensors in files.items():
        if any(tensor.name in values for tensor in tensors):
            _write_file(str(file), tensors, values)
    return updated


def without_values(model: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    """The model less the values of these initializers, which `with_values` puts back. `model` loses them too."""
    for tensor in model.graph.initializer:
        if tensor.name in names and not uses_external_data(tensor):
            tensor.CopyFrom(TensorProto(name=tensor.name, raw_data=b"" if tensor.HasField("raw_data") else None))
    # A message gives its memory back only as a whole.
    return copy.deepcopy(model)


def move_external_file(model: onnx.ModelProto, source: Source, target: Source) -> None:
    """Copy an external file, and make the model refer to the copy."""
    old, new = os.fsdecode(source), os.fsdecode(target)
    doing = f"Updating externally saved tensor location from file '{old}' to file '{new}'"
    if os.path.exists(new):
        raise popart_runtime_error(f"{doing}, but file '{new}' already exists")
    if not os.path.exists(old):
        raise popart_runtime_error(f"{doing}, but file '{old}' does not exist")
    tensors = _by_file(model).get(Path(old).resolve())
    if not tensors:
        raise popart_runtime_error(f"No ONNX model initializers have external location set to '{old}'")
    with open(old, "rb") as original, atomic_write(Path(new)) as duplicate:
        shutil.copyfileobj(original, duplicate)
    trust_file(Path(new).resolve())
    for tensor in tensors:
        _entries(tensor)["location"].value = new


def graphs_in(graph: onnx.GraphProto) -> Iterable[onnx.GraphProto]:
    """The graph and all its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs_in(inner)


def tensors_in(graph: onnx.GraphProto) -> Iterable[TensorProto]:
    """Every initializer and every tensor attribute, at any depth."""
    for inner in graphs_in(graph):
        yield from inner.initializer
        for attribute in (attribute for node in inner.node for attribute in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _external_tensors(graph: onnx.GraphProto) -> list[TensorProto]:
    return [tensor for tensor in tensors_in(graph) if uses_external_data(tensor)]


def _entries(tensor: TensorProto) -> dict[str, onnx.StringStringEntryProto]:
    return {entry.key: entry for entry in tensor.external_data}


def _by_file(model: onnx.ModelProto) -> dict[Path, list[TensorProto]]:
    files: dict[Path, list[TensorProto]] = {}
    for tensor in _external_tensors(model.graph):
        files.setdefault(external_path(tensor, None), []).append(tensor)
    return files


def _write_file(location: str, tensors: list[TensorProto], values: Mapping[str, np.ndarray]) -> None:
    """Store the tensors one after another, each with its entry in `values` or else its own value."""
    if Path(location).resolve() in LINKED:
        raise popart_exception(
            f"Saving would overwrite {location}, which the model's folder only links to, as in a model hub's cache. "
            "Call updateExternallySavedTensorLocations to give the session a file of its own."
        )
    arrays = [values[tensor.name] if tensor.name in values else to_array(tensor) for tensor in tensors]
    _write(Path(location), (array.tobytes() for array in arrays))
    trust_file(Path(location).resolve())
    offset = 0
    for tensor, array in zip(tensors, arrays, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.CopyFrom(TensorProto(name=tensor.name, dims=array.shape, data_type=kind))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "length": array.nbytes, "offset": offset}.items():
            tensor.external_data.add(key=key, value=str(value))
        offset += array.nbytes


def _write(path: Path, parts: Iterable[bytes]) -> None:
    with atomic_write(path) as file:
        file.writelines(parts)
