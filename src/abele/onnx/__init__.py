"""An ONNX graph as traceable torch calls."""

from abele.onnx import rules  # noqa: F401 (importing them fills the table)
from abele.onnx.evaluate import Settings
from abele.onnx.files import (
    external_path,
    from_numpy,
    onnx_dtype,
    read_model,
    to_numpy,
    to_tensor,
    torch_dtype,
    trust_file,
)
from abele.onnx.graph import Node
from abele.onnx.network import Declared, Evaluation, Network, call_op, has_op, infer_node, supported_ops
from abele.onnx.registry import Unknown

__all__ = [
    "Declared",
    "Evaluation",
    "Network",
    "Node",
    "Settings",
    "Unknown",
    "call_op",
    "external_path",
    "from_numpy",
    "has_op",
    "infer_node",
    "onnx_dtype",
    "read_model",
    "supported_ops",
    "to_numpy",
    "to_tensor",
    "torch_dtype",
    "trust_file",
]
