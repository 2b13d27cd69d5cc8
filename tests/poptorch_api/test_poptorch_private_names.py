"""What programs take from beneath PopTorch's public API."""

import pytest
import torch

import abele
import poptorch
from poptorch import _utils
from poptorch._args_parser import ArgsParser

sdk = torch.ops.poptorch


def test_name_scopes_in_hooks_name_tensors_and_do_nothing_outside_a_model():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model.register_forward_pre_hook(lambda *_: sdk.push_name_scope("outer"))
    model.register_forward_hook(lambda *_: sdk.pop_name_scope())
    compiled, x = poptorch.inferenceModel(model), torch.ones(2)
    torch.testing.assert_close(compiled(x), model(x))
    assert any(name.startswith("outer/0/") for name in compiled.getTensorNames())
    with pytest.raises(poptorch.Error, match="no open scope"):
        poptorch.inferenceModel(lambda x: sdk.pop_name_scope() or x)(x)


def test_operators_train_as_their_public_functions_do(backend, capfd):
    class Model(torch.nn.Linear):
        def forward(self, x, start):
            sdk.begin_ipu_block(0, -1, 0)
            sdk.set_attribute("__outline", "layer", "a")
            y = sdk.set_matmul_serialization(sdk.nop(super().forward(x)), "output_channels", 2, False)
            y = sdk.dynamic_slice(sdk.recomputation_checkpoint(sdk.set_available_memory(y, 0.3)), 1, start, 2, 1)
            (y,) = sdk.custom_operation([y], "LeakyRelu", "custom.ops", 1, 1, [y], '{"alpha": 0.5}')
            half = sdk.internal_cast(sdk.ipu_print_tensor(y, "seen", 0, 9, 3, 80, 2, 1, ",", "<", ">"), "FLOAT16")
            loss = sdk.identity_loss(sdk.internal_cast(half, "FLOAT"), 1)
            sdk.end_ipu_block()
            return half, loss

    model, x = Model(3, 4), torch.randn(2, 3)
    y = torch.nn.functional.leaky_relu(x @ model.weight.T + model.bias, 0.5)[:, 1:3].half()
    expected = model.weight - torch.autograd.grad(y.float().mean(), model.weight)[0]
    trainer = poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), lr=1.0))
    torch.testing.assert_close((trainer(x, torch.tensor([1]))[0], model.weight), (y, expected))
    assert abele.report(trainer).backend == backend and "seen" in "".join(capfd.readouterr())
    assert sdk.internal_cast(y, "FLOAT16").dtype == torch.float32
    with pytest.raises(poptorch.Error, match="Use poptorch.for_loop"):
        sdk.start_for_loop([x])


def test_the_argument_parser():
    parser, (a, b) = ArgsParser(lambda x, pair, scale=2, **rest: None), torch.eye(2)
    first = parser([a], {"pair": {"p": a, "q": b}, "flag": True})
    assert (first.arg_names, first.args[2], first.kwargs) == (["x", "pair", "scale"], 2, {"flag": True})
    later = parser([b, {"q": a, "p": b}], {"flag": True})
    assert [tensor is a for tensor in later.asPackedFlatTuple(first)] == [False, False, True]
    longer = later.clone()
    longer.forEach(lambda tensor: tensor.repeat(2))
    first.validateInputs(later)
    with pytest.raises(poptorch.Error, match="Shape mismatch"):
        first.validateInputs(longer)


def test_a_library_can_put_in_its_own_parser():
    class Doubling(ArgsParser):
        def __init__(self):
            self._varnames = ["args"]

        def __call__(self, args, kwargs, fast_path=False):
            parsed = super().__call__(args, kwargs, fast_path)
            parsed.forEach(lambda tensor: 2 * tensor)
            return parsed

    model = poptorch.inferenceModel(lambda x, y: x - y)
    assert isinstance(model._args_parser, ArgsParser)
    model._args_parser = Doubling()
    assert model(torch.tensor(5), y=torch.tensor(1)) == 8
    model._args_parser = None
    assert model(torch.tensor(5), y=torch.tensor(1)) == 4


def test_nests_of_tensors():
    a, b, c = torch.arange(3).split(1)
    nest = [{"y": b, "x": a}, "text", (c,)]
    assert _utils.flattenTensorStructure(nest) == [b, a, c]
    assert _utils.flattenTensorStructure(nest, [{"x": 0, "y": 0}, "", (0,)]) == [a, b, c]
    assert _utils.reconstructTensorStructure(nest, [7, 8], lambda t: t > 0) == [{"y": 7, "x": a}, "text", (8,)]
    assert [t.tolist() for t in _utils.combine_batch_tensors_gen([[a, b], [c, c]])] == [[0, 2], [1, 2]]
