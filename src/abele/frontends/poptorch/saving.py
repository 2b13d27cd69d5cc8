"""Executors in files. The engine's format holds the program; a pickle beside it holds the module, if asked for."""

import functools
import io
import json
import os
import pickle
from pathlib import Path
from typing import Any

import torch

from abele.capture.arguments import Arguments
from abele.errors import AbeleError
from abele.frontends.poptorch.errors import Error, from_engine
from abele.frontends.poptorch.log import logger
from abele.frontends.poptorch.options import Options
from abele.frontends.poptorch.program import CompiledModule
from abele.frontends.poptorch.settings import require
from abele.runtime import saved
from abele.torch_compat.lending import address, storage_from, storage_parts

_KIND = "poptorch"


def save(program: CompiledModule, executor: object, filename: str | os.PathLike[str], keep_rng: bool) -> None:
    """The `executor` is pickled, unless it is None."""
    path, export_model = Path(filename), executor is not None
    if path.is_dir():
        path /= "model.poptorch"
        logger.warning("save(): %s is a directory, saving model to %s", filename, path)
    require(not path.parent.is_file(), f"Destination folder {path.parent} is not a directory.")
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    if export_model:
        try:
            pickler.dump((executor, program.arguments))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise Error(f"The model cannot be pickled ({error}). Save it with export_model=False.") from error
    try:
        arguments = {name: _encode(value) for name, value in vars(program.arguments).items()}
    except TypeError:
        arguments = None
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"training": bool(program.engine.optimizer), "arguments": arguments, "keep_rng": keep_rng}
    blobs = {"executor": stream.getvalue()} if export_model else {}
    saved.save(path, program.engine, _KIND, metadata, blobs, pickler.storages)


class _Pickler(pickle.Pickler):
    """Leaves out the memory of large tensors, which goes to the file from where it lies."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.storages: list[torch.Tensor] = []
        self._numbers: dict[tuple[int, int], int] = {}

    def persistent_id(self, value: object) -> tuple[int, torch.dtype] | None:
        if (parts := storage_parts(value)) is None:
            return None
        memory, dtype = parts
        number = self._numbers.setdefault((address(memory), len(memory)), len(self.storages))
        self.storages += [memory] * (number == len(self.storages))
        return number, dtype


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: saved.Saved) -> None:
        super().__init__(io.BytesIO(file.blobs["executor"]))
        self._storage = functools.cache(file.storage)

    def persistent_load(self, key: tuple[int, torch.dtype]) -> object:
        number, dtype = key
        return storage_from(self._storage(number), dtype)


def unpickled(filename: str | os.PathLike[str]) -> tuple[saved.Saved, Any, Arguments]:
    """The file, with its executor and the arguments that it was compiled for."""
    try:
        file = saved.load(filename, _KIND)
    except AbeleError as error:
        raise from_engine(error) from None
    require(
        "executor" in file.blobs,
        f"{filename} was created with 'export_model=False', so it holds no module. Wrap the module with "
        "poptorch.inferenceModel or poptorch.trainingModel, and call loadExecutable on that.",
    )
    executor, arguments = _Unpickler(file).load()
    return file, executor, arguments


def arguments_in(filename: str | os.PathLike[str], options: Options, training: bool) -> Arguments | None:
    """Those that the model was compiled for, which must have had such options. Nothing in the file is unpickled."""
    file = saved.load(filename, _KIND)
    if file.metadata["training"] != training:
        wrapper = "trainingModel" if file.metadata["training"] else "inferenceModel"
        raise Error(f"Invalid file {filename}: it was saved from a poptorch.{wrapper}, and needs one to load it.")
    loops = {
        "deviceIterations": (file.config.iterations, options.device_iterations),
        "gradientAccumulation": (file.config.accumulation, options.Training.gradient_accumulation),
        "replicationFactor": (file.config.replicas, options.replication_factor),
    }
    for name, (then, now) in loops.items():
        if then != now:
            raise Error(f"Invalid file {filename}: it was compiled with {name}({then}), and this model has {now}.")
    if (arguments := file.metadata["arguments"]) is None:
        logger.warning("The arguments of %s have types of their own, so compiling waits for the first call.", filename)
        return None
    return Arguments(**{name: _decode(value) for name, value in arguments.items()})


def _encode(value: Any) -> object:
    """Arguments as JSON, in which tensors are shapes and dtypes. Raises `TypeError` for types of the user's own."""
    if isinstance(value, torch.Tensor):
        return {"tensor": [list(value.shape), str(value.dtype).removeprefix("torch.")]}
    if type(value) in (tuple, list):
        return {type(value).__name__: list(map(_encode, value))}
    if type(value) is dict:
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if value is None or type(value) in (bool, int, float, str):
        return {"value": json.dumps(value)}
    raise TypeError(type(value))


def _decode(data: dict[str, Any]) -> Any:
    match data:
        case {"tensor": [shape, name]} if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return torch.empty(shape, dtype=dtype, device="meta")
        case {"tuple": items}:
            return tuple(map(_decode, items))
        case {"list": items}:
            return list(map(_decode, items))
        case {"dict": pairs}:
            return {_decode(key): _decode(item) for key, item in pairs}
        case {"value": text}:
            return json.loads(text)
    raise Error(f"The file describes an argument in a way that this version cannot read: {data}.")
