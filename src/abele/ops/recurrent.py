"""torch's recurrent layers as loops, so that a trace does not grow with the length of the sequence.

Only the product with the hidden state is within a loop. That with the input, and both weights' gradients, are one
product each over all the steps.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.errors import Untraceable
from abele.ops.loops import Tensors, scan
from abele.torch_compat.autograd import Context

#: Fewer steps are written out, which lets more of them fuse.
_FEWEST_STEPS = 4


class _Cell(NamedTuple):
    """`z` is the hidden state's product with its bias, and `x` the input's. The first state is the hidden one."""

    #: From `x`, `z` and the states, the next states.
    step: Callable[..., Tensors]
    #: From the same and the next states, at all steps, the factors of the gradient.
    slopes: Callable[..., Tensors]
    #: From one step's factors and the next states' gradients: those of `x` and `z`, and those that pass `z` by.
    back: Callable[..., tuple[Tensors, Tensors, Sequence[Tensor | None]]]
    #: Whether `x` is in `z` already, because the cell needs only their sum.
    is_summed: bool = True


def _lstm_gates(z: Tensor) -> Tensors:
    enter, keep, candidate, leave = z.chunk(4, -1)
    return [enter.sigmoid(), keep.sigmoid(), candidate.tanh(), leave.sigmoid()]


def _lstm(x: Tensor, z: Tensor, h: Tensor, c: Tensor) -> Tensors:
    enter, keep, candidate, leave = _lstm_gates(z)
    c = keep * c + enter * candidate
    return [leave * c.tanh(), c]


def _lstm_slopes(x: Tensor, z: Tensor, h: Tensor, c: Tensor, new_h: Tensor, new_c: Tensor) -> Tensors:
    (enter, keep, candidate, leave), squashed = _lstm_gates(z), new_c.tanh()
    to_gates = [candidate * enter * (1 - enter), c * keep * (1 - keep), enter * (1 - candidate * candidate)]
    return [*to_gates, new_h * (1 - leave), leave * (1 - squashed * squashed), keep]


def _lstm_back(slopes: Tensors, h: Tensor, c: Tensor) -> tuple[Tensors, Tensors, Sequence[Tensor | None]]:
    *to_gates, to_leave, to_cell, keep = slopes
    c = c + h * to_cell
    return [], [*(c * slope for slope in to_gates), h * to_leave], [None, c * keep]


def _gru_gates(x: Tensor, z: Tensor) -> Tensors:
    (x_reset, x_keep, x_new), (z_reset, z_keep, z_new) = x.chunk(3, -1), z.chunk(3, -1)
    reset = (x_reset + z_reset).sigmoid()
    return [reset, (x_keep + z_keep).sigmoid(), (x_new + reset * z_new).tanh(), z_new]


def _gru(x: Tensor, z: Tensor, h: Tensor) -> Tensors:
    _, keep, candidate, _ = _gru_gates(x, z)
    return [(h - candidate) * keep + candidate]


def _gru_slopes(x: Tensor, z: Tensor, h: Tensor, new_h: Tensor) -> Tensors:
    reset, keep, candidate, z_new = _gru_gates(x, z)
    to_new = (1 - keep) * (1 - candidate * candidate)
    return [to_new * z_new * reset * (1 - reset), (h - candidate) * keep * (1 - keep), to_new, to_new * reset, keep]


def _gru_back(slopes: Tensors, h: Tensor) -> tuple[Tensors, Tensors, Sequence[Tensor | None]]:
    reset, keep, x_new, z_new, passed = (h * slope for slope in slopes)
    return [reset, keep, x_new], [reset, keep, z_new], [passed]


CELLS = {
    "lstm": _Cell(_lstm, _lstm_slopes, _lstm_back),
    "gru": _Cell(_gru, _gru_slopes, _gru_back, False),
    "rnn_tanh": _Cell(
        lambda x, z, h: [z.tanh()],
        lambda x, z, h, new: [1 - new * new],
        lambda slopes, h: ([], [h * slopes[0]], [None]),
    ),
    "rnn_relu": _Cell(
        lambda x, z, h: [z.relu()],
        lambda x, z, h, new: [new],
        lambda slopes, h: ([], [torch.where(slopes[0] <= 0, 0, h)], [None]),
    ),
}


class _OverTime(torch.autograd.Function):
    """Gives the hidden state after each step, and the last of the other states."""

    @staticmethod
    def forward(ctx: Context, cell: _Cell, x: Tensor, weight: Tensor, bias: Tensor, *first: Tensor) -> Any:
        turned = weight.t()

        def step(states: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
            z = torch.addmm(rows[0] if cell.is_summed else bias, states[0], turned)
            states = cell.step(rows[0], z, *states)
            return states, [z, *states]

        last, (z, *states) = scan(step, list(first), [x])
        ctx.cell = cell
        ctx.save_for_backward(x, z, weight, *first, *states)
        return states[0].clone(), *last[1:]

    @staticmethod
    def backward(ctx: Context, outputs: Tensor, *last: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Untraceable("a gradient of a recurrent layer's gradient needs its steps written out")
        cell, (x, z, weight, *states) = ctx.cell, ctx.saved_tensors
        first, states = states[: 1 + len(last)], states[1 + len(last) :]
        before = [torch.cat([start[None], state[:-1]]) for start, state in zip(first, states, strict=True)]
        table = torch.stack([outputs, *cell.slopes(x, z, *before, *states)], 1)

        def step(grads: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
            output, *slopes = rows[0].unbind()
            to_x, to_z, (passed, *others) = cell.back(slopes, grads[0] + output, *grads[1:])
            items = [torch.cat(parts, -1) for parts in (to_z, to_x) if parts]
            return [items[0] @ weight if passed is None else torch.addmm(passed, items[0], weight), *others], items

        to_first, items = scan(step, [torch.zeros_like(first[0]), *last], [table], backwards=True)
        to_z, to_x = items[0], items[-1]
        to_weight = to_z.flatten(0, 1).t() @ before[0].flatten(0, 1)
        return None, to_x, to_weight, None if cell.is_summed else to_z.sum((0, 1)), *to_first


def _direction(cell: _Cell, x: Tensor, first: Tensors, weights: Sequence[Tensor]) -> Tensors:
    to_input, to_hidden, *biases = weights
    for_input, for_hidden = biases or [x.new_zeros(len(to_hidden))] * 2
    x = F.linear(x, to_input, for_input + for_hidden if cell.is_summed else for_input)
    return list(_OverTime.apply(cell, x, to_hidden, for_hidden.detach() if cell.is_summed else for_hidden, *first))


def is_plain(name: str, args: Sequence[Any]) -> bool:
    """Whether a call of the torch function is one for `layers`. Torch takes the others, and refuses wrong ones."""
    if name not in CELLS or len(args) != 9 or not isinstance(args[3], bool) or torch.is_autocast_enabled("cpu"):
        return False
    x, first, weights, has_biases, count, _, _, is_two_way, batch_first = args
    tensors = [x, *(first if name == "lstm" else [first]), *weights]
    if not all(t.dtype == torch.float32 and t.numel() for t in tensors) or x.dim() != 3:
        return False
    shape = count * (1 + is_two_way), x.shape[not batch_first], weights[1].shape[-1]
    is_regular = len(weights) == shape[0] * (2 + 2 * has_biases) and all(
        state.shape == shape for state in tensors[1 : -len(weights)]
    )
    return is_regular and x.shape[batch_first] >= _FEWEST_STEPS


def layers(name: str, x: Tensor, first: Any, weights: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """As `torch.lstm` and its kin."""
    has_biases, count, dropout, is_training, is_two_way, batch_first = settings
    x, first, each = x.transpose(0, 1) if batch_first else x, first if name == "lstm" else [first], 2 + 2 * has_biases
    lasts: list[Tensors] = []
    for layer in range(count):
        x, outputs = F.dropout(x, dropout, is_training) if layer and dropout else x, []
        for is_reversed in range(1 + is_two_way):
            own = [state[len(lasts)] for state in first], weights[len(lasts) * each :][:each]
            y, *last = _direction(CELLS[name], x.flip(0) if is_reversed else x, *own)
            lasts.append([y[-1], *last])
            outputs.append(y.flip(0) if is_reversed else y)
        x = torch.cat(outputs, -1) if is_two_way else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))
