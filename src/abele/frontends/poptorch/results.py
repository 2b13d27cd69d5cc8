"""The engine's outputs, as PopTorch returns them."""

import torch

from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.ownership import Transient
from abele.frontends.poptorch.weights import narrow


def _refuse_backward(*args: object, **kwargs: object) -> None:
    raise Error(
        "backward() cannot be called explicitly on outputs of a PopTorch model. If you're using a trainingModel, the "
        "backwards pass is performed automatically when invoking the model. If you're using an inferenceModel, you "
        "should use a trainingModel instead."
    )


_NO_BACKWARD = Transient(_refuse_backward)


def joined(rows: torch.Tensor) -> torch.Tensor:
    """An output of the engine, [iterations, accumulation, replicas, ...], joined along the batch."""
    iterations, accumulation, replicas, *shape = rows.shape
    if (count := iterations * accumulation * replicas) != 1:
        shape = [count * shape[0], *shape[1:]] if shape else [count]
    return rows.reshape(shape)


def for_caller(tensor: torch.Tensor) -> torch.Tensor:
    if (dtype := tensor.dtype) is torch.float64:
        tensor = narrow(tensor, "An output")
    elif dtype is torch.int64:
        wide, tensor = tensor, tensor.int()
        if not torch.equal(wide, tensor.long()):
            raise Error(
                f"An output holds {wide[wide != tensor][0].item()}, which does not fit in int32, as int64 results "
                "must. Return it in two parts, or as a float."
            )
    tensor.backward = _NO_BACKWARD  # type: ignore[method-assign]
    return tensor
