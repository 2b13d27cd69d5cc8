"""Mistakes with PopTorch's own ops, options and blocks, each with the type and the phrase that callers match on."""

import re

import pytest
import torch

import poptorch
from poptorch import Error, Options, OutputMode, Phase, Stage

X, START = torch.ones(2, 3), torch.tensor([1])
SCALING = "automaticLossScalingSettings."


def in_block(x, **place):
    with poptorch.Block(**place):
        return -x


def convolve_twice(x, context):
    with context:
        return [torch.conv1d(x, x[None]) for _ in range(2)]


def gather_last(x, indices):
    return poptorch.custom_op([x, indices], "FastGatherLastDim", "poptorch.custom_ops", 1, [x])


IN_A_MODEL = [
    (lambda x: poptorch.nop(1), Error, "nop must take a torch.tensor argument"),
    (lambda x: poptorch.ipu_print_tensor([x]), Error, "ipu print tensor must take a torch.tensor argument"),
    (lambda x: poptorch.set_available_memory([x], 0.5), Error, "only set available memory for torch.tensor values."),
    (lambda x: poptorch.for_loop(2, abs, x), ValueError, "for_loop takes inputs as a list, but got a Tensor"),
    (lambda x: poptorch.for_loop(2, abs, [1]), ValueError, "at index 0 is not torch.tensor"),
    (
        lambda x: poptorch.cond(START, abs, x, abs, x),
        ValueError,
        "cond takes then_inps as a list, but got a Tensor",
    ),
    (lambda x: poptorch.dynamic_slice([x], 0, START, 1, 1), Error, "dynamic_slice must take a torch.tensor input"),
    (lambda x: poptorch.dynamic_slice(x, 0, 1, 1, 1), Error, "Slice start argument to dynamic_slice must be a torch"),
    (lambda x: poptorch.dynamic_slice(x, 0, x[0, :1], 1, 1), Error, "Expected integer typed start tensor"),
    (lambda x: poptorch.dynamic_slice(x, 0, START, -1, 1), Error, "with the end less than the start"),
    (lambda x: poptorch.dynamic_slice(x, 0, START, 1, 0), Error, "Slicing step must be at least 1"),
    (lambda x: poptorch.dynamic_update(x, 1, 0, START, 1), Error, "Src argument to dynamic_update must be a torch"),
    (lambda x: poptorch.ctc_beam_search_decoder(x, [1]), Error, "lengths must be a torch.tensor argument"),
    (lambda x: poptorch.ctc_beam_search_decoder(x, START), Error, "Incorrect shape for first input to CTC beam"),
    (lambda x: poptorch.ctc_beam_search_decoder(x[:, None].int(), START), Error, "floating point data"),
    (lambda x: poptorch.fps([x], [0, 1]), Error, "`fps` must take a torch.tensor input"),
    (lambda x: poptorch.fps(x, [0, 1.5]), Error, "`ptr` must be a list of integers"),
    (lambda x: poptorch.nearest(x, [x]), Error, "`nearest` must take a torch.tensor `y` input"),
    (lambda x: poptorch.nearest(x, x[:0]), Error, "at least one point"),
    (lambda x: poptorch.custom_op(x[:1], "Relu", "ai.onnx", 6, [x]), Error, "must be a list of tensors"),
    (lambda x: poptorch.custom_op([x[0]], "LogSoftmax", "ai.onnx", 11, [x]), Error, "LogSoftmax axis, 1, is outside"),
    (lambda x: gather_last(x, START), Error, "Input and Index tensors do not have same rank"),
    (lambda x: gather_last(x, START[None]), Error, "Index tensor must have same dimensions as Input"),
    (lambda x: x & x, Error, "Bitwise-and operator supports only bool and integer types"),
    (lambda x: torch.bitwise_xor(x.int(), 1.5), Error, "Bitwise-xor operator supports only bool and integer types"),
    (lambda x: in_block(x), AssertionError, "SameAsIpu was selected but no IPU was specified for block 0"),
    (lambda x: in_block(x, ipu_id="1"), AssertionError, "ipu_id must be an integer"),
    (
        lambda x: convolve_twice(x, poptorch.MultiConv().availableMemoryProportions([0.5] * 3)),
        Error,
        "number of availableMemoryProportions parameter sets (3) does not match the number of input sets (2)",
    ),
]

IN_SETTINGS = [
    (lambda o: o._Popart.set("syntheticDataMode", 7), Error, "Value for SyntheticDataMode out of range"),
    (lambda o: o._Popart.set("enableStochasticRounding", "False"), Error, "Unknown string option"),
    (
        lambda o: o._Popart.set(SCALING + "enabled", True).set(SCALING + "binEdgeLocation", 3.0),
        Error,
        "Out of range value for 'binEdgeLocation'",
    ),
    (
        lambda o: o._Popart.set(SCALING + "updatePeriod", 0).set(SCALING + "enabled", True),
        Error,
        "Out of range value for 'updatePeriod'",
    ),
    (lambda o: o.anchorTensor("a", "b", "All"), AssertionError, "must be a poptorch.OutputMode"),
    (lambda o: o.outputMode(OutputMode.EveryN), AssertionError, "EveryN anchor must have output_return_period set"),
    (lambda o: o.toDict(), AssertionError, "An output mode must be picked before serialisation"),
    (lambda o: o.setAvailableMemoryProportion({0: 0.5}), AssertionError, "Invalid key: 0"),
    (lambda o: o.setAvailableMemoryProportion(0.5), AssertionError, "expected to be in a dictionary"),
    (lambda o: o.Precision.enableFloatingPointExceptions(1), AssertionError, "needs to be set to a bool"),
    (lambda o: o.Precision.runningStatisticsAlwaysFloat(1), ValueError, "needs to be set to a bool"),
    (lambda o: o.Precision.setPartialsType(torch.int), ValueError, "parameter to setPartialsType should be either"),
    (lambda o: poptorch.MultiConv().partialsTypes("half"), ValueError, "Expecting torch.float or torch.half"),
    (lambda o: poptorch.BeginBlock(1), Error, "module is not an instance of torch.nn.Module or function."),
    (lambda o: poptorch.optim.Adam([X], accum_type=torch.int), AssertionError, "Accumulation types must be either"),
    (
        lambda o: poptorch.DataLoader(
            o, X, 2, mode=poptorch.DataLoaderMode.AsyncRebatched, async_options={"rebatched_size": 2}
        ),
        AssertionError,
        "manually specify the rebatched_size in async_options",
    ),
    (lambda o: Stage(1), AssertionError, "Block IDs are supposed to be strings"),
    (lambda o: Phase(Stage("a"), "b"), AssertionError, "All arguments must either be block IDs (strings) or Stages"),
    (lambda o: Phase("a").ipus(0, 1), AssertionError, "Phase contains 1 stages but you provided 2 ipus"),
    (lambda o: poptorch.PipelinedExecution("a", poptorch.AutoStage.SameAsIpu), AssertionError, "one AutoStage alone"),
    (lambda o: poptorch.SerialPhasedExecution(), AssertionError, "There is currently no AutoStage for PhasedExecution"),
    (lambda o: poptorch.SerialPhasedExecution("a").phase(-1), AssertionError, "Phases are identified by positive"),
]


@pytest.mark.parametrize(("forward", "kind", "phrase"), IN_A_MODEL, ids=[phrase[:40] for *_, phrase in IN_A_MODEL])
def test_a_mistake_in_a_model(forward, kind, phrase):
    with pytest.raises(kind, match=re.escape(phrase)):
        poptorch.inferenceModel(forward)(X)


@pytest.mark.parametrize(("setting", "kind", "phrase"), IN_SETTINGS, ids=[phrase[:40] for *_, phrase in IN_SETTINGS])
def test_a_mistake_in_the_settings(setting, kind, phrase):
    with pytest.raises(kind, match=re.escape(phrase)):
        setting(Options())
