"""Weights that differ between groups of replicas, and the gradients of collectives."""

import numpy as np
import pytest
from popart_models import close, floats, run, start, weights_of

import popart

PAIRS = popart.CommGroup(popart.CommGroupType.Consecutive, 2)
RUNNING, POST = popart.MeanReductionStrategy.Running, popart.MeanReductionStrategy.Post


def summed_product(builder, *factors):
    return builder.aiGraphcore.identityloss([builder.aiOnnx.mul(list(factors))], popart.ReductionType.Sum)


def stepped(x, clips=(), **options):
    """How far one update moves the weight of each pair of replicas, where each replica's gradient is its input."""
    builder = popart.Builder()
    builder.addInputTensor("FLOAT", [3], "x")
    builder.addInitializedInputTensor(np.zeros((2, 3), np.float32), popart.VariableSettings(PAIRS), "w")
    loss = summed_product(builder, "x", "w")
    session = start(builder, [loss], 1, loss, popart.ConstSGD(1.0, clip_norm_settings=clips), replicas=4, **options)
    run(session, {"x": x})
    weights = {"w": np.empty((2, 3), np.float32)}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(weights))
    return -weights["w"]


@pytest.mark.parametrize(("strategy", "divisor"), [(RUNNING, 2), (POST, 4)])
def test_a_running_mean_is_over_the_weights_own_group(strategy, divisor):
    x, mean = floats(4, 3), popart.ReductionType.Mean
    step = stepped(
        x, accumulationAndReplicationReductionType=mean, meanAccumulationAndReplicationReductionStrategy=strategy
    )
    close(step, x.reshape(2, 2, 3).sum(1) / divisor)


def test_each_group_is_clipped_alone():
    x = floats(4, 3)
    sums = x.reshape(2, 2, 3).sum(1)
    step = stepped(x, [popart.ClipNormSettings.clipAllWeights(0.1)])
    close(step, 0.1 * sums / np.linalg.norm(sums, axis=1, keepdims=True))


def test_the_gradient_of_a_local_scatter_is_gathered():
    builder, x = popart.Builder(), floats(2, 2)
    builder.addInputTensor("FLOAT", [2], "x")
    builder.addInitializedInputTensor(np.zeros(4, np.float32), "w")
    share = builder.aiGraphcore.replicatedreducescatter(["w"], popart.CollectiveOperator.Local)
    loss = summed_product(builder, "x", share)
    session = start(builder, ["Gradient___w"], 1, loss, popart.ConstSGD(1.0), replicas=2)
    close(run(session, {"x": x})["Gradient___w"], np.stack([x.ravel()] * 2))
    close(weights_of(session, ["w"])["w"], -2 * x.ravel())
