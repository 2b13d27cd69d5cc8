"""Custom ops that change a weight or a buffer."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import abele
import popart
import poptorch
from abele.errors import AbeleError


def blend(new, old, share):
    return old.mul_(share).add_((1 - share) * new)


def numpy_blend(new, old, share):
    old.numpy()[:] = share.item() * old.numpy() + (1 - share.item()) * new.numpy()
    return old


class Pair(torch.nn.Module):
    """A student, and a teacher that the loss needs before and after the op."""

    def __init__(self, update, reads_values=False):
        super().__init__()
        self.update, self.reads_values = update, reads_values
        self.student = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        self.teacher = torch.nn.Parameter(torch.tensor([0.5, 0.25]), requires_grad=False)

    def forward(self, x, share):
        before = self.student * self.teacher.clone()
        with torch.no_grad():
            self.update(self.student, self.teacher, share)
        scale = x.sum().item() if self.reads_values else x.sum()
        return poptorch.identity_loss(before + scale * self.student * self.teacher, "sum")


def calling(name, domain="test.updates"):
    return lambda *inputs: poptorch.custom_op(inputs, name, domain, 1, inputs[:1])


def check_training(update, per, iterations=2, accumulation=3, replicas=1, reads_values=False):
    x, shares = torch.randn(iterations, accumulation, replicas), torch.rand(iterations, accumulation, 1)
    model = Pair(update, reads_values)
    options = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.SGD([model.student], lr=0.1))
    student, teacher = model.student.detach().clone(), model.teacher.detach().clone()
    for _ in range(2):
        trainer(x.flatten(), shares.expand_as(x).flatten())
        for values, kept in zip(x, shares, strict=True):
            gradient = 0
            for value, share in zip(values, kept, strict=True):
                after = share * teacher + (1 - share) * student if per == "micro_batch" else teacher
                gradient, teacher = gradient + (teacher + value.mean() * after) / accumulation, after
            teacher = kept[-1] * teacher + (1 - kept[-1]) * student if per == "update" else teacher
            student = student - 0.1 * gradient
        torch.testing.assert_close((model.student.data, model.teacher.data), (student, teacher))
    return abele.report(trainer).backend


@pytest.mark.parametrize("per", ["micro_batch", "update"])
@pytest.mark.parametrize("function", [blend, numpy_blend])
def test_a_declared_update(function, per, backend):
    abele.register_op("test.updates", "Blend", 1, function, updates=[1], per=per)
    assert check_training(calling("Blend"), per) == backend


@pytest.mark.parametrize("per", ["micro_batch", "update"])
def test_a_declared_update_in_a_step_that_runs_as_python(per):
    abele.register_op("test.updates", "Blend", 1, blend, updates=[1], per=per)
    with pytest.warns(UserWarning, match="runs as Python"):
        assert check_training(calling("Blend"), per, reads_values=True) == "python"


@given(st.integers(1, 2), st.integers(1, 3), st.integers(1, 2))
def test_a_teacher_follows_its_student_once_an_update(iterations, accumulation, replicas):
    check_training(calling("ExpMovAvg", "com.acme"), "update", iterations, accumulation, replicas)


def test_a_teacher_follows_on_replicas_in_native_code(monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")
    assert check_training(calling("ExpMovAvg", "com.acme"), "update", replicas=2) == "native"


def test_an_update_that_is_not_declared_is_applied_or_refused():
    abele.register_op("test.updates", "Blend", 1, blend)
    with pytest.warns(UserWarning, match=r"test_op_updates.py:\d+: .*changes input 1.*updates=\[1\]"):
        check_training(calling("Blend"), "micro_batch")
    abele.register_op("test.updates", "Blend", 1, numpy_blend)
    with pytest.raises(poptorch.Error, match=r"changes input 1.*updates=\[1\]"):
        check_training(calling("Blend"), "micro_batch")


class Counter(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.weight = body, torch.nn.Parameter(torch.ones(1))
        self.register_buffer("counts", torch.zeros(2))

    def forward(self, x):
        return poptorch.identity_loss(self.body(self, x), "sum")


def test_changes_to_a_view_of_a_buffer_add_up_and_the_gradient_is_the_ops_own():
    def count(x, total):
        total += x
        return 3 * x

    def twice(self, x):
        (y,) = calling("Count")(self.weight * x, self.counts[1:])
        return calling("Count")(y, self.counts[1:])[0]

    abele.register_op("test.updates", "Count", 1, count, lambda grads, *_: 2 * grads[0], updates=[1], per="update")
    model, options = Counter(twice), poptorch.Options()
    options.Training.gradientAccumulation(2)
    poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=1.0))(torch.tensor([1.0, 5.0]))
    assert (model.counts.tolist(), model.weight.item()) == ([0, 5 + 15], 1 - 4 * 3)


def test_an_update_in_an_inference_model_and_outside_any_model():
    abele.register_op("test.updates", "Add", 1, lambda x, total: total.add_(x), updates=[1], per="update")
    model = Counter(lambda self, x: calling("Add")(x, self.counts)[0])
    assert [model(torch.ones(1)).item() for _ in range(2)] == [2, 4]
    assert poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))(torch.ones(2)).tolist() == [6, 8]


def test_a_call_that_fails_half_way_leaves_the_next_update_whole(backend):
    def body(self, index):
        calling("Add")(index.float(), self.counts)
        return self.weight * torch.arange(4.0)[index]

    abele.register_op("test.updates", "Add", 1, lambda x, total: total.add_(x), updates=[1], per="update")
    model, options = Counter(body), poptorch.Options()
    options.Training.gradientAccumulation(3)
    trainer = poptorch.trainingModel(model, options)
    with pytest.raises((poptorch.Error, IndexError)):
        trainer(torch.tensor([1, 9, 1]))
    trainer(torch.tensor([1, 2, 3]))
    assert model.counts.tolist() == [3, 3]


def test_mistakes():
    for options in ({"updates": 1}, {"updates": [-1]}, {"updates": [0], "per": "step"}, {"per": "update"}):
        with pytest.raises((TypeError, ValueError), match="updates|per"):
            abele.register_op("test.updates", "Add", 1, torch.add, **options)
    abele.register_op("test.updates", "Add", 1, lambda x, total: total.add_(x), updates=[1], per="update")
    with pytest.raises((AbeleError, poptorch.Error), match="updates input 1, but was given 1 inputs"):
        calling("Add")(torch.ones(1))
    model = Counter(lambda self, x: calling("Add")(x, self.weight)[0] * self.weight)
    with pytest.raises(poptorch.Error, match="cannot update '.*weight', which the optimizer trains"):
        poptorch.trainingModel(model, poptorch.Options().replicationFactor(2))(torch.ones(2))
    model = Counter(lambda self, x: poptorch.for_loop(3, lambda x: calling("Add")(x, self.counts), [x])[0])
    with pytest.raises(poptorch.Error, match="cannot be in a loop"):
        poptorch.inferenceModel(model)(torch.ones(2))


def test_a_moving_average_in_popart_whose_result_nothing_uses(backend):
    builder = popart.Builder()
    x, share = (builder.addInputTensor(popart.TensorInfo("FLOAT", [1])) for _ in range(2))
    weight, average = (builder.addInitializedInputTensor(np.float32([value])) for value in (1, 0))
    builder.customOp(opName="ExpMovAvg", opVersion=1, domain="com.acme", inputs=[weight, average, share], attributes={})
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.mul([x, weight])])
    options = popart.SessionOptions()
    options.enableGradientAccumulation, options.accumulationFactor = True, 2
    device, flow = popart.DeviceManager().createCpuDevice(), popart.DataFlow(2, [loss])
    session = popart.TrainingSession(
        builder.getModelProto(), flow, loss, popart.ConstSGD(1.0), device, userOptions=options
    )
    session.prepareDevice()
    session.weightsFromHost()
    inputs = {x: np.ones((2, 2, 1), np.float32), share: np.float32([[[0], [0.5]], [[0], [0.75]]])}
    session.run(popart.PyStepIO(inputs, session.initAnchorArrays()))
    values = {name: np.zeros(1, np.float32) for name in (weight, average)}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(values))
    assert (values[weight], values[average]) == (-3, 0.75 * 0.5 + 0.25 * -1)
