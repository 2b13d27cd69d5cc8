"""Loops, branches, state and collectives within one program, with each pass switched off in turn."""

import copy
import json
import re

import numpy as np
import onnx
import onnxruntime
import popart_models
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from poptorch_models import Apply, assert_same_state, options
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import abele
import poptorch
from abele import backends
from abele.backends.interface import Options
from abele.errors import AbeleError
from abele.ir import TensorSpec
from abele.ir.check import Malformed, check_program
from abele.ir.program import Program, Run, Work
from abele.passes.pipeline import OPTIONAL

ROWS = 300


def native(model, **more):
    return abele.configure(model, backend="native", **more)


def outside(model):
    return [departure.name for departure in abele.report(model).outside_native]


def everything(m, x, at):
    """A loop within a branch within a loop, a checkpoint, batch norm, and rows written to a cache."""

    def trip(h):
        inner = lambda h: poptorch.for_loop(2, lambda g: m.inner(g).tanh(), [h])[0]  # noqa: E731
        return poptorch.cond(h.sum() > 0, inner, [h], lambda h: h.sin() * m.gain, [h])[0] + x

    h = poptorch.for_loop(3, trip, [poptorch.recomputationCheckpoint(m.norm(m.first(x)).relu())])[0]
    m.cache.index_copy_(0, at, h.detach())
    out = m.inner(h * m.gain) * m.frozen.exp() + m.cache.mean(0)
    return out, F.mse_loss(out, x)


def make_everything():
    layers = {"first": nn.Linear(8, 8, bias=False), "inner": nn.Linear(8, 8), "norm": nn.BatchNorm1d(8)}
    tensors = {"gain": nn.Parameter(torch.ones(8)), "frozen": nn.Buffer(torch.rand(8))}
    return Apply(everything, cache=nn.Buffer(torch.zeros(ROWS, 8)), **layers, **tensors)


SWITCHES = (*OPTIONAL, "fuse")


@pytest.mark.parametrize("off", [(), *([name] for name in SWITCHES), SWITCHES], ids=" ".join)
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_values_are_eagers_with_any_pass_off(off, accumulation, backend):
    model = make_everything()
    twin, settings = copy.deepcopy(model), options(2, accumulation).outputMode(poptorch.OutputMode.Sum)
    ours, theirs = (torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9) for module in (model, twin))
    trainer = abele.configure(poptorch.trainingModel(model, settings, ours), passes_off=off)
    for _ in range(2):
        x, at, results = torch.randn(8 * accumulation, 8), torch.randperm(ROWS)[: 8 * accumulation], []
        for index, batch in enumerate(zip(x.split(4), at.split(4), strict=True), 1):
            results.append(twin(*batch))
            (results[-1][1] / accumulation).backward()
            if index % accumulation == 0:
                theirs.step(), theirs.zero_grad()
        assert_close(trainer(x, at), tuple(map(sum, zip(*results, strict=True))), atol=1e-4, rtol=1e-4)
    assert_same_state(model, twin, atol=1e-4, rtol=1e-4)
    assert abele.report(trainer).backend == backend and (off or not outside(trainer))
    assert abele.stages(trainer).keys().isdisjoint(off)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_loop_with_shared_kernels_beside_one_without(threads):
    def forward(m, x):
        x = poptorch.for_loop(3, lambda h: m.wide(h).tanh(), [x])[0]
        return m.wide(x) + poptorch.for_loop(600, lambda h: h.cos(), [x[0, :2]])[0].sum()

    model, x = Apply(forward, wide=nn.Linear(200, 200)), torch.randn(120, 200)
    run = native(poptorch.inferenceModel(model, options(2)), threads=threads)
    assert_close(run(x), torch.cat([model(part) for part in x.chunk(2)]))
    nn.init.normal_(model.wide.weight, std=0.05)
    run.copyWeightsToDevice()
    assert_close(run(x), torch.cat([model(part) for part in x.chunk(2)]))


def test_the_code_of_a_loop_does_not_grow_with_its_trips():
    def kernels(trips):
        forward = lambda m, x: F.mse_loss(poptorch.for_loop(trips, lambda h: m.fc(h).tanh() + x, [x])[0], x)  # noqa: E731
        trainer = native(poptorch.trainingModel(Apply(forward, fc=nn.Linear(8, 8))))
        trainer(torch.randn(2, 8))
        assert not outside(trainer)
        return abele.stages(trainer)["step: schedule"].count("\n")

    assert kernels(2) == kernels(2000)


def test_carried_values_that_change_places_or_stay():
    def forward(a, b, c):
        return poptorch.for_loop(5, lambda a, b, c, d: (b, a + b, c, d.t()), [a, b, c, c * 1])

    inputs = torch.randn(3).half(), torch.randn(3).half(), torch.arange(9).view(3, 3).int()
    assert_close(native(poptorch.inferenceModel(forward))(*inputs), forward(*inputs))


def test_a_call_to_torch_within_a_loop(backend):
    def forward(x):
        return poptorch.for_loop(4, lambda h: h.lgamma().flip(0) + torch.arange(5), [x])[0]

    x = torch.randn(5)
    assert_close(poptorch.inferenceModel(forward)(x), forward(x))


WRITES = {
    "index_copy": lambda cache, at, x: cache.index_copy_(1, at, x.expand(2, -1, -1)),
    "index_add": lambda cache, at, x: cache.index_add_(1, at, x.expand(2, -1, -1)),
    "assignment": lambda cache, at, x: cache.__setitem__((slice(None), at), x),
    "through a view": lambda cache, at, x: cache[1].index_copy_(0, at, x),
    "through two views": lambda cache, at, x: (cache[0].index_copy_(0, at, x), cache[1].index_copy_(0, at, -x)),
    "scatter": lambda cache, at, x: cache[0].scatter_(0, at[:, None].expand(-1, 8), x),
    "fixed row": lambda cache, at, x: cache[:, 7].copy_(x[0] * cache[0].index_select(0, at)[0]),
    "from itself": lambda cache, at, x: cache.index_copy_(1, at, cache[:, :2].flip(1) + x),
}


def cached(write, dtype=torch.float32):
    def forward(m, at, x, later):
        before = m.cache[:, :4] * 2
        write(m.cache, at, x)
        return before + m.cache.index_select(1, later).sum(1, keepdim=True)

    return Apply(forward, cache=nn.Buffer(torch.randn(2, ROWS, 8).to(dtype)))


@pytest.mark.parametrize("kind", WRITES)
def test_a_row_is_written_in_place_and_put_back_on_an_error(kind, backend):
    model = cached(WRITES[kind])
    twin, run, x = copy.deepcopy(model), poptorch.inferenceModel(model), torch.randn(2, 8)
    for at, later in [([1, 0], [0, 7]), ([2, ROWS], [0, 1]), ([3, 2], [ROWS, 1]), ([1, 9], [9, 3])]:
        inputs = torch.tensor(at), x, torch.tensor(later)
        if ROWS in (*at, *later):
            with pytest.raises((IndexError, RuntimeError), match="out of"):
                run(*inputs)
        else:
            assert_close(run(*inputs), twin(*inputs))
        run.copyWeightsToHost()
        assert_same_state(model, twin)
    stages = abele.stages(run)
    assert "own=True" in stages["in_place"]
    if backend == "native":
        sizes = re.findall(r"loops \[([\d, ]*)\]", stages["step: schedule"])
        assert max(np.prod(json.loads(f"[{size}]")) for size in sizes) < ROWS


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32])
@pytest.mark.parametrize("kind", ["index_copy", "index_add", "through a view"])
def test_rows_of_other_dtypes(kind, dtype):
    model = cached(WRITES[kind], dtype)
    twin, run = copy.deepcopy(model), native(poptorch.inferenceModel(model))
    for at in ([1, 0], [0, 5]):
        inputs = torch.tensor(at), (torch.randn(2, 8) * 4).to(dtype), torch.tensor(at)
        assert_close(run(*inputs), twin(*inputs), check_dtype=False)


STEPS = [
    lambda cache, kept, at: cache.index_copy_(0, at, kept[-1][:2] + 1),
    lambda cache, kept, at: cache[100:].index_add_(0, at, kept[-1][:2] * 0.5),
    lambda cache, kept, at: cache[1].fill_(3),
    lambda cache, kept, at: kept.append(cache[:3]),
    lambda cache, kept, at: kept.append(cache[:3].clone()),
    lambda cache, kept, at: kept.append(cache[:3] * 2),
    lambda cache, kept, at: kept.append(cache.t()[:, :3].t().contiguous()),
    lambda cache, kept, at: kept.append(cache[torch.cat([at, at[:1]])]),
]


@settings(max_examples=20)
@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=7), st.sampled_from(["replay", "native"]), st.booleans())
def test_any_mix_of_reads_and_writes_of_a_cache(steps, backend, in_a_loop):
    def forward(m, at):
        def once(total):
            kept = [total]
            for step in steps:
                step(m.cache, kept, at)
            return sum(kept) / 2

        return poptorch.for_loop(2, once, [torch.ones(3, 8)])[0] if in_a_loop else once(torch.ones(3, 8))

    model = Apply(forward, cache=nn.Buffer(torch.randn(ROWS, 8)))
    twin, run = copy.deepcopy(model), abele.configure(poptorch.inferenceModel(model), backend=backend)
    for at in torch.tensor([[1, 0], [2, 1]]):
        assert_close(run(at), twin(at))
    run.copyWeightsToHost()
    assert_same_state(model, twin)


def test_a_loop_that_updates_a_buffer_in_inference_is_compiled(backend):
    def forward(m, x):
        def trip(h, at):
            m.cache.index_copy_(0, at, h := m.fc(h).tanh())
            return h, at + 1

        return poptorch.for_loop(5, trip, [x, torch.zeros(1, dtype=torch.long)])[0] + m.cache.sum(0)

    model, x = Apply(forward, fc=nn.Linear(8, 8), cache=nn.Buffer(torch.zeros(ROWS, 8))), torch.randn(1, 8)
    run = poptorch.inferenceModel(model)
    assert_close(run(x), copy.deepcopy(model)(x))
    assert abele.report(run).backend == backend and "owned=[2]" in abele.stages(run)["in_place"]


def all_reduce(x):
    return poptorch.custom_op([x], "ReplicatedAllReduce", "ai.graphcore", 1, [x])[0]


@pytest.mark.parametrize("replicas", [2, 4])
def test_collectives_in_loops_and_branches_need_no_python(replicas, backend):
    def forward(x):
        trip = lambda h: poptorch.cond(all_reduce(h).sum() > 0, all_reduce, [h], torch.neg, [h])[0] / 2 + x  # noqa: E731
        return poptorch.for_loop(3, trip, [x])[0]

    x = h = torch.randn(replicas, 3)
    for _ in range(3):
        h = (h.sum(0).expand_as(h) if h.sum() > 0 else -h) / 2 + x
    run = poptorch.inferenceModel(forward, options(replicas=replicas))
    assert_close(run(x), h)
    assert not outside(run)


def test_replicas_that_part_ways_before_a_collective(backend):
    run = poptorch.inferenceModel(lambda x: poptorch.cond(x > 0, all_reduce, [x], torch.neg, [x]), options(replicas=2))
    with pytest.raises((poptorch.Error, RuntimeError), match="Some replicas reached"):
        run(torch.tensor([1.0, -1.0]))


def test_a_host_call_a_print_and_an_anchor_leave_the_loop_native(capfd):
    seen = []
    host = poptorch.CPU(lambda x: seen.append(x.item()) or x + 1, "host")

    def forward(m, x):
        y = host(x)  # the host call
        return F.mse_loss(poptorch.ipu_print_tensor(y, "y") * m.w, x)

    settings = options(2, replicas=2).anchorTensor("w", "UpdatedVar___w", poptorch.OutputMode.All)
    model = Apply(forward, w=nn.Parameter(torch.ones(1)))
    trainer = native(poptorch.trainingModel(model, settings, torch.optim.SGD(model.parameters(), lr=0.1)))
    trainer(torch.arange(4.0))
    assert seen[-4:] == [0, 1, 2, 3] and capfd.readouterr().err.count("y: ") == 4
    assert_close(trainer.getAnchoredTensor("w")[[1, 3]], torch.stack([torch.tensor(0.7), model.w[0]]))
    first, second = sorted(abele.report(trainer).outside_native, key=lambda departure: departure.name)
    assert (first.name, second.name) == ("abele.call_host", "abele.print_values")
    assert first.line == f"{__file__}:{forward.__code__.co_firstlineno + 1}" and 0 < first.share < 1


def test_the_report_says_why_an_op_is_left_to_torch():
    run = native(poptorch.inferenceModel(lambda x: (torch.linalg.inv(x), torch.fft.fft(x).abs())))
    run(torch.eye(3))
    reasons = {departure.name: departure.reason for departure in abele.report(run).outside_native}
    assert "no lowering rule" in reasons["aten.linalg_inv_ex.default"] and "complex64" in reasons["aten.abs.default"]
    assert "Outside native code" in str(abele.report(run))


def test_a_profile_has_each_kernel_with_its_line_and_rate(tmp_path, monkeypatch):
    def forward(m, x):
        return poptorch.for_loop(5000, lambda h: m.fc(h).tanh(), [x])[0].lgamma()

    monkeypatch.setenv("ABELE_BACKEND", "replay")
    model, x = Apply(forward, fc=nn.Linear(16, 16)), torch.randn(4, 16)
    run = poptorch.inferenceModel(model)
    profile = abele.profile(run, x)
    assert_close(profile.result, model(x))
    (product,) = [kernel for kernel in profile.kernels if kernel.flops]
    assert (product.flops, product.runs) == (2 * 4 * 16 * 16, 5000) and product.line.startswith(__file__)
    assert all(text in str(profile) for text in ("GFLOP/s", "GB/s", "aten.lgamma"))
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == sum(kernel.runs for kernel in profile.kernels)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in zip(events, events[1:], strict=False))
    assert abele.report(run).backend == "replay"


def test_settings_belong_to_one_model_and_may_change(monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    threads, seen, x = torch.get_num_threads(), [], torch.ones(1)
    count = poptorch.CPU(lambda x: seen.append(torch.get_num_threads()) or x, "count")
    one, other = (poptorch.inferenceModel(lambda x: count(x) + 1) for _ in range(2))
    abele.configure(one, backend="native", device="cpu", threads=3)
    assert one(x) == 2 and seen[-1] == 3 and other(x) == 2 and seen[-1] == threads == torch.get_num_threads()
    assert [abele.report(model).backend for model in (one, other)] == ["native", "replay"]
    assert abele.configure(one, backend="replay")(x) == 2 and seen[-1] == 3 and abele.report(one).backend == "replay"
    bad = {"backend": "fast", "device": "ipu", "threads": 0, "passes_off": ["update"]}
    for name, value in bad.items():
        with pytest.raises(AbeleError, match="fast|ipu|threads|no pass 'update'"):
            abele.configure(one, **{name: value})


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
@pytest.mark.parametrize("steps", [3, 70])
def test_recurrent_onnx_ops_are_native_loops(op, gates, steps):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 14]> g (float[{steps}, 2, 4] x) => (float[{steps}, 1, 2, 5] y)'
        f"{{ y = {op} <hidden_size = 5> (x, w, r) }}"
    )
    for name, width in (("w", 4), ("r", 5)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(popart_models.floats(1, gates * 5, width), name))
    feed = {"x": popart_models.floats(steps, 2, 4)}
    session = native(popart_models.start(model.SerializeToString(), ["y"]))
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    np.testing.assert_allclose(popart_models.run(session, feed)["y"], expected, atol=1e-4)
    assert not outside(session) and "= repeat" in abele.stages(session)["step: schedule"]


def test_the_checker_refuses_a_malformed_program():
    from tracing import record

    routine, x = record(torch.neg, torch.ones(2)), TensorSpec((2,), torch.float32)
    check_program(Program([Run(routine)], {"x0": x}))
    cases = {
        "read before": ({}, ()),
        "is used as": ({"x0": x._replace(dtype=torch.int32)}, ()),
        "frozen": ({"x0": x, "y0": x}, ["y0"]),
    }
    for phrase, (state, frozen) in cases.items():
        with pytest.raises(Malformed, match=phrase):
            check_program(Program([Run(routine)], state, frozen=frozenset(frozen)))


@pytest.mark.parametrize("choose", [backends.replaying, backends.compiling])
def test_a_program_is_compiled_once_and_bound_to_any_state(choose):
    from tracing import record

    specs = dict.fromkeys(("x0", "y0"), TensorSpec((2,), torch.float32))
    program = Program([Run(record(torch.neg, torch.ones(2))), Work("note", "seen", ["y0"])], specs)
    compiled, seen = choose(torch.device("cpu")).compile(program, Options()), [[], []]
    states = [{"x0": torch.full((2,), value), "y0": torch.zeros(2)} for value in (1.0, 2.0)]
    hosts = [{"seen": lambda slots, *_, own=own: own.append(slots["y0"].tolist())} for own in seen]
    for executable in list(map(compiled.bind, states, hosts)):
        executable.run({})
    assert seen == [[[-1, -1]], [[-2, -2]]]
    with pytest.raises(AbeleError, match=r"x0 must be a contiguous tensor of float32\[2\]"):
        compiled.bind(states[0] | {"x0": torch.ones(3)}, hosts[0])
