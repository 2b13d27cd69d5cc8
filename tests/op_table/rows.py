"""Works out one op's row of the table: every dtype, values and gradients, on both backends."""

import contextlib
import os
import warnings

import torch
from op_table import batches
from op_table.cases import Case
from op_table.judge import fault_in
from op_table.samples import OPS, USUAL_CAP, is_elementwise, samples_of
from op_table.table import COLUMNS, LETTERS, Row

#: Which of two zeros these give is not specified, and differs among eager PyTorch's own kernels.
_EITHER_ZERO = ("clamp", "max", "min", "fmax", "fmin", "nn.functional.softshrink")


def names():
    return sorted(OPS)


def row_of(name):
    warnings.simplefilter("ignore")
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    start, row = sum(os.times()[:4]), Row()
    cases = cases_of(OPS[name], int(os.environ.get("OP_TABLE_SAMPLES", USUAL_CAP)))
    row.samples, row.cases = len({id(case.sample) for case in cases}), len(cases)
    if cases and _check(cases, row):
        # Something raises or runs as Python. Replay finds out cheaply what, and the rest still share one compile.
        traced = [case for case in cases if _traces(case, row)]
        _check_or_split(traced, row)
    row.seconds = sum(os.times()[:4]) - start
    return row


def cases_of(op, cap):
    cases = []
    for column in COLUMNS:
        dtype = getattr(torch, column)
        for sample in samples_of(op, dtype, cap) if dtype in op.supported_dtypes("cpu") else ():
            trained = any(tensor.requires_grad for tensor in sample.tensors)
            for kind in ("value", "gradient")[: 1 + trained]:
                # A call that eager PyTorch refuses has no right answer.
                with contextlib.suppress(RuntimeError, ValueError, TypeError, IndexError):
                    cases.append(Case(op, dtype, sample, kind))
    return cases


def _column(case):
    return str(case.dtype).removeprefix("torch.")


def _fault(row, case, backend, text):
    row.faults.append(f"{_column(case)} {case.kind} on {backend}, {case.sample.name} {case.sample.arguments}: {text}")


def _judge(row, case, outcome, replayed=None):
    signed = case.kind == "value" and is_elementwise(case.op) and not case.op.name.startswith(_EITHER_ZERO)
    text = fault_in(case, outcome.results, signed_zeros=signed)
    if not text and case.arbitrary and replayed:
        text = fault_in(case, outcome.results, replayed.results)
    if text:
        _fault(row, case, "native" if replayed else outcome.ran_as, text)
    if case.sample.usual and outcome.ran_as in LETTERS:
        row.classes.setdefault((_column(case), case.kind), set()).add(LETTERS[outcome.ran_as])
        row.reasons |= {outcome.reason} if outcome.ran_as != "native" else set()


def _check(cases, row):
    """Run the cases together on both backends and judge them, or else say what stood in the way."""
    try:
        replayed = batches.run(cases, "replay")
        if replayed[0].ran_as == "python":
            return "runs as Python"
        compiled = batches.run(cases, "native")
    except Exception as error:
        return f"raises {error!r}"
    for case, replay, native in zip(cases, replayed, compiled, strict=True):
        _judge(row, case, replay)
        _judge(row, case, native, replay)
    return None


def _traces(case, row):
    """Whether the case can be replayed. If it cannot, it has been judged."""
    try:
        (outcome,) = batches.run([case], "replay")
    except Exception as error:
        _fault(row, case, "replay", f"raises {error!r}")
        return False
    if outcome.ran_as == "python":
        _judge(row, case, outcome)
    return outcome.ran_as != "python"


def _check_or_split(cases, row):
    obstacle = cases and _check(cases, row)
    if obstacle and len(cases) == 1:
        _fault(row, cases[0], "native", obstacle)
    elif obstacle:
        _check_or_split(cases[: len(cases) // 2], row)
        _check_or_split(cases[len(cases) // 2 :], row)
