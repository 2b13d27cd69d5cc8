"""The half of the builder that reads and writes attributes of nodes, and opens scopes that add them."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx
from onnx import AttributeProto

from abele.frontends.popart import names
from abele.frontends.popart.draft import Draft, attribute
from abele.frontends.popart.errors import popart_exception
from abele.frontends.popart.options import TensorLocation
from abele.sdk.popart_enums import RecomputeType

#: A node is named by its output, or by all of them if it has several.
Outputs = str | Iterable[str]
_MATMUL_MODES = ("input_channels", "reducing_dim", "output_channels", "none")


class AttributeContextManager:
    """Gives an attribute to every node that is added within it."""

    def __init__(self, draft: Draft, name: str, value: object) -> None:
        self._annotations, self._name, self._value = draft.annotations, name, value
        self._outer: list[object] = []

    def __enter__(self) -> None:
        self._outer.append(self._annotations.get(self._name))
        self._annotations[self._name] = self._within(self._outer[-1])

    def __exit__(self, *exception: object) -> None:
        self._annotations[self._name] = self._outer.pop()
        if self._annotations[self._name] is None:
            del self._annotations[self._name]

    def _within(self, outer: object) -> object:
        return self._value


class KeyValueContextManager(AttributeContextManager):
    """Adds keys and values, as one flat list, to those of the enclosing scopes. Theirs win."""

    _value: dict[str, str]

    def _within(self, outer: object) -> list[str]:
        flat = outer if isinstance(outer, list) else []
        pairs = self._value | dict(zip(flat[::2], flat[1::2], strict=True))
        return [part for pair in sorted(pairs.items()) for part in pair]


class NameContextManager:
    """Puts a prefix before the name of every tensor and node that is added within it."""

    def __init__(self, draft: Draft, name: str) -> None:
        self._scopes, self._name = draft.scopes, name

    def __enter__(self) -> None:
        self._scopes.append(self._name)

    def __exit__(self, *exception: object) -> None:
        self._scopes.pop()


class Annotations:
    _draft: Draft

    def _find(self, name: str, outputs: Outputs) -> AttributeProto | None:
        return next((each for each in self._draft.producer(outputs).attribute if each.name == name), None)

    def _read(self, name: str, outputs: Outputs, kind: int, described: str) -> Any:
        found = self._find(name, outputs)
        if found is None:
            raise popart_exception(f"Node does not have an attribute {name}.")
        if found.type != kind:
            raise popart_exception(f"Attribute {name} is not {described}.")
        return onnx.helper.get_attribute_value(found)

    def addNodeAttribute(self, attributeName: str, attributeValue: object, nodeOutputNames: Outputs) -> None:
        """Give an attribute to the node that has these outputs. It must not have that one already."""
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"Node already has attribute {attributeName}.")
        self._draft.producer(nodeOutputNames).attribute.append(attribute(attributeName, attributeValue))

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        if (found := self._find(attributeName, nodeOutputNames)) is None:
            raise popart_exception(f"Cannot remove attribute {attributeName} as it does not exist.")
        self._draft.producer(nodeOutputNames).attribute.remove(found)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return self._find(attributeName, nodeOutputNames) is not None

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [each.name for each in self._draft.producer(nodeOutputNames).attribute]

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> int:
        return self._read(attributeName, nodeOutputNames, AttributeProto.INT, "an integer")

    def getInt64VectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[int]:
        return self._read(attributeName, nodeOutputNames, AttributeProto.INTS, "an integer vector")

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> float:
        return self._read(attributeName, nodeOutputNames, AttributeProto.FLOAT, "a float")

    def getFloatVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[float]:
        return self._read(attributeName, nodeOutputNames, AttributeProto.FLOATS, "a float vector")

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> str:
        return self._read(attributeName, nodeOutputNames, AttributeProto.STRING, "a string").decode()

    def getStringVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[str]:
        values = self._read(attributeName, nodeOutputNames, AttributeProto.STRINGS, "a string vector")
        return [value.decode() for value in values]

    def _annotate(
        self, name: str, outputs: object, value: object, default: object = 0, convert: Callable[..., object] = int
    ) -> AttributeContextManager | None:
        """Annotate one node; or, given a value alone, return a scope that annotates the nodes within it."""
        if not isinstance(outputs, Iterable):
            chosen = next(each for each in (outputs, value, default) if each is not None)
            return AttributeContextManager(self._draft, name, convert(chosen))
        self.addNodeAttribute(name, convert(default if value is None else value), outputs)
        return None

    def _current(self, name: str, described: str) -> int:
        if name not in self._draft.annotations:
            raise popart_exception(f"{described} not set in current scope.")
        return self._draft.annotations[name]

    def virtualGraph(
        self, nodeOutputNames: Outputs | int | None = None, value: int | None = None
    ) -> AttributeContextManager | None:
        """Put a node on an IPU. Given a value alone, it returns a scope for the nodes within."""
        return self._annotate(names.VIRTUAL_GRAPH, nodeOutputNames, value)

    def pipelineStage(
        self, nodeOutputNames: Outputs | int | None = None, value: int | None = None
    ) -> AttributeContextManager | None:
        """Put a node in a stage. Given a value alone, it returns a scope for the nodes within."""
        return self._annotate(names.PIPELINE_STAGE, nodeOutputNames, value)

    def executionPhase(
        self, nodeOutputNames: Outputs | int | None = None, value: int | None = None
    ) -> AttributeContextManager | None:
        """Put a node in a phase. Given a value alone, it returns a scope for the nodes within."""
        return self._annotate(names.EXECUTION_PHASE, nodeOutputNames, value)

    def recomputeOutput(
        self, nodeOutputNames: Outputs | RecomputeType | None = None, value: RecomputeType | None = None
    ) -> AttributeContextManager | None:
        """Choose whether a node's result is kept. Given a value alone, it returns a scope for the nodes within."""
        return self._annotate(names.RECOMPUTE, nodeOutputNames, value)

    def outputTensorLocation(
        self, nodeOutputNames: Outputs | TensorLocation | None = None, value: TensorLocation | None = None
    ) -> AttributeContextManager | None:
        """Record where an IPU would keep a result, for a node or a scope. It has no effect here."""
        default = TensorLocation()
        return self._annotate(names.TENSOR_LOCATION, nodeOutputNames, value, default, TensorLocation._serialized)

    def hasVirtualGraph(self) -> bool:
        return names.VIRTUAL_GRAPH in self._draft.annotations

    def hasPipelineStage(self) -> bool:
        return names.PIPELINE_STAGE in self._draft.annotations

    def hasExecutionPhase(self) -> bool:
        return names.EXECUTION_PHASE in self._draft.annotations

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        if nodeOutputNames is None:
            return self._current(names.VIRTUAL_GRAPH, "Virtual graph")
        return self.getInt64NodeAttribute(names.VIRTUAL_GRAPH, nodeOutputNames)

    def getPipelineStage(self) -> int:
        return self._current(names.PIPELINE_STAGE, "Pipeline stage")

    def getExecutionPhase(self) -> int:
        return self._current(names.EXECUTION_PHASE, "Execution phase")

    def nameScope(self, name: str) -> NameContextManager:
        """A scope that puts `name/` before the names of the tensors and nodes within it."""
        return NameContextManager(self._draft, name)

    def getNameScope(self, name: str = "") -> str:
        return "/".join([*self._draft.scopes, name])

    def schedulePriority(self, value: float) -> AttributeContextManager:
        """A scope that told an IPU what to run first. It has no effect here."""
        return AttributeContextManager(self._draft, "__schedule_priority", float(value))

    def commGroup(self, type: int = 0, groupSize: int = 0) -> AttributeContextManager:
        """A scope that gives the operations between replicas within it their groups."""
        return AttributeContextManager(self._draft, names.COMM_GROUP, [int(type), int(groupSize)])

    def outlineAttributes(self, attributes: Mapping[object, object]) -> KeyValueContextManager:
        """A scope that kept PopART from sharing code between unlike parts. It has no effect here."""
        return KeyValueContextManager(self._draft, "__outline", {str(k): str(v) for k, v in attributes.items()})

    def recomputeOutputInBackwardPass(
        self,
        nodeOutputName: Outputs = (),
        value: RecomputeType = RecomputeType.Recompute,
        *,
        nodeOutputNames: Outputs = (),
    ) -> None:
        """Compute this node again in the backward pass, to save memory."""
        self.addNodeAttribute(names.RECOMPUTE, int(value), nodeOutputName or nodeOutputNames)

    def getRecomputeOutputInBackwardPass(self, nodeOutputName: Outputs = (), *, nodeOutputNames: Outputs = ()) -> bool:
        return bool(self.getInt64NodeAttribute(names.RECOMPUTE, nodeOutputName or nodeOutputNames))

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        """Recorded only: no pattern changes a result."""
        self.addNodeAttribute(names.EXCLUDED_PATTERNS, list(patternNames), nodeOutputName)

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        """Recorded only: the backend plans its own memory."""
        self.addNodeAttribute("__inplace_op_names", sorted(prefs), nodeOutputName)
        self.addNodeAttribute("__inplace_op_priorities", [float(prefs[op]) for op in sorted(prefs)], nodeOutputName)

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        """Recorded only: sums are always kept in float32 or wider."""
        if (op := self._draft.producer(nodeOutputName).op_type) not in ("Conv", "MatMul"):
            raise popart_exception(
                f"Builder::setPartialsType should only be called on operators: Conv, MatMul; but was given: {op}"
            )
        self.addNodeAttribute(names.PARTIALS_TYPE, partialsType, nodeOutputName)

    def getPartialsType(self, nodeOutputName: str) -> str:
        found = self._find(names.PARTIALS_TYPE, nodeOutputName)
        return found.s.decode() if found else "FLOAT"

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs = (), availableMemoryProportion: float = 0, *, nodeOutputNames: Outputs = ()
    ) -> None:
        """Recorded only: it limited an op's scratch memory on an IPU."""
        if not 0 < availableMemoryProportion <= 1:
            raise popart_exception("availableMemoryProportion must be in (0,1]")
        if self.nodeHasAttribute(names.AVAILABLE_MEMORY, outputs := nodeOutputName or nodeOutputNames):
            self.removeNodeAttribute(names.AVAILABLE_MEMORY, outputs)
        self.addNodeAttribute(names.AVAILABLE_MEMORY, float(availableMemoryProportion), outputs)

    def setEnableConvDithering(self, nodeOutputName: str, enableConvDithering: int) -> None:
        """Recorded only: it spread a convolution over an IPU's tiles."""
        if not isinstance(enableConvDithering, numbers.Integral) or enableConvDithering not in (0, 1):
            raise popart_exception("enableConvDithering must be a bool value")
        if (op := self._draft.producer(nodeOutputName).op_type) != "Conv":
            raise popart_exception(
                f"Builder::setEnableConvDithering should only be called on convolutions but was given: {op}"
            )
        self.addNodeAttribute(names.CONV_DITHERING, int(enableConvDithering), nodeOutputName)

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        """Recorded only: it split a product to save an IPU's memory."""
        if mode not in _MATMUL_MODES:
            supported = f"{str(_MATMUL_MODES[:-1])[1:-1]} or 'none'"
            raise popart_exception(f"Unsupported mat mul serialization mode '{mode}'. Supported modes are {supported}")
        if mode != "none":
            for name, value in {"mode": mode, "factor": int(factor), "precision": int(keep_precision)}.items():
                self.addNodeAttribute(names.SERIALIZE_MATMUL + name, value, nodeOutputName)
