"""`popart.Builder`: makes or extends an ONNX model, one node at a time."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from abele.frontends.popart import model_files, names, replicas
from abele.frontends.popart.annotations import Annotations
from abele.frontends.popart.dataflow import InputSettings
from abele.frontends.popart.diagnostics import DebugContext, debug_name
from abele.frontends.popart.draft import Draft, attribute, new_graph_name
from abele.frontends.popart.errors import popart_exception, translated
from abele.frontends.popart.graphcore_ops import AiGraphcoreOpset1
from abele.frontends.popart.onnx_ops import AiOnnxMlOpset1, onnx_opset
from abele.frontends.popart.replicas import VariableSettings
from abele.frontends.popart.signatures import Opset, texts
from abele.frontends.popart.tensor_info import ONNX_TYPES, TensorInfo, from_onnx_type, lower_case_name
from abele.sdk.fates import nearest
from abele.sdk.popart_enums import CommGroupType, RecomputeType

DEFAULT_OPSET = 10
Name = DebugContext | str


class Builder(Annotations):
    """Builds a model from nothing, or from a serialized model or a file. Tensors are known by their names.

    The first use of `aiOnnx` or `aiOnnxOpsetN` fixes the ONNX opset, unless `opsets` or the loaded model has.
    """

    @translated
    def __init__(
        self,
        modelProtoOrFilename: model_files.Source | None = None,
        opsets: Mapping[str, int] | None = None,
        builderCore: Draft | None = None,
    ) -> None:
        loaded = None if modelProtoOrFilename is None else model_files.load(modelProtoOrFilename)
        self._draft = builderCore or Draft(loaded)
        self._standard: Opset | None = None
        self._replicas = 0
        self.aiGraphcore = self.aiGraphcoreOpset1 = AiGraphcoreOpset1(self._draft)
        if (version := (opsets or {}).get("ai.graphcore", 1)) != 1:
            raise ValueError(f"Unsupported or unrecognized ai.graphcore version: {version}. There is only version 1.")
        if opsets and "ai.onnx" in opsets:
            self.aiOnnxOpsetVersion(opsets["ai.onnx"])

    def aiOnnxOpsetVersion(self, version: int) -> None:
        """Fix the ONNX opset that `aiOnnx` builds with."""
        self._choose(version)

    def _choose(self, version: int) -> Opset:
        draft = self._draft
        fixed = self._standard.version if self._standard else None if draft.parent else draft.opset("")
        if fixed not in (None, version) and (self._standard or any(not node.domain for node in draft.graph.node)):
            raise RuntimeError(
                f"Invalid opset 'aiOnnxOpset{version}' selected. Opset for domain ai.onnx already defined as {fixed}"
            )
        if self._standard is None:
            self._standard = onnx_opset(version)(draft)
            draft.use_opset("", version)
        return self._standard

    @property
    def aiOnnx(self) -> Any:
        return self._standard or self._choose(self._draft.opset("") or DEFAULT_OPSET)

    @property
    def aiOnnxMlOpset1(self) -> AiOnnxMlOpset1:
        return AiOnnxMlOpset1(self._draft)

    def __getattr__(self, name: str) -> Any:
        if match := re.fullmatch(r"aiOnnxOpset(\d+)", name):
            return self._choose(int(match[1]))
        raise AttributeError(f"'Builder' object has no attribute '{name}'.{nearest(name, dir(self))}")

    def createSubgraphBuilder(self) -> "Builder":
        """A builder for the body of a call, a loop or a branch. It may use this graph's tensors."""
        return Builder(builderCore=Draft(parent=self._draft))

    def setGraphName(self, name: str) -> None:
        self._draft.graph.name = name or new_graph_name()

    def addInputTensor(
        self,
        *args: object,
        tensorInfo: TensorInfo | None = None,
        dataType: object = None,
        shape: Iterable[int] | None = None,
        settings: InputSettings | None = None,
        debugContext: Name = "",
    ) -> str:
        """Add an input: a `TensorInfo` or a type and a shape, then optionally `InputSettings` and a name."""
        rest: list[Any] = [each for each in (tensorInfo, dataType, *args) if each is not None]
        if not rest or not isinstance(rest[0], TensorInfo):
            if shape is not None:
                rest.insert(1, shape)
            rest[:2] = [TensorInfo(*rest[:2])]
        info = rest.pop(0)
        stream = rest.pop(0) if rest and isinstance(rest[0], InputSettings) else settings or InputSettings()
        if len(rest) > 1:
            raise TypeError(f"addInputTensor(): incompatible function arguments {rest}. One name may follow the type.")
        name = self._draft.new_name(debug_name(rest[0] if rest else debugContext) or "input")
        metadata = {
            names.STREAM_MODE: int(stream.replicatedStreamMode()),
            names.EXCHANGE_STRATEGY: int(stream.exchangeStrategy()),
        }
        type = onnx.helper.make_tensor_type_proto(ONNX_TYPES[info.dataType()], info.shape())
        self._draft.add_input(name, type, {key: value for key, value in metadata.items() if value})
        return name

    def addUntypedInputTensor(self, debugContext: Name = "") -> str:
        """Add an input to a subgraph, which takes its type and shape from the caller."""
        if self._draft.parent is None:
            raise popart_exception("Can not add untyped tensors to the top-level graph. Use addInputTensor instead.")
        name = self._draft.new_name(debug_name(debugContext) or "input")
        self._draft.add_input(name, None, {})
        return name

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        """Let a subgraph use a tensor of a graph that encloses it."""
        if self._draft.parent is None or not self._draft.parent.has(tensorId):
            raise popart_exception(
                f"Failed to add unrecognised Tensor {tensorId} from higher scope: add it to a parent graph first."
            )
        self._draft.add_input(tensorId, None, {})

    @translated
    def addInitializedInputTensor(
        self, initVal: np.ndarray, variableSettings: VariableSettings | Name = "", debugContext: Name = ""
    ) -> str:
        """Add a weight. With `VariableSettings` that make several groups, its first dimension counts the groups."""
        if not isinstance(variableSettings, VariableSettings):
            debugContext = variableSettings or debugContext
            variableSettings = VariableSettings()
        array = np.asarray(initVal)
        name = self._draft.new_name(debug_name(debugContext) or "init_input")
        plain = variableSettings == VariableSettings()
        self._draft.add_initializer(name, array, {} if plain else replicas.to_metadata(variableSettings))
        shared = variableSettings.isUsingCommGroup() and variableSettings.getCommGroupType() == CommGroupType.All
        if self._replicas and not shared and variableSettings.getGroupCount(self._replicas) > 1:
            self._draft.drop_outer_dimension(name)
        return name

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        """Say how many replicas there will be, so that shapes can be inferred past weights that differ by group."""
        self._replicas = replicationFactor
        self._draft.root.model.metadata_props.add(key="__replicationFactor", value=str(replicationFactor))

    @translated
    def addOutputTensor(self, outputName: str) -> None:
        """Make a tensor an output of the graph."""
        self._draft.add_output(outputName)

    def reshape_const(self, aiOnnx: Any, args: list[str], shape: Iterable[int], debugContext: str = "") -> str:
        """Reshape `args[0]` to a constant shape, with the ops of `aiOnnx`."""
        target = aiOnnx.constant(np.array(list(shape), dtype=np.int64), debugContext=f"{debugContext}_const")
        return aiOnnx.reshape([args[0], target], debugContext=debugContext)

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        """Copies of these tensors, marked as those that recomputation starts from."""
        copies = [self.aiOnnx.identity([name], "Checkpoint") for name in texts(nodeOutputNames)]
        for name in copies:
            if self.nodeHasAttribute(names.RECOMPUTE, name):
                self.removeNodeAttribute(names.RECOMPUTE, name)
            self.recomputeOutput(name, RecomputeType.Checkpoint)
        return copies

    @translated
    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Iterable[str],
        attributes: Mapping[str, object],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        """Add a node of any domain: a registered custom op, or a built-in one by name."""
        for key, value in attributes.items():
            try:
                attribute(key, value)
            except (TypeError, ValueError):
                raise popart_exception(
                    f"Invalid type provided in custom op attribute '{key}': {value!r}. "
                    "Use a number, a string, or a list of one of these."
                ) from None
        if domain in ("", "ai.onnx"):
            domain = self.aiOnnx.domain
        else:
            self._draft.use_opset(domain, max(opVersion, self._draft.opset(domain) or 0))
        return self._draft.add_node(opName, domain, texts(inputs), numOutputs, attributes, name)

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in self._draft.graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._draft.graph.output]

    def getValueTensorIds(self) -> list[str]:
        """The tensors between the inputs and the outputs whose types are known."""
        return [value.name for value in self._draft.graph.value_info]

    def getTrainableTensorIds(self) -> list[str]:
        """The names of all initializers."""
        return [tensor.name for tensor in self._draft.graph.initializer]

    def isInitializer(self, id: str) -> bool:
        return id in self._draft.initializers

    @translated
    def getTensorShape(self, id: str) -> list[int]:
        """The shape, with 0 for a size that is not known yet; empty if the rank is not."""
        return [dimension.dim_value for dimension in self._draft.type_of(id).tensor_type.shape.dim]

    @translated
    def getTensorDtypeString(self, id: str) -> str:
        """The element type as NumPy spells it, such as "float32"."""
        return lower_case_name(from_onnx_type(self._draft.type_of(id).tensor_type.elem_type))

    def _model(self) -> onnx.ModelProto:
        # ONNX asks for the standard domain even in a model that has none of its ops.
        if self._draft.opset("") is None:
            self._draft.use_opset("", DEFAULT_OPSET)
        return self._draft.model

    def getModelProto(self) -> bytes:
        """The model as serialized ONNX, which a session takes."""
        return model_files.serialized(self._model())

    @translated
    def saveModelProto(self, filename: model_files.Source) -> None:
        """Write the model as an ONNX file."""
        model_files.save(self._model(), filename)

    @translated
    def saveInitializersExternally(self, ids: Iterable[str], filename: model_files.Source) -> None:
        """Move these weights to a file of their own, as a model past 2 GB needs."""
        model_files.store_externally(self._draft.model, texts(ids), filename)
