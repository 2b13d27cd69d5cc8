"""Blocks, stages and phases are checked as on an IPU, and change no number."""

import pickle

import pytest
import torch
from poptorch_models import assert_same_state, batch, options, sgd, train_eagerly, twins

import poptorch
from poptorch import BeginBlock, Block, Stage


def in_two_blocks(second_ipu=1):
    model, twin = twins()
    BeginBlock(model.layers[0], "first", 0)
    BeginBlock(model.layers[2], "second", second_ipu)
    return model, twin


@pytest.mark.parametrize(
    "strategy",
    [
        poptorch.PipelinedExecution(),
        poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement),
        poptorch.ShardedExecution("first", Stage("second").ipu(1)),
        poptorch.SerialPhasedExecution(["first"], ["second"]),
        poptorch.ParallelPhasedExecution(poptorch.Phase("first"), [Stage("second")]),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_every_strategy_trains_as_eager_does(strategy):
    (model, twin), data = in_two_blocks(), batch(6)
    poptorch.trainingModel(model, options(accumulation=3).setExecutionStrategy(strategy))(*data)
    train_eagerly(twin, sgd(twin), data, parts=3)
    assert_same_state(model, twin)


@pytest.mark.parametrize(
    ("ipu", "strategy", "kind", "phrase"),
    [
        (1, poptorch.PipelinedExecution(), poptorch.Error, r"number of pipeline stages \(3\)"),
        (2, poptorch.ShardedExecution(), poptorch.Error, "autoRoundNumIPUs"),
        (None, poptorch.ShardedExecution(), AssertionError, "No IPU was specified"),
        (1, poptorch.ShardedExecution("first", "secnod"), AssertionError, "Unknown Block 'second'"),
        (0, poptorch.ParallelPhasedExecution("first", "second"), poptorch.Error, "odd phases on odd"),
    ],
)
def test_placements_that_an_ipu_refuses(ipu, strategy, kind, phrase):
    with pytest.raises(kind, match=phrase):
        poptorch.trainingModel(in_two_blocks(ipu)[0], options().setExecutionStrategy(strategy))(*batch())


def test_context_managers_and_decorators():
    double = poptorch.BlockFunction(ipu_id=1)(lambda x: x * 2)

    def forward(x, stray=False):
        Block.useAutoId()
        with Block(ipu_id=0):
            x = x + 1
        return double(x) + 1 if stray else double(x)

    x = torch.arange(2.0)
    assert poptorch.inferenceModel(forward, options(2))(x).tolist() == forward(x).tolist() == [2, 4]
    with pytest.raises(poptorch.Error, match=r"deviceIterations must be .* \(2\)"):
        poptorch.inferenceModel(forward)(x)
    with pytest.raises(poptorch.Error, match="No active Block.*test_poptorch_blocks.py"):
        poptorch.inferenceModel(forward, options(2))(x, True)


def test_blocks_are_shown_saved_and_removed():
    model = pickle.loads(pickle.dumps(in_two_blocks()[0]))
    assert "BeginBlock(user_id=second, ipu_id=1) Linear(" in poptorch.module_repr(model)
    with pytest.raises(poptorch.Error, match="already been assigned"):
        BeginBlock(model.layers[0])
    poptorch.removeBlocks(model)
    assert poptorch.module_repr(model) == repr(model)
