"""The training rows rewritten in JAX, starting from the same weights as the PyTorch models."""

from functools import partial

import jax
import jax.numpy as jnp
from models import Encoder
from rows import LEARNING_RATE, WEIGHT_DECAY
from torch import nn

BETAS = (0.9, 0.999)


def weights_of(module):
    """Nested by module, in the layouts that XLA prefers: inputs first in matrices, channels last in filters."""
    own = {name: jnp.array(value.detach().numpy()) for name, value in module.named_parameters(recurse=False)}
    if isinstance(module, nn.Linear | nn.Conv2d):
        own["weight"] = own["weight"].T if isinstance(module, nn.Linear) else own["weight"].transpose(2, 3, 1, 0)
    if isinstance(module, nn.MultiheadAttention):
        own["in_proj_weight"] = own["in_proj_weight"].T
    return own | {name: weights_of(child) for name, child in module.named_children()}


def attention(module, w, x):
    batch, length, width = x.shape
    heads = (x @ w["in_proj_weight"] + w["in_proj_bias"]).reshape(batch, length, 3, module.num_heads, -1)
    query, key, value = heads.transpose(2, 0, 3, 1, 4)
    mixed = jax.nn.softmax(query @ key.swapaxes(-1, -2) / module.head_dim**0.5) @ value
    return forward(module.out_proj, w["out_proj"], mixed.swapaxes(1, 2).reshape(batch, length, width))


def forward(module, w, x):
    def child(name, x):
        return forward(module.get_submodule(name), w[name], x)

    match module:
        case nn.Sequential():
            for name, _ in module.named_children():
                x = child(name, x)
            return x
        case nn.Linear():
            return x @ w["weight"] + w["bias"]
        case nn.ReLU():
            return jax.nn.relu(x)
        case nn.Conv2d():
            layout = ("NHWC", "HWIO", "NHWC")
            return jax.lax.conv_general_dilated(x, w["weight"], (1, 1), "VALID", dimension_numbers=layout) + w["bias"]
        case nn.MaxPool2d():
            return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        case nn.Flatten():
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        case nn.Embedding():
            return w["weight"][x]
        case nn.LayerNorm():
            return jax.nn.standardize(x, epsilon=module.eps) * w["weight"] + w["bias"]
        case nn.TransformerEncoderLayer():
            x = child("norm1", x + attention(module.self_attn, w["self_attn"], x))
            return child("norm2", x + child("linear2", jax.nn.relu(child("linear1", x))))
        case Encoder():
            return child("head", child("layers", child("stem", x)).mean(1))
    raise TypeError(f"{type(module).__name__} has no JAX form here.")


def trainer(row, scan):
    model = row.model()
    x, labels = (jnp.array(tensor.numpy()) for tensor in row.data())
    x = x.transpose(0, 1, 3, 4, 2) if x.ndim == 5 else x

    def loss_of(weights, x, labels):
        log_odds = jax.nn.log_softmax(forward(model, weights, x))
        return -jnp.take_along_axis(log_odds, labels[:, None], 1).mean()

    def step(state, batch):
        weights, first, second, count = state
        loss, grads = jax.value_and_grad(loss_of)(weights, *batch)
        count += 1
        first = jax.tree.map(lambda m, g: BETAS[0] * m + (1 - BETAS[0]) * g, first, grads)
        second = jax.tree.map(lambda v, g: BETAS[1] * v + (1 - BETAS[1]) * g * g, second, grads)
        rate, correction = LEARNING_RATE / (1 - BETAS[0] ** count), (1 - BETAS[1] ** count) ** -0.5

        def update(w, m, v):
            return w * (1 - LEARNING_RATE * WEIGHT_DECAY) - rate * m / (jnp.sqrt(v) * correction + row.eps)

        return (jax.tree.map(update, weights, first, second), first, second, count), loss

    weights = weights_of(model)
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.float32(0))
    run = jax.jit(partial(jax.lax.scan, step) if scan else step, donate_argnums=0)
    batches = [(x, labels)] if scan else list(zip(x, labels, strict=True))

    def call():
        nonlocal state
        for batch in batches:
            state, loss = run(state, batch)
        return jax.device_get(loss).reshape(-1)[-1]

    return call
