"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx.evaluate import NodeContext
from abele.onnx.registry import graphcore, lowers, microsoft
from abele.onnx.rules.control import scan
from abele.onnx.rules.indexing import reverse_sequence
from abele.onnx.rules.quantization import dequantize, dynamic_quantize

#: Each activation, with the defaults of the alpha and beta that it takes. None means that there is no default.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float | None, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "softmax": (functools.partial(torch.softmax, dim=-1), ()),
    "gelu": (functools.partial(F.gelu, approximate="tanh"), ()),
    "swish": (F.silu, ()),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "elu": (F.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: torch.where(x > alpha, x, 0), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: F.hardtanh(alpha * x + beta, 0.0, 1.0), (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (None, None)),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (None, None)),
}

Activation = Callable[[Tensor], Tensor]
#: From the projected input of one time step and the states, the next states. The first is also the output.
Cell = Callable[[Tensor, list[Tensor]], list[Tensor]]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each activation takes its parameters from the front of the two lists."""
    pools = {"alpha": list(alphas), "beta": list(betas)}
    result: list[Callable[..., Tensor]] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise AbeleError(f"Activation type '{name}' is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        values = [pool.pop(0) if pool else default for pool, default in zip(pools.values(), defaults, strict=False)]
        if None in values:
            raise AbeleError(f"Activation type '{name}' is not supported without activation_alpha and activation_beta")
        result.append(lambda x, function=function, values=values: function(x, *values))
    for parameter, left in pools.items():
        if left:
            raise AbeleError(
                f"`activation_{parameter}' {left} is not supported: no activation of {list(names)} takes it"
            )
    return result


def _clipped(function: Activation, bound: float) -> Activation:
    return lambda x: function(x.clamp(-bound, bound))


def _over_time(cell: Cell, inputs: Tensor, states: list[Tensor], lengths: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """Past its length, a sample keeps its states and outputs zeros."""

    def step(states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new = cell(rows[0], states)
        if lengths is None:
            return new, new[:1]
        return [torch.where(rows[1], a, b) for a, b in zip(new, states, strict=True)], [torch.where(rows[1], new[0], 0)]

    sequences = [inputs]
    if lengths is not None:
        sequences.append((torch.arange(len(inputs), device=inputs.device)[:, None] < lengths).unsqueeze(-1))
    states, outputs = scan(step, states, sequences)
    return outputs[0], states


@dataclass
class _Direction:
    """The weights of one direction of a layer."""

    index: int
    recurrence: Tensor
    recurrence_bias: Tensor
    activations: list[Activation]


def _layer(op: str, gates: int, defaults: list[str], make_cell: Callable[..., Cell]) -> Callable[..., tuple]:
    """The rule of a layer, whose `make_cell(direction, peepholes, variant)` gives one time step."""

    def rule(
        x: Tensor,
        weights: Tensor,
        recurrence: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        call: NodeContext,
        activations: list[str] | None = None,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        output_sequence: int = 0,
    ) -> tuple[Tensor, ...]:
        size, count = recurrence.shape[-1], 1 + (direction == "bidirectional")
        names = _names_for(op, activations, defaults, count)
        functions = _activations(names, activation_alpha, activation_beta)
        if clip is not None:  # It bounds the gates, but not what an LSTM's third activation makes of the cell.
            call.needs_later_opset("Attribute `clip' is not supported.")
            functions = [f if op == "LSTM" and i % 3 == 2 else _clipped(f, clip) for i, f in enumerate(functions)]
        x = x.transpose(0, 1) if layout else x
        bias = x.new_zeros(count, 2 * gates * size) if bias is None else bias
        initial = [
            x.new_zeros(count, x.shape[1], size) if state is None else state.transpose(0, 1) if layout else state
            for state in (initial_h, initial_c)[: 1 + (op == "LSTM")]
        ]
        results = []
        for index in range(count):
            own = functions[index * len(defaults) : (index + 1) * len(defaults)]
            input_bias, recurrence_bias = bias[index].chunk(2)
            apart = op == "GRU"  # Otherwise both are added to the same sum, so they can be added to each other first.
            cell = make_cell(
                _Direction(index, recurrence[index], recurrence_bias if apart else input_bias + recurrence_bias, own),
                peepholes,
                linear_before_reset if apart else input_forget,
            )
            backwards = index == 1 or direction in ("reverse", "backward")
            inputs = F.linear(_reversed(x, lengths) if backwards else x, weights[index], input_bias if apart else None)
            y, states = _over_time(cell, inputs, [state[index].expand(x.shape[1], size) for state in initial], lengths)
            # "backward" is PopART's own word, with which the outputs stay in the order that they were computed in.
            results.append((_reversed(y, lengths) if backwards and direction != "backward" else y, *states))
        y, *finals = (torch.stack(column) for column in zip(*results, strict=True))
        return (y.permute(2, 1, 0, 3), *(s.transpose(0, 1) for s in finals)) if layout else (y.transpose(0, 1), *finals)

    return rule


def _names_for(op: str, names: list[str] | None, defaults: list[str], directions: int) -> list[str]:
    if names is None or (op == "RNN" and names == ["Tanh", "Tanh"]):  # The schema's default, whatever the direction.
        return defaults * directions
    if op == "LSTM" and len(names) in (1, 2):
        # PopART's short forms: the gates' activation, then that of the other two.
        names = [names[0], *(names[1:] or ["Tanh"]) * 2] * directions
    if len(names) != len(defaults) * directions:
        count = len(defaults) * directions
        surplus = f"Too many activations ({len(names)}) specified. " * (len(names) > count)
        raise AbeleError(
            f"{surplus}{op} only supports {count} activation{'s' * (count > 1)}, {len(names)} were specified"
        )
    return names


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x.flip(0) if lengths is None else reverse_sequence(x, lengths)


def _rnn_cell(direction: _Direction, *_: object) -> Cell:
    (f,) = direction.activations
    return lambda x, states: [f(x + F.linear(states[0], direction.recurrence, direction.recurrence_bias))]


def _gru_cell(direction: _Direction, _: object, linear_before_reset: int) -> Cell:
    f, g = direction.activations
    size = direction.recurrence.shape[-1]
    weights, biases = direction.recurrence.split(2 * size), direction.recurrence_bias.split(2 * size)

    def cell(x: Tensor, states: list[Tensor]) -> list[Tensor]:
        (h,), (gates, candidate) = states, x.split(2 * size, -1)
        keep, reset = map(f, (gates + F.linear(h, weights[0], biases[0])).chunk(2, -1))
        if linear_before_reset:
            candidate = g(candidate + reset * F.linear(h, weights[1], biases[1]))
        else:
            candidate = g(candidate + F.linear(reset * h, weights[1], biases[1]))
        return [(1 - keep) * candidate + keep * h]

    return cell


def _lstm_cell(direction: _Direction, peepholes: Tensor | None, input_forget: int) -> Cell:
    f, g, squash = direction.activations

    def peep(gate: Tensor, which: int, c: Tensor) -> Tensor:
        return f(gate if peepholes is None else gate + peepholes[direction.index].chunk(3)[which] * c)

    def cell(x: Tensor, states: list[Tensor]) -> list[Tensor]:
        h, c = states
        enter, leave, keep, candidate = (x + F.linear(h, direction.recurrence, direction.recurrence_bias)).chunk(4, -1)
        enter = peep(enter, 0, c)
        c = (1 - enter if input_forget else peep(keep, 2, c)) * c + enter * g(candidate)
        return [peep(leave, 1, c) * squash(c), c]

    return cell


def _in_bytes(x: Tensor) -> Tensor:
    return dequantize(*dynamic_quantize(x))


def _quantized_lstm_cell(direction: _Direction, peepholes: Tensor | None, input_forget: int) -> Cell:
    cell = _lstm_cell(direction, peepholes, input_forget)
    return lambda x, states: cell(x, [_in_bytes(states[0]), states[1]])


_LSTM_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]
lowers("RNN")(_layer("RNN", 1, ["Tanh"], _rnn_cell))
lowers("GRU")(_layer("GRU", 3, ["Sigmoid", "Tanh"], _gru_cell))
lowers("LSTM")(_layer("LSTM", 4, _LSTM_ACTIVATIONS, _lstm_cell))


@microsoft("DynamicQuantizeLSTM")
def quantized_lstm(
    x: Tensor, weights: Tensor, recurrence: Tensor, *rest: Tensor, call: NodeContext, **settings: object
) -> tuple:
    """The weights are transposed, and the last four inputs are their scales and zero points."""
    *optional, weights_scale, weights_zero, recurrence_scale, recurrence_zero = rest
    matrices = (weights, weights_scale, weights_zero), (recurrence, recurrence_scale, recurrence_zero)
    real = [
        ((m.float() - zero.reshape(len(m), 1, -1)) * scale.reshape(len(m), 1, -1)).mT for m, scale, zero in matrices
    ]
    layer = _layer("LSTM", 4, _LSTM_ACTIVATIONS, _quantized_lstm_cell)
    return layer(_in_bytes(x), *real, *optional, call=call, **settings)


@graphcore("LSTM")
def packed_lstm(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    initial: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    output_full_sequence: int = 1,
) -> tuple[Tensor, Tensor]:
    """The weights are [gate, inputs + hidden, hidden], with the gates as forget, input, candidate and output."""
    (_, batch, inputs), size = x.shape, weights.shape[-1]
    shapes = {"weights": (4, inputs + size, size), "bias": (4, size), "initialState": (2, batch, size)}
    for (name, shape), tensor in zip(shapes.items(), (weights, bias, initial), strict=True):
        if tensor is not None and tensor.shape != shape:
            raise AbeleError(f"Bad {name} shape {list(tensor.shape)}, should be {list(shape)}")
    order = (1, 3, 0, 2)
    matrix = torch.cat([weights[gate].t() for gate in order])
    shift = x.new_zeros(4 * size) if bias is None else torch.cat([bias[gate] for gate in order])
    cell = _lstm_cell(
        _Direction(0, matrix[:, inputs:].contiguous(), shift, [torch.sigmoid, torch.tanh, torch.tanh]), None, 0
    )
    states = list((x.new_zeros(2, batch, size) if initial is None else initial).unbind())
    y, (h, c) = _over_time(cell, F.linear(x, matrix[:, :inputs].contiguous()), states, lengths)
    return y if output_full_sequence else h, c
