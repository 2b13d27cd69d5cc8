"""Calls an exported library on NumPy arrays. Nothing here imports torch."""

import ctypes
import functools
import json
import os
import re
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from abele.errors import AbeleError

#: The version of an export's folder and of its library's interface.
FORMAT = 1
MANIFEST = "manifest.json"
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
#: In the order of `abele_dtype`, from 1, with the name that safetensors has for each.
DTYPES = {
    **{"float32": "F32", "float64": "F64", "float16": "F16", "bfloat16": "BF16"},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"bool": "BOOL", "complex64": "C64"},
}
_INPUT, _OUTPUT, _WEIGHT = range(3)
_CODES = {name: code for code, name in enumerate(DTYPES, 1)}

PathLike = str | os.PathLike[str]


class LibraryError(AbeleError):
    """A call that the library refused. `status` is its `abele_status`. The model's state is as it was."""

    status: int


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("name", ctypes.c_char_p),
        ("bytes", ctypes.c_int64),
    ]


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, is_named = manifest["format"], NAME.fullmatch(manifest["name"])
    except OSError as error:
        raise AbeleError(f"{folder} is not an export: cannot read its {MANIFEST}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        is_named = None
    if not is_named:
        raise AbeleError(f"{folder / MANIFEST} is damaged, or was not written by abele.export.")
    if version != FORMAT:
        raise AbeleError(f"{folder} has format {version}, and this Abele reads format {FORMAT}. Upgrade Abele.")
    return manifest


_LIBRARIES: dict[tuple[int, int], ctypes.CDLL] = {}
_LOADING = threading.Lock()


def _library(path: Path) -> ctypes.CDLL:
    try:
        with _LOADING:
            status = path.stat()
            if (key := (status.st_dev, status.st_ino)) not in _LIBRARIES:
                # For a path that it has seen, the loader gives the old library, though the model was exported again.
                spelling = "".join("./" if bit == "1" else ".//" for bit in f"{len(_LIBRARIES):b}")
                _LIBRARIES[key] = ctypes.CDLL(f"{path.absolute().parent}/{spelling}{path.name}")
            return _LIBRARIES[key]
    except OSError as error:
        raise AbeleError(
            f"Cannot load {path}: {error.strerror or error}. To build it for this machine, run "
            f"`sh {path.parent / 'source/build.sh'}`."
        ) from None


@functools.cache
def _dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


@functools.lru_cache(maxsize=256)
def _form(dtype: np.dtype, shape: tuple[int, ...]) -> tuple[int, int, Any]:
    return _CODES.get(dtype.name, 0) * dtype.isnative, len(shape), (ctypes.c_int64 * len(shape))(*shape)


def _tensors(arrays: Sequence[np.ndarray]) -> ctypes.Array[_Tensor]:
    return (_Tensor * len(arrays))(*[_Tensor(array.ctypes.data, *_form(array.dtype, array.shape)) for array in arrays])


class _Bits:
    """Offers a DLPack tensor of bfloat16, which NumPy refuses, as one of uint16."""

    _UINT, _BFLOAT, _CODE_OFFSET = 1, 4, 20

    def __init__(self, source: Any) -> None:
        self.__dlpack_device__, self._capsule = source.__dlpack_device__, source.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(self._capsule, b"dltensor")
        code = ctypes.c_uint8.from_address(address + self._CODE_OFFSET)
        self.is_bfloat = code.value == self._BFLOAT
        code.value = self._UINT if self.is_bfloat else code.value

    def __dlpack__(self, **_: object) -> object:
        return self._capsule


def _array(value: Any, name: str, spec: Spec | None) -> np.ndarray:
    """Python's numbers and lists take the model's type, if it is of their kind. An array must have it already."""
    try:
        if isinstance(value, int | float | complex | list | tuple) and spec:
            is_fit = (
                spec.dtype.kind not in "biu" or np.asarray(value).dtype.kind in ("b", "biu")[spec.dtype.kind != "b"]
            )
            value = np.asarray(value, spec.dtype if is_fit else None)
        elif not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            bits = _Bits(value) if spec and spec.dtype.name == "bfloat16" else None
            value = np.from_dlpack(cast(Any, bits or value))
            value = value.view(_dtype("bfloat16")) if bits and bits.is_bfloat else value
        value = np.asarray(value, order="C")
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise AbeleError(f"{name!r} cannot be read as an array on the CPU: {error}") from error
    return value if value.flags.aligned else value.copy()


class ExportedProgram:
    """The model for one set of shapes. Calling it gives its one output, or a tuple of them."""

    def __init__(self, instance: "_Instance", number: int) -> None:
        self._instance, self.number = instance, number
        self.inputs, self.outputs = (instance.specs(number, role) for role in (_INPUT, _OUTPUT))

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {dtype}{list(shape)}" for name, (shape, dtype) in specs.items())
            for specs in (self.inputs, self.outputs)
        )
        return f"<program {self.number}: ({inputs}) -> ({outputs})>"

    def _arrays(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[np.ndarray]:
        names = list(self.inputs)[: len(args) + len(kwargs)]
        if len(names) < len(args) or kwargs.keys() != set(names[len(args) :]):
            raise AbeleError(
                f"The inputs are {list(self.inputs)}. The call has {len(args)} by position, and then {list(kwargs)}."
            )
        values = [*args, *(kwargs[name] for name in names[len(args) :])]
        return [_array(value, name, self.inputs[name]) for name, value in zip(names, values, strict=True)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs, outputs = self._arrays(args, kwargs), [np.empty(*spec) for spec in self.outputs.values()]
        self._instance.call("run", self.number, _tensors(inputs), len(inputs), _tensors(outputs), len(outputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Instance:
    """The C interface."""

    def __init__(self, folder: Path, weights: PathLike | None) -> None:
        name = read_manifest(folder)["name"]
        library = _library(folder / f"lib{name}.so")
        try:
            names = "open close programs count describe takes run read write save set_threads last_error".split()  # noqa: SIM905
            self.functions = {function: library[f"{name}_{function}"] for function in names}
        except AttributeError:
            raise AbeleError(f"{folder / f'lib{name}.so'} is not this export's library.") from None
        self.functions["last_error"].restype = ctypes.c_char_p
        self._handle, self._turn = ctypes.c_void_p(), threading.Lock()
        self._check(self.functions["open"](_path(folder if weights is None else weights), ctypes.byref(self._handle)))
        # At exit a daemon thread may still be within a call.
        self._close = weakref.finalize(self, self.functions["close"], self._handle)
        self._close.atexit = False  # type: ignore[misc]

    def _check(self, status: int) -> None:
        if status:
            error = LibraryError(self.functions["last_error"]().decode(errors="backslashreplace"))
            error.status = status
            raise error

    def call(self, function: str, *args: object) -> None:
        with self._turn:
            if not self._close.alive:
                raise AbeleError("The model has been closed.")
            self._check(self.functions[function](self._handle, *args))

    def close(self) -> None:
        with self._turn:
            self._close()

    def specs(self, program: int, role: int) -> dict[str, Spec]:
        specs, tensor, dtypes = {}, _Tensor(), list(DTYPES)
        for index in range(self.functions["count"](program, role)):
            self._check(self.functions["describe"](program, role, index, ctypes.byref(tensor)))
            specs[tensor.name.decode()] = Spec(tuple(tensor.shape[: tensor.rank]), _dtype(dtypes[tensor.dtype - 1]))
        return specs


def _path(path: PathLike) -> bytes:
    if b"\0" in (encoded := os.fsencode(path)):
        raise AbeleError(f"The path {path!r} holds a null character.")
    return encoded


class Model:
    """Calling it runs the program that fits the inputs, and gives the one output or a tuple of them."""

    #: One for each set of shapes. Each can be called, and has the shape and dtype of its `inputs` and `outputs`.
    programs: list[ExportedProgram]

    def __init__(self, instance: _Instance) -> None:
        self._instance = instance
        self.programs = [ExportedProgram(instance, number) for number in range(instance.functions["programs"]())]

    @functools.cached_property
    def weights(self) -> dict[str, Spec]:
        """The shape and dtype of all that `read` and `write` reach."""
        return self._instance.specs(0, _WEIGHT)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(self.programs) == 1:
            return self.programs[0](*args, **kwargs)
        fitting = [program for program in self.programs if self._takes(program, args, kwargs)]
        if len(fitting) != 1:
            problem = (
                "Several programs take these inputs. Call one of `programs`"
                if fitting
                else "No program takes these inputs"
            )
            raise AbeleError("\n".join([f"{problem}:", *map(repr, fitting or self.programs)]))
        return fitting[0](*args, **kwargs)

    def _takes(self, program: ExportedProgram, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        try:
            arrays = program._arrays(args, kwargs)
        except AbeleError:
            return False
        return bool(self._instance.functions["takes"](program.number, _tensors(arrays), len(arrays)))

    def _spec(self, name: str) -> Spec:
        if name not in self.weights:
            raise AbeleError(f"The model has no weight named {name!r}. `weights` lists them.")
        return self.weights[name]

    def read(self, name: str) -> np.ndarray:
        """A copy of a weight, a buffer or optimizer state. The dict `weights` has their names."""
        array = np.empty(*self._spec(name))
        self._instance.call("read", name.encode(), _tensors([array]))
        return array

    def write(self, name: str, value: Any) -> None:
        """Replace one, for this instance alone."""
        array = _array(value, name, self._spec(name))
        self._instance.call("write", name.encode(), _tensors([array]))

    def save(self, path: PathLike) -> None:
        """Write the weights and the optimizer's state to a file, or to an export's folder."""
        self._instance.call("save", _path(path))

    def set_threads(self, threads: int) -> None:
        """0 gives one for each core."""
        self._instance.call("set_threads", max(min(threads, 2**31 - 1), -1))

    def close(self) -> None:
        """Free its memory and threads, as the end of a `with` block does."""
        self._instance.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(folder: PathLike, weights: PathLike | None = None, threads: int = 0) -> Model:
    """Open what `abele.export` wrote, with its own weights or those of another file.

    This runs the folder's library. Load only folders that you trust.
    """
    model = Model(_Instance(Path(folder), weights))
    model.set_threads(threads)
    return model
