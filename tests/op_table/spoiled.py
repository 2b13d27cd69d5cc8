"""Spoils eager's own results, to show that the judge can fail."""

import torch
from op_table.judge import fault_in
from op_table.rows import cases_of
from op_table.samples import OPS, USUAL_CAP


def verdicts(name):
    """For each way of spoiling the last float32 result or gradient of each case, whether the judge noticed."""
    ways = {
        "nothing": lambda x: x,
        "a part in ten thousand": lambda x: x * 1.0001,
        "rounded to bfloat16": lambda x: x.bfloat16().float(),
        "one NaN": lambda x: x.flatten().index_fill(0, x.abs().argmax(), torch.nan).view(x.shape),
        "another dtype": lambda x: x.double(),
    }
    noticed = {way: [] for way in ways}
    for case in cases_of(OPS[name], USUAL_CAP):
        last = len(case.expected) - len(case.tensors) - 1
        if case.dtype == torch.float32 and not case.sample.extreme and case.expected[last].unique().numel() > 2:
            for way, spoil in ways.items():
                results = [spoil(x) if position == last else x for position, x in enumerate(case.expected)]
                noticed[way].append(bool(fault_in(case, results)))
    return noticed
