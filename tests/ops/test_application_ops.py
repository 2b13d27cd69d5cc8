"""The built-in ops of Graphcore's applications, each against a plain statement of its meaning."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import abele
import popart
import poptorch
from abele.applications import catalogue, lookup
from abele.ops import custom


def op(name, outputs=1, **attributes):
    (domain,) = [key[0] for key in catalogue.OPS if key[1] == name]
    return lambda *inputs: poptorch.custom_op(inputs, name, domain, 1, [inputs[0]] * outputs, attributes)


class Probe(torch.nn.Module):
    """Its weights are a function's arguments, so that one step of SGD shows their gradients."""

    def __init__(self, function, *values):
        super().__init__()
        self.function, self.values = function, torch.nn.ParameterList([value.clone() for value in values])

    def forward(self, seed):
        results = self.function(*self.values)
        return results, poptorch.identity_loss(sum((y * seed).sum() for y in results), "none")


def values_and_gradients(function, values, seed):
    model = Probe(function, *values)
    results, _ = poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), lr=1.0))(seed)
    return results, [before - after.detach() for before, after in zip(values, model.values, strict=True)]


X = torch.tensor([-2.0, -0.5, 0.0, 0.25, 3.0])
#: The op, its attributes, and its values and slopes at X.
ELEMENTWISE = [
    ("RemapCE", {"grain_size": 8, "debug_str": "a"}, X, [1] * 5),
    ("CopyTensor", {}, X, [1] * 5),
    ("Cube", {}, X**3, 3 * X**2),
    ("LeakyRelu", {"alpha": 0.5}, [-1, -0.25, 0, 0.25, 3], [0.5, 0.5, 1, 1, 1]),
    ("LeakyRelu", {}, [-0.02, -0.005, 0, 0.25, 3], [0.01, 0.01, 1, 1, 1]),
    ("Heaviside", {}, [0, 0, 1, 1, 1], [0, 0, 1, 1, 1]),
    ("StraightThroughEstimator", {}, [0, 0, 0, 1, 1], [1] * 5),
    ("FastSigmoid", {"alpha": 9.0}, [0, 0, 1, 1, 1], [1 / 9, 1 / 2.25, 1, 0.64, 1 / 16]),
]


def test_elementwise_values_and_gradients(backend):
    def all_of_them(*xs):
        return [op(name, **attributes)(x)[0] for (name, attributes, *_), x in zip(ELEMENTWISE, xs, strict=True)]

    seed = torch.randn(5)
    found = values_and_gradients(all_of_them, [X] * len(ELEMENTWISE), seed)
    for (name, _, values, slopes), y, gradient in zip(ELEMENTWISE, *found, strict=True):
        torch.testing.assert_close(y, torch.as_tensor(values).float(), msg=name)
        torch.testing.assert_close(gradient, torch.as_tensor(slopes) * seed, msg=name)


def test_a_proxy_takes_the_gradient():
    seed = torch.randn(5)
    (y,), (gradient,) = values_and_gradients(lambda x: op("AutogradProxy")(x.round(), 3 * x), [X], seed)
    torch.testing.assert_close((y, gradient), (X.round(), 3 * seed))


@pytest.mark.parametrize("p", [1, 2])
def test_distances_where_rows_coincide(p, backend):
    a, b, seed = torch.randn(4, 3), torch.randn(5, 3), torch.randn(4, 5)
    b[2] = a[1]
    (y,), gradients = values_and_gradients(op(f"L{p}Distance", root_path="/any"), [a, b], seed)
    expected = torch.cdist(a.requires_grad_(), b.requires_grad_(), p)
    torch.testing.assert_close([y, *gradients], [expected, *torch.autograd.grad(expected, [a, b], seed)])


@pytest.mark.parametrize(("mode", "size"), [("sparse_dense", 1), ("sparse_dense", 4), ("dense_sparse", 2)])
def test_block_sparse_product(mode, size, backend):
    places, blocks = [(2, 1), (0, 3), (2, 0), (0, 1)], torch.randn(4, size, size)
    dense = torch.zeros(3 * size, 4 * size)
    for (row, column), block in zip(places, blocks, strict=True):
        dense[row * size : (row + 1) * size, column * size : (column + 1) * size] = block
    rows, cols = ([size * place[axis] for place in places] for axis in (0, 1))
    matrix = {"n_rows": 3 * size, "n_cols": 4 * size, "rows": rows, "cols": cols, "values": blocks.flatten().tolist()}
    x = torch.randn((4 * size, 5) if mode == "sparse_dense" else (5, 3 * size), requires_grad=True)
    expected = dense @ x if mode == "sparse_dense" else x @ dense
    seed, product = torch.randn_like(expected), op("StaticSparseMatmul", mode=mode, block_size=size, **matrix)
    (y,), (gradient,) = values_and_gradients(product, [x.detach()], seed)
    torch.testing.assert_close((y, gradient), (expected, *torch.autograd.grad(expected, x, seed)))


def quantiser(exponent, mantissa, rounding="nearest", fwd=True, bwd="stop"):
    return op("SimulatedQuant", exponent_bits=exponent, mantissa_bits=mantissa, rounding=rounding, fwd=fwd, bwd=bwd)


def numbers_of(exponent, mantissa):
    """Those of a format that are not negative, in order. float16 lacks the lowest binade of five exponent bits."""
    top = 2 ** (exponent - 1) - 1
    least, fractions = max(-top, -14), np.arange(2**mantissa) / 2**mantissa
    return np.concatenate([fractions * 2.0**least, *((1 + fractions) * 2.0**e for e in range(least, top + 1))])


@pytest.mark.parametrize(("exponent", "mantissa"), [(2, 1), (3, 0), (4, 3), (5, 2), (5, 10)])
def test_every_half_rounds_to_the_nearest_number_of_a_format(exponent, mantissa, backend):
    x = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    grid = numbers_of(exponent, mantissa)
    above = np.clip(np.searchsorted(grid, x), 1, len(grid) - 1)
    within = np.minimum(x, grid[-1])
    expected = np.where(grid[above] - within < within - grid[above - 1], grid[above], grid[above - 1])
    (y,) = poptorch.inferenceModel(quantiser(exponent, mantissa))(torch.tensor(np.stack([x, -x])))
    # On its way a number is rounded to ten bits of the format's own range, which can make it a tie.
    margin = np.abs(grid[above] + grid[above - 1] - 2 * within)
    is_clear = (exponent == 5) | (margin == 0) | (margin > 2.0 ** (1 - 2 ** (exponent - 1) - 10))
    np.testing.assert_array_equal(y.numpy()[:, is_clear], np.stack([expected, -expected])[:, is_clear])
    assert is_clear.mean() > 0.99 and np.isin(y.abs().numpy(), grid).all()


def test_stochastic_rounding_is_unbiased_and_gradients_follow_the_setting(backend):
    def three(a, b, c):
        return [
            *quantiser(2, 1, "stochastic")(a),
            *quantiser(2, 1, bwd="ste")(b),
            *quantiser(2, 1, "nearest", 0, "quantise")(c),
        ]

    x = torch.full((4000,), -1.125)
    values, gradients = values_and_gradients(three, [x] * 3, torch.full_like(x, 0.8125))
    assert set(values[0].tolist()) == {-1, -1.5} and values[0].mean() == pytest.approx(-1.125, abs=0.015)
    assert [y.unique().tolist() for y in (*values[1:], *gradients)] == [[-1], [-1.125], [0], [0.8125], [0.75]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_four_bit_weights(dtype, backend):
    codes = np.random.default_rng(0).integers(0, 16, 2 * 3 * 8)
    words = np.zeros(len(codes) // 4, np.uint16)
    for position, code in enumerate(codes):
        words[position // 16 * 4 + position % 4] |= int(code) << 4 * (position % 16 // 4)
    scale, bias = torch.randn(2, 2, 3, 1).to(dtype)
    packed = torch.tensor(words.view(np.int16)).view(2, 3, 2)
    (y,) = poptorch.inferenceModel(op("GroupQuantizeDecompress", root_path=""))(packed, scale, bias)
    torch.testing.assert_close(y, (torch.tensor(codes).view(2, 3, 8).to(dtype) * scale + bias).view(2, 24))


def plain_nms(scores, boxes, threshold, floor, most, sigma):
    """One image's (box, class, score) for each detection."""

    def overlap(a, b):
        common = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
        return common / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common)

    left, kept = {(box, kind): score for box, row in enumerate(scores) for kind, score in enumerate(row)}, []
    while len(kept) < most and left and left[best := max(left, key=left.get)] > floor:
        kept.append((*best, left.pop(best)))
        for box, kind in [key for key in left if key[1] == best[1]]:
            shared = overlap(boxes[box], boxes[best[0]])
            left[box, kind] *= math.exp(-(shared**2) / sigma) if sigma else shared <= threshold
    return kept


def check_nms(seed, count, most, sigma, wrap):
    torch.manual_seed(seed)
    corner = torch.rand(3, count, 2)
    boxes = torch.cat([corner, corner + 0.3 + torch.rand(3, count, 2)], -1)
    scores = torch.rand(3, count, 2) * torch.tensor([1, 0.4, 0.1]).view(3, 1, 1)  # The images run out in turn.
    nms = op("Nms", 5, threshold=0.3, scoreThreshold=0.25, numDetections=most, sigma=sigma, useGather=1)
    for image, (numbers, best, chosen, classes, found) in enumerate(zip(*wrap(nms)(scores, boxes), strict=True)):
        kept = plain_nms(scores[image].tolist(), boxes[image].tolist(), 0.3, 0.25, most, sigma)
        rows = kept + [(-1, 2**31 - 1, 0)] * (most - len(kept))
        assert (found, numbers.tolist(), classes.tolist()) == (len(kept), [r[0] for r in rows], [r[1] for r in rows])
        assert best.tolist() == pytest.approx([row[2] for row in rows], rel=1e-5)
        assert torch.equal(chosen, boxes[image][numbers] * (numbers >= 0)[:, None])


@given(st.integers(0, 999), st.integers(1, 20), st.integers(1, 12), st.sampled_from([0.0, 0.5]))
def test_nms_keeps_the_boxes_of_a_plain_one(seed, count, most, sigma):
    check_nms(seed, count, most, sigma, lambda function: function)


@pytest.mark.parametrize(("most", "sigma"), [(3, 0.5), (30, 0.0)])
def test_compiled_nms(most, sigma, backend):
    check_nms(1, 40, most, sigma, poptorch.inferenceModel)


def on_replicas(function, x, seed):
    """Each replica's result, and the gradient of its own input."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = torch.nn.Parameter(torch.zeros(x.shape[1:]))

        def forward(self, x, seed):
            (y,) = function(x[0] + self.shift)
            return y[None], poptorch.identity_loss(y * seed[0], "sum")

    options = poptorch.Options().replicationFactor(len(x)).outputMode(poptorch.OutputMode.All)
    options.anchorTensor("gradient", "Gradient___shift")
    trainer = poptorch.trainingModel(Model(), options)
    return trainer(x, seed)[0], trainer.getAnchoredTensor("gradient").view(x.shape)


def test_all_to_all_is_its_own_gradient(backend):
    x, seed = torch.randn(2, 4, 4, 3)
    torch.testing.assert_close(
        on_replicas(op("ReplicatedAllToAll"), x, seed), (x.transpose(0, 1), seed.transpose(0, 1))
    )


@pytest.mark.parametrize("backwards", [False, True])
def test_a_sum_over_groups_of_replicas_in_one_pass_only(backwards):
    x, seed = torch.randn(2, 4, 3)
    reduce = op("ReplicatedAllReduceTP", op="sum", backwards=backwards, **{"__collectiveReplicaGrouping": [4, 2, 2]})
    expected = (x, seed + seed.roll(2, 0)) if backwards else (x + x.roll(2, 0), seed)
    torch.testing.assert_close(on_replicas(reduce, x, seed), expected)


def test_a_registered_op_can_use_collectives_and_the_replicas_index(backend):
    def centred(x):
        return (x - abele.collectives.all_reduce(x, "mean")) * (abele.collectives.replica_index() + 1)

    abele.register_op("test.replicas", "Centred", 1, centred)
    x, seed = torch.randn(2, 4, 3)
    found = on_replicas(lambda x: poptorch.custom_op([x], "Centred", "test.replicas", 1, [x]), x, seed)
    expected = (x.requires_grad_() - x.mean(0)) * torch.arange(1, 5)[:, None]
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, x, seed)))


def test_an_op_on_the_host_cannot_ask_for_its_replica():
    abele.register_op("test.replicas", "Host", 1, lambda x: x + int(abele.collectives.replica_index()))
    model = poptorch.inferenceModel(
        lambda x: poptorch.custom_op([x], "Host", "test.replicas", 1, [x]), poptorch.Options().replicationFactor(2)
    )
    with pytest.raises(poptorch.Error, match="test.replicas::Host.*uses abele.collectives"):
        model(torch.zeros(2))


def test_a_built_in_op_in_a_popart_model():
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [5]))
    (y,) = builder.customOp(opName="Cube", opVersion=1, domain="com.acme", inputs=[x], attributes={})
    (z,) = builder.customOp(opName="RemapCE", opVersion=1, domain="ai.graphcore", inputs=[y], attributes={"grain": 8})
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [z]), device)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({x: X.numpy()}, anchors))
    np.testing.assert_array_equal(anchors[z], X.numpy() ** 3)


def test_a_users_op_comes_before_a_built_in_one(monkeypatch):
    monkeypatch.setattr(custom, "_PYTHON_OPS", {})
    abele.register_op("com.acme", "Cube", 1, torch.neg)
    assert torch.equal(poptorch.inferenceModel(op("Cube"))(X)[0], -X)
    assert "Did you mean custom op ai.graphcore::Nms" in lookup.missing_op_message("ai.graphcore", "NMS", 1)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (op("LeakyRelu", slope=0.1), [(2,)], "does not take.*'slope'.*register_op"),
        (op("Cube"), [(2,), (2,)], "does not take"),
        (op("L1Distance"), [(2, 3), (2, 1)], r"\[M, K\] and \[N, K\]"),
        (op("AutogradProxy"), [(2,), (1,)], "of one shape"),
        (op("ExpMovAvg"), [(2,), (2,), (2,)], "one factor"),
        (op("Nms", 5), [(1, 3), (1, 3, 4)], r"\[images, boxes, classes\]"),
        (op("GroupQuantizeDecompress"), [(1, 1, 4), (1, 1, 1), (1, 1, 1)], "int16"),
        (quantiser(6, 2), [(2,)], "1 to 5 exponent bits"),
        (quantiser(2, 2, "up"), [(2,)], "'nearest' or 'stochastic'"),
        (
            op(
                "StaticSparseMatmul",
                mode="sparse_dense",
                n_rows=4,
                n_cols=4,
                block_size=2,
                rows=[1],
                cols=[0],
                values=[1.0] * 4,
            ),
            [(4, 1)],
            "on the grid",
        ),
    ],
)
def test_mistakes_are_named(function, shapes, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(function)(*map(torch.ones, shapes))


def test_the_names_of_patterns(monkeypatch):
    monkeypatch.setattr(custom, "_PATTERNS", [])
    poptorch.Options()._Popart.setPatterns(dict.fromkeys(catalogue.PATTERNS, True))
    with pytest.raises(poptorch.Error, match="Unknown pattern 'MyOwnPattern'"):
        poptorch.Options()._Popart.setPatterns({"MyOwnPattern": True})
    abele.register_pattern("MyOwnPattern")
    assert popart.Patterns().enablePattern("MyOwnPattern", True).isPatternEnabled("MyOwnPattern")


def test_ctc_takes_any_string_for_an_undefined_output_type():
    log_probs, labels = torch.randn(6, 2, 5).log_softmax(-1), torch.tensor([[1, 2], [4, 4]], dtype=torch.int32)
    inputs = (log_probs, labels, torch.tensor([6, 5]).int(), torch.tensor([2, 2]).int())
    attributes = {"reduction": "Sum", "outDataType": "FLOAT16"}
    model = poptorch.inferenceModel(lambda *x: poptorch.custom_op(x, "Ctc", "ai.graphcore", 1, x[:2], attributes)[0])
    torch.testing.assert_close(model(*inputs), torch.nn.functional.ctc_loss(*inputs, reduction="sum"))
