"""Where the SDK defines `TensorInfo`."""

from abele.frontends.popart.tensor_info import TensorInfo

__all__ = ["TensorInfo"]
