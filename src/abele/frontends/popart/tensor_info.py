"""Types and shapes of tensors, as PopART spells them."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from abele.frontends.popart.errors import popart_exception
from abele.ir import TensorSpec
from abele.onnx import onnx_dtype, torch_dtype
from abele.sdk.fates import nearest
from abele.sdk.popart_enums import DataType

_ONNX_NAMES = {"FLOAT8_143": "FLOAT8E4M3FNUZ", "FLOAT8_152": "FLOAT8E5M2FNUZ"}
ONNX_TYPES: dict[DataType, int] = {
    kind: getattr(onnx.TensorProto, _ONNX_NAMES.get(kind.name, kind.name)) for kind in DataType
}
_DATA_TYPES = {code: kind for kind, code in ONNX_TYPES.items()}


def data_type(described: DataType | DTypeLike) -> DataType:
    """The type that a `DataType`, its name or a NumPy dtype stands for."""
    if isinstance(described, DataType):
        return described
    if isinstance(described, str):
        if described not in DataType.__members__:
            known = ", ".join(DataType.__members__)
            raise popart_exception(f"no ONNX type {described}.{nearest(described, DataType.__members__)} Use {known}.")
        return DataType[described]
    return from_onnx_type(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(described)))


def from_onnx_type(code: int) -> DataType:
    if code not in _DATA_TYPES:
        raise popart_exception(f"PopART has no data type for {onnx.TensorProto.DataType.Name(code)}. Cast the tensor.")
    return _DATA_TYPES[code]


def lower_case_name(kind: DataType) -> str:
    return {DataType.FLOAT: "float32", DataType.DOUBLE: "float64"}.get(kind, kind.name.lower())


def spaced(values: Iterable[object]) -> str:
    """A sequence in the form that PopART's messages use, such as `[2 3]`."""
    return f"[{' '.join(map(str, values))}]"


class TensorInfo:
    """A data type and a shape: `TensorInfo("FLOAT", [2, 3])`, or `TensorInfo(array)`."""

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], np.ndarray):
            args = (args[0].dtype, args[0].shape)
        if len(args) != 2:
            raise TypeError(f"Can not create TensorInfo with args {args}: give a type and a shape, or an array.")
        self._meta_shape: list[int] = []
        self.set(*args)

    def set(
        self,
        dataType: DataType | DTypeLike,
        shape: Iterable[int] | str | None = None,
        metaShape: Iterable[int] | None = None,
    ) -> None:
        self._type = data_type(dataType)
        if isinstance(shape, str):
            shape = [int(size) for size in shape.strip("()").split(",") if size]
        if shape is not None:
            self._shape = list(map(operator.index, shape))
        if metaShape is not None:
            self._meta_shape = list(map(operator.index, metaShape))

    def shape(self) -> list[int]:
        return list(self._shape)

    def metaShape(self) -> list[int]:
        return list(self._meta_shape)

    def rank(self) -> int:
        return len(self._shape)

    def dim(self, i: int) -> int:
        if not 0 <= i < self.rank():
            raise popart_exception(f"Invalid input dimension {i}, tensor of rank {self.rank()}")
        return self._shape[i]

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * self._spec().dtype.itemsize

    def strides(self, shape: Iterable[int] = ()) -> list[int]:
        """The distance in elements between neighbours along each axis of `shape`, or else of this tensor."""
        sizes = list(shape) or self._shape
        return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]

    def dataType(self) -> DataType:
        return self._type

    def data_type(self) -> str:
        return self._type.name

    def data_type_lcase(self) -> str:
        return lower_case_name(self._type)

    def _spec(self) -> TensorSpec:
        return TensorSpec(tuple(self._shape), torch_dtype(ONNX_TYPES[self._type]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self._shape})"


def info_of(spec: TensorSpec) -> TensorInfo:
    return TensorInfo(from_onnx_type(onnx_dtype(spec.dtype)), spec.shape)


def getTensorInfo(array: np.ndarray) -> TensorInfo:
    """The element type and shape of an array."""
    return TensorInfo(np.asarray(array))
