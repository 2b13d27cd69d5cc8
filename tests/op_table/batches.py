"""Runs many cases as one `poptorch` model, so that they share a trace and a compile."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from gpu.fake_device import check_routine
from op_table.cases import copy_of, memory_of

import abele
import poptorch


@dataclass
class Outcome:
    #: Laid out as `Case.expected` is.
    results: list
    #: "python", "replay", "native", or "calls" for native code that calls torch's kernels.
    ran_as: str
    #: Why it ran as Python, or which kernels it calls.
    reason: str


class _Argument:
    """A model's inputs are dense, not empty, and never float64. So it gets a tensor's memory, and views it inside."""

    def __init__(self, tensor, afterwards):
        self.tensor, self.shape, self.dtype = copy_of(tensor), tensor.shape, tensor.dtype
        self.sent = self.layout = None
        self.sparse = tensor.layout != torch.strided
        if not self.sparse and tensor.numel():
            if not tensor.is_contiguous() or tensor.nbytes != tensor.untyped_storage().nbytes():
                self.layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            self.sent = memory_of(self.tensor) if self.layout else self.tensor
        self.as_bits = self.sent is not None and self.dtype == torch.float64
        self.bits_change = self.as_bits and not torch.allclose(tensor, afterwards, 0, 0, equal_nan=True)
        self.sent = self.sent.view(torch.int64) if self.as_bits else self.sent

    def unpack(self, sent):
        """The tensor, and the memory that holds it."""
        if sent is None:
            return self.tensor if self.sparse else torch.zeros(self.shape, dtype=self.dtype), None
        memory = sent.view(self.dtype).clone() if self.as_bits else sent
        return memory.as_strided(*self.layout) if self.layout else memory, memory


def _to_output(tensor, wide):
    """A model narrows 64-bit results, so those that need all their bits come back in two halves."""
    if not wide or tensor.dtype not in (torch.float64, torch.int64):
        return tensor.dtype, [tensor]
    bits = tensor.view(torch.int64) if tensor.is_floating_point() else tensor
    return tensor.dtype, [(bits // 2**32).int(), bits.int()]


def _from_output(dtype, parts):
    if len(parts) == 1:
        return parts[0].to(dtype) if dtype.itemsize == 8 else parts[0]
    return (parts[0].long() * 2**32 + parts[1].long() % 2**32).view(dtype)


def _is_wide(tensor):
    return tensor.dtype == torch.float64 or (tensor.dtype == torch.int64 and not torch.equal(tensor, tensor.int()))


def _model_of(cases, arguments):
    wide = [any(map(_is_wide, case.expected)) for case in cases]

    def call(case, own, inputs, wide):
        unpacked = [argument.unpack(sent) for argument, sent in zip(own, inputs, strict=True)]
        results = case([tensor for tensor, _ in unpacked])
        for argument, sent, (_, memory) in zip(own, inputs, unpacked, strict=True):
            if argument.bits_change:
                sent.copy_(memory.view(torch.int64))
        return [_to_output(result, wide) for result in results]

    # Only a training model drops anything. The others are spared its rule that there be just one loss.
    training = "dropout" in cases[0].op.name

    class Batch(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def forward(self, inputs):
            results = list(map(call, cases, arguments, inputs, wide))
            if training:
                poptorch.identity_loss(self.weight, "sum")
            return results

    return (poptorch.trainingModel if training else poptorch.inferenceModel)(Batch(), poptorch.Options().randomSeed(0))


def run(cases, backend):
    os.environ["ABELE_BACKEND"] = backend
    arguments = [list(map(_Argument, case.tensors, case.expected[-len(case.tensors) :])) for case in cases]
    model = _model_of(cases, arguments)
    outputs = model([[argument.sent for argument in own] for own in arguments])
    report = abele.report(model)
    if report.backend == "replay":
        check_routine(model._abele_engine().step.routine)
    called = _calls_behind_results(model) if report.backend == "native" else {}
    outcomes, start = [], 0
    for own, given in zip(outputs, arguments, strict=True):
        end = start + sum(len(parts) for _, parts in own)
        results = [*(_from_output(*output) for output in own), *(argument.tensor.to_dense() for argument in given)]
        calls = ", ".join(sorted({call for position in range(start, end) for call in called.get(position, ())}))
        outcomes.append(Outcome(results, "calls" if calls else report.backend, calls or report.reason))
        start = end
    model.destroy()
    return outcomes


def _calls_behind_results(model):
    """By a result's position, the calls to torch's kernels that have a part in it, read from the model's schedule."""
    (schedule,) = (text for name, text in abele.stages(model).items() if name.endswith("schedule"))
    behind = defaultdict(set)
    for line in schedule.splitlines():
        writes, action, reads = re.fullmatch(r"(?:once: )?(.*?) = (.*) \((.*)\)", line).groups()
        calls = {action} if action.startswith("call") else set()
        calls.update(*(behind[name] for name in reads.split(", ") if name))
        for name in writes.split(", "):
            behind[name] |= calls
    return {int(name.rpartition("/")[2]): calls for name, calls in behind.items() if name.startswith("output/result/")}
