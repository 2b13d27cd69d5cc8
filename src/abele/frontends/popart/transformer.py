"""Tools that work on whole ONNX models: `GraphTransformer` and `NumericsReport`."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto

from abele.frontends.popart import model_files
from abele.frontends.popart.errors import popart_exception, translated
from abele.frontends.popart.model_files import Source


class GraphTransformer:
    """Changes a model in place; `getModelProto` gives the result."""

    @translated
    def __init__(self, modelProtoOrFilename: Source) -> None:
        self._model = model_files.load(modelProtoOrFilename)

    def getModelProto(self) -> bytes:
        return model_files.serialized(self._model)

    @translated
    def saveInitializersExternally(self, ids: Iterable[str], filename: Source) -> None:
        model_files.store_externally(self._model, ids, filename)

    def removeUnusedInputs(self) -> None:
        graphs = list(model_files.graphs_in(self._model.graph))
        used = {name for graph in graphs for node in graph.node for name in node.input}
        used |= {value.name for graph in graphs for value in graph.output}
        self._remove({value.name for value in (*graphs[0].input, *graphs[0].initializer)} - used)

    def prepareNodesForTraining(self) -> None:
        """Make every BatchNormalization use the batch's statistics, which ONNX ties to its number of outputs."""
        opset = max((entry.version for entry in self._model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
        for node in (node for graph in model_files.graphs_in(self._model.graph) for node in graph.node):
            if node.op_type == "BatchNormalization" and len(node.output) == 1:
                modern = opset >= 14 and not node.domain
                roles = ["mean", "var"] if modern else ["mean", "var", "saved_mean", "saved_var"]
                node.output.extend(f"{node.output[0]}__{role}" for role in roles)
                for attribute in [each for each in node.attribute if each.name in ("is_test", "training_mode")]:
                    node.attribute.remove(attribute)
                if modern:
                    node.attribute.append(onnx.helper.make_attribute("training_mode", 1))

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        graph, ids = self._model.graph, list(dict.fromkeys(ids))
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        for name in (name for name in ids if name not in initializers):
            raise popart_exception(f"TensorId {name} not in the model initalizers")
        nodes = [
            *(onnx.helper.make_node("Constant", [], [name], value=initializers[name]) for name in ids),
            *graph.node,
        ]
        self._remove(set(ids))
        graph.ClearField("node")
        graph.node.extend(nodes)

    def convertAllFixedPointInitializersToConstants(self) -> None:
        def is_fixed_point(tensor: TensorProto) -> bool:
            return onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).kind in "biu"

        self.convertInitializersToConstants(t.name for t in self._model.graph.initializer if is_fixed_point(t))

    def _remove(self, names: set[str]) -> None:
        for values in self._model.graph.input, self._model.graph.initializer:
            for index in reversed(range(len(values))):
                if values[index].name in names:
                    del values[index]

    @translated
    def _convert(self, old: int, new: int, clip: bool = False) -> None:
        """Give every tensor of one type another, in values, declarations and the ops that name a type."""
        dtype = onnx.helper.tensor_dtype_to_np_dtype(new)
        converted = []
        for tensor in (tensor for tensor in model_files.tensors_in(self._model.graph) if tensor.data_type == old):
            array = model_files.to_array(tensor)
            if old == TensorProto.INT64:
                limited = np.asarray(array.clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
                if not clip and (limited != array).any():
                    raise popart_exception(
                        f"In convertINT64TensorToINT32, cannot cast int64 to int32: number is too large in "
                        f"'{tensor.name}'. Pass clip=True to limit it."
                    )
                array = limited
            with np.errstate(over="ignore"):
                converted.append((tensor, model_files.make_tensor(array.astype(dtype), tensor.name)))
        for tensor, replacement in converted:
            tensor.CopyFrom(replacement)
        for graph in model_files.graphs_in(self._model.graph):
            for value in (*graph.input, *graph.output, *graph.value_info):
                if value.type.tensor_type.elem_type == old:
                    value.type.tensor_type.elem_type = new
            for attribute in (attribute for node in graph.node for attribute in node.attribute):
                if attribute.name in ("to", "dtype") and attribute.i == old:
                    attribute.i = new

    def convertFloatsToHalfs(self) -> None:
        self._convert(TensorProto.FLOAT, TensorProto.FLOAT16)

    def convertDoublesToFloats(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT)

    def convertDoublesToHalfs(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT16)

    def convertBFloats16ToFloat32(self) -> None:
        self._convert(TensorProto.BFLOAT16, TensorProto.FLOAT)

    def convertINT8ToINT32(self) -> None:
        self._convert(TensorProto.INT8, TensorProto.INT32)

    def convertINT16ToINT32(self) -> None:
        self._convert(TensorProto.INT16, TensorProto.INT32)

    def convertUINT8ToINT32(self) -> None:
        self._convert(TensorProto.UINT8, TensorProto.INT32)

    def convertUINT16ToINT32(self) -> None:
        self._convert(TensorProto.UINT16, TensorProto.INT32)

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        self._convert(TensorProto.INT64, TensorProto.INT32, clip)


class NumericsReport:
    """Compares two trainings of one model: how the weights moved from file A0 to A1, and from B0 to B1."""

    @translated
    def __init__(self, A0: Source, A1: Source, B0: Source, B1: Source) -> None:
        models = [model_files.load(source).graph.initializer for source in (A0, A1, B0, B1)]
        if len({tuple((t.name, t.data_type, *t.dims) for t in tensors) for tensors in models}) > 1:
            raise popart_exception("The four models must have the same initializers, with the same types and shapes.")
        self._errors: dict[str, float] = {}
        for tensors in zip(*models, strict=True):
            arrays = list(map(model_files.to_array, tensors))
            if arrays[0].dtype.kind not in "biu":
                a0, a1, b0, b1 = (array.astype(np.float64) for array in arrays)
                a, b, apart = (float(np.square(step).sum()) for step in (a1 - a0, b1 - b0, (a1 - a0) - (b1 - b0)))
                self._errors[tensors[0].name] = apart / ((a * b) ** 0.5 + 1e-8)

    def getRelativeErrors(self) -> dict[str, float]:
        """For each weight, |dA - dB|^2 / (|dA| |dB|)."""
        return dict(self._errors)

    def report(self, id: str) -> str:
        if id not in self._errors:
            raise popart_exception(f"No report available for {id}")
        return f"|dA - dB|^2 / (|dA||dB| + 1e-8)  = {self._errors[id]:g}"

    def fullReport(self) -> str:
        return "".join(f"\n{name} : \n{self.report(name)}" for name in sorted(self._errors))
