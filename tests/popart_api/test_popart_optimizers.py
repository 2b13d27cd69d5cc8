import numpy as np
import pytest
import torch
from popart_models import Classifier, Reference, close, data, floats, run, start, weights_of

import popart

STEPS = 6
L2, SEPARATE = popart.WeightDecayMode.L2Regularization, popart.SGDAccumulatorAndMomentum.Separate


def values(constant=True, **given):
    plain = ("lossScaling", "nesterov", "maxWeightNorm")
    return {k if k in plain else f"default{k[0].upper()}{k[1:]}": (value, constant) for k, value in given.items()}


class Lamb(torch.optim.Optimizer):
    """You et al. (2019), algorithm 2, with the weight's norm capped."""

    def __init__(self, weights, lr, decay, cap, unbiased):
        super().__init__(weights, {})
        self.settings, self.count = (lr, decay, cap, unbiased), 0

    @torch.no_grad()
    def step(self):
        (lr, decay, cap, unbiased), self.count = self.settings, self.count + 1
        for w in self.param_groups[0]["params"]:
            m = self.state[w]["m"] = 0.9 * self.state[w].get("m", 0) + 0.1 * w.grad
            v = self.state[w]["v"] = 0.999 * self.state[w].get("v", 0) + 0.001 * w.grad**2
            if unbiased:
                m, v = m / (1 - 0.9**self.count), v / (1 - 0.999**self.count)
            step = m / (v.sqrt() + 1e-6) + decay * w
            w -= lr * (min(w.norm(), cap) / step.norm() if cap else 1) * step


def adam(mode="Adam", decay=popart.WeightDecayMode.Decay, **more):
    return popart.Adam(values(learningRate=0.01, weightDecay=0.1, **more), getattr(popart.AdamMode, mode), decay)


def adaptive(mode, **more):
    return popart.Adaptive(values(learningRate=0.01, weightDecay=0.1, **more), getattr(popart.AdaptiveMode, mode), L2)


def like(kind, **more):
    return lambda weights: kind(weights, **{"lr": 0.01, "weight_decay": 0.1} | more)


def sgd(*args, **more):
    return popart.SGD(values(learningRate=0.01, weightDecay=0.1, **more), [], *args)


ROWS = {
    "const": (popart.ConstSGD(0.01, 0.1, loss_scaling=64), like(torch.optim.SGD)),
    "combined": (sgd(momentum=0.9, velocityScaling=8, lossScaling=4), like(torch.optim.SGD, momentum=0.9)),
    "separate": (sgd(SEPARATE, momentum=0.9), like(torch.optim.SGD, momentum=0.9)),
    "nesterov": (sgd(momentum=0.9, nesterov=True), like(torch.optim.SGD, momentum=0.9, nesterov=True)),
    "adamw": (adam(lossScaling=128), like(torch.optim.AdamW, eps=1e-6)),
    "adam": (adam(decay=L2, beta1=0.8), like(torch.optim.Adam, betas=(0.8, 0.999), eps=1e-6)),
    "adam without bias": (adam("AdamNoBias"), lambda weights: Lamb(weights, 0.01, 0.1, None, False)),
    "adamax": (adam("AdaMax", L2, eps=1e-9), like(torch.optim.Adamax, eps=1e-9)),
    "lamb": (adam("Lamb", maxWeightNorm=3), lambda weights: Lamb(weights, 0.01, 0.1, 3, True)),
    "lamb without bias": (adam("LambNoBias"), lambda weights: Lamb(weights, 0.01, 0.1, 10, False)),
    "adagrad": (adaptive("AdaGrad"), like(torch.optim.Adagrad, eps=1e-6)),
    "rmsprop": (adaptive("RMSProp", momentum=0.5), like(torch.optim.RMSprop, eps=1e-6, momentum=0.5)),
    "centered": (adaptive("CenteredRMSProp"), like(torch.optim.RMSprop, eps=1e-6, centered=True)),
    "adadelta": (adaptive("AdaDelta", alpha=0.9, eps=0.01), like(torch.optim.Adadelta, eps=0.01)),
}


@pytest.mark.parametrize(("ours", "theirs"), ROWS.values(), ids=ROWS)
def test_each_mode_follows_its_formula(ours, theirs):
    model, reference, feed = Classifier(), Reference(), data(STEPS)
    session = model.training(ours, batches=STEPS)
    close(run(session, feed)[model.loss], reference.train(theirs(reference.weights.values()), feed))
    reference.check(session)


def test_dampening_applies_from_the_first_step():
    reference, feed = Reference(), data(STEPS)
    theirs = reference.sgd(0.01, momentum=0.9, dampening=0.3, weight_decay=0.1)
    for weight in reference.weights.values():
        theirs.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    session = Classifier().training(sgd(momentum=0.9, dampening=0.3), batches=STEPS)
    run(session, feed)
    reference.train(theirs, feed)
    reference.check(session)


def test_a_weight_can_have_values_of_its_own():
    ours, reference, feed = sgd(momentum=0.5), Reference(), data(STEPS)
    ours.insertSpecific("b1", {"learningRate": (0.2, True), "weightDecay": (0, True)})
    w1, b1, w2 = reference.weights.values()
    groups = [{"params": [w1, w2]}, {"params": [b1], "lr": 0.2, "weight_decay": 0}]
    session = Classifier().training(ours, batches=STEPS)
    run(session, feed)
    reference.train(torch.optim.SGD(groups, 0.01, momentum=0.5, weight_decay=0.1), feed)
    reference.check(session)


@pytest.mark.parametrize("groups", [[None], [["w1", "b1"], ["w2"]]])
def test_gradients_are_clipped_after_accumulation_and_unscaling(groups):
    reference, feed, clip = Reference(), data(STEPS, 2), popart.ClipNormSettings
    clips = [clip.clipWeights(names, 0.3) if names else clip.clipAllWeights(0.3) for names in groups]
    session = Classifier().training(popart.ConstSGD(0.1, 0, 32, clips), batches=STEPS, accumulation=2)
    run(session, feed)

    def clip_all():
        for names in groups:
            torch.nn.utils.clip_grad_norm_([reference.weights[name] for name in names or reference.weights], 0.3)

    reference.train(reference.sgd(), feed, before_step=clip_all)
    reference.check(session)


def test_values_change_between_runs_and_the_state_is_kept(backend):
    def ours(rate):
        return popart.Adam(values(False, learningRate=rate, lossScaling=1 / rate))

    reference, feed = Reference(), data(2)
    session, theirs = (
        Classifier().training(ours(0.1), batches=2),
        torch.optim.Adam(reference.weights.values(), eps=1e-6),
    )
    for rate in 0.02, 0.05, 0.001:
        session.updateOptimizerFromHost(ours(rate))
        theirs.param_groups[0]["lr"] = rate
        run(session, feed)
        reference.train(theirs, feed)
    reference.check(session)


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        (popart.ConstSGD(0.2), "constant but do not match"),
        (popart.SGD(values(False, learningRate=0.1)), "non constant"),
        (popart.Adam({}), "type SGD with new optimizer of type Adam"),
    ],
)
def test_a_refused_replacement_leaves_the_old_optimizer(new, complaint):
    session, reference, feed = Classifier().training(), Reference(), data(1)
    with pytest.raises(popart.popart_exception, match=complaint):
        session.updateOptimizerFromHost(new)
    run(session, feed)
    reference.train(reference.sgd(), feed)
    reference.check(session)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"defaultLearnRate": (0.1, True)}, "Did you mean 'defaultLearningRate'"),
        ({"defaultLearningRate": 0.1}, "must be a tuple"),
        (values(momentum=-1), "Negative momentum"),
        (values(learningRate=float("nan")), "learning rate"),
        (values(lossScaling=0), "Loss scaling"),
    ],
)
def test_bad_values_are_refused(given, complaint):
    with pytest.raises(popart.popart_exception, match=complaint):
        popart.SGD(given)


def half_product(gradient):
    """A model whose weight, a float16 vector of ones, has this gradient in every element."""
    builder = popart.Builder()
    builder.addInputTensor("FLOAT16", [64], "x")
    product = builder.aiOnnx.mul(["x", builder.addInitializedInputTensor(np.ones(64, np.float16), "w")])
    return builder, builder.aiGraphcore.l1loss([product], gradient, popart.ReductionType.Sum)


@pytest.mark.parametrize(("scale", "expected"), [(1, 1.0), (2**14, 0.75)])
def test_loss_scaling_saves_a_gradient_that_underflows(scale, expected):
    builder, loss = half_product(2**-13)
    session = start(builder, [loss], 1, loss, popart.ConstSGD(2**24, loss_scaling=scale))
    run(session, {"x": np.full(64, 2**-13, np.float16)})
    close(weights_of(session, ["w"])["w"], np.full(64, expected))


def test_automatic_loss_scaling_doubles_a_scale_that_has_room():
    builder, loss = half_product(0.5)
    settings, optimizer = popart.AutomaticLossScalingSettings(True), values(False, learningRate=2**-6, lossScaling=2)
    session = start(builder, ["finalLossScale"], 4, loss, popart.SGD(optimizer), automaticLossScalingSettings=settings)
    close(run(session, {"x": np.ones((4, 64), np.float16)})["finalLossScale"], [2, 4, 8, 16])
    close(weights_of(session, ["w"])["w"], np.full(64, 1 - 4 * 0.5 * 2**-6))


def test_optimizer_state_can_be_anchored():
    reference, feed, name = Reference(), data(1), popart.reservedAccl1Prefix() + "w2"
    reference.loss(feed["x"][0], feed["label"][0]).backward()
    close(run(Classifier().training(popart.Adam({}), [name]), feed)[name], 0.1 * reference.weights["w2"].grad)


def test_a_weight_that_the_loss_does_not_reach_is_left_alone():
    model = Classifier()
    model.builder.addInitializedInputTensor(floats(3), "spare")
    session = start(model.builder, [model.loss], 1, model.loss, popart.ConstSGD(0.1, weight_decay=0.5))
    run(session, data())
    close(weights_of(session, ["spare"])["spare"], floats(3))
