"""The ways into and out of a trace."""

import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import fx

from abele.collector import collector_paused
from abele.errors import Untraceable
from abele.ir import RANDOM_KEY, Routine, TensorSpec, interpret
from abele.ir.routine import call
from abele.ir.trees import Args, Kwargs
from abele.torch_compat.autograd import no_anomaly_detection
from abele.torch_compat.fake import fake_tensors, reads_memory
from abele.torch_compat.generator import start_marked_stream
from abele.torch_compat.kernel_choice import generic_kernels
from abele.torch_compat.modes import active_modes, no_modes
from abele.trace.attention import AttentionAsOneOp
from abele.trace.escapes import Surroundings, make_real, on_another_thread
from abele.trace.guards import guards_first
from abele.trace.interrupts import holding_interrupts
from abele.trace.lines import user_line
from abele.trace.placement import HOST, placed
from abele.trace.random import GENERATOR_LOCK
from abele.trace.recorder import Recorder

Tensors = dict[str, torch.Tensor]


def current_recorder() -> Recorder | None:
    return next((mode for mode in active_modes() if isinstance(mode, Recorder)), None)


def is_tracing() -> bool:
    return current_recorder() is not None


def untraced() -> AbstractContextManager[object]:
    """Inside, tensors are real and nothing is recorded."""
    return no_modes()


def constant_value(tensor: torch.Tensor) -> torch.Tensor | None:
    """The real value of `tensor`, unless a trace is running and it can differ from one run to the next."""
    recorder = current_recorder()
    return recorder.value(tensor) if recorder else tensor


@contextmanager
def _portable_ops() -> Iterator[None]:
    """Keep torch from choosing ops that belong to one kernel library, and fix the sites of random ops."""
    with GENERATOR_LOCK, generic_kernels(), AttentionAsOneOp(), torch.random.fork_rng(devices=[]):
        start_marked_stream()
        with torch.autograd.set_multithreading_enabled(False), no_anomaly_detection():
            yield


@holding_interrupts()
@collector_paused()
def trace(
    function: Callable[[Tensors], Mapping[str, torch.Tensor]],
    reads: Mapping[str, TensorSpec],
    name: str = "step",
    device: torch.device | str = "cpu",
    surroundings: Surroundings | None = None,
) -> Routine:
    """Run `function` once on tensors without values, and record how its results follow from `reads`.

    A read slot that it changes in place is written too, and real tensors that it meets become constants. Any tensor
    that it leaves behind becomes real. With `surroundings`, the routine writes those too. The function sees the CPU
    whatever the `device`, on which the routine is then placed.
    """
    recorder = Recorder(HOST, surroundings or Surroundings())
    with no_modes(), _portable_ops(), torch.inference_mode(False):
        try:
            with fake_tensors(functools.partial(on_another_thread, recorder)), recorder:
                routine = _record(recorder, function, reads, name)
        except BaseException as error:
            _clear_frames(error)
            recorder.let_go()
            with suppress(Untraceable):
                make_real(recorder)
            raise
        recorder.let_go()
        with routine.graph.inserting_before(routine.graph.output_node()):
            left = make_real(recorder)
    if recorder.surroundings.threaded:
        raise Untraceable("another thread uses its tensors")
    if recorder.surroundings.left_gradients:
        raise Untraceable("it gives a gradient to a tensor that is no weight of the module")
    if recorder.surroundings.changed:
        line = next(storage.contents.meta.get("line", "") for _, storage in recorder.constants if storage.version)
        raise Untraceable("it changes in place a tensor that is not an input, a parameter or a buffer", line)
    guards_first(routine)
    routine.set_writes(routine.write_nodes | (left if surroundings else {}))
    return routine if torch.device(device) == HOST else placed(routine, torch.device(device))


def _record(
    recorder: Recorder,
    function: Callable[[Tensors], Mapping[str, torch.Tensor]],
    reads: Mapping[str, TensorSpec],
    name: str,
) -> Routine:
    slots = {slot: recorder.empty(spec) for slot, spec in reads.items()}
    for slot, tensor in slots.items():
        recorder.frame.read(slot, tensor)
    recorder.key = slots.get(RANDOM_KEY)
    try:
        results = dict(function(dict(slots)))
        if recorder.refusal:
            raise recorder.refusal
    except Exception as error:
        if recorder.refusal and not isinstance(error, Untraceable) and error is not recorder.refusal:
            raise recorder.refusal from None
        if not isinstance(error, RuntimeError | TypeError):
            raise
        if reads_memory(error):
            raise Untraceable("it reads a tensor's memory", user_line(error)) from error
        # The user passed a tensor, and should get the error that eager PyTorch gives.
        error.args = tuple(arg.replace("FakeTensor", "Tensor") if isinstance(arg, str) else arg for arg in error.args)
        raise
    if recorder.key is not None and RANDOM_KEY not in results:
        results[RANDOM_KEY] = recorder.key + torch.arange(2, device=recorder.device)
    return recorder.frame.finish(name, {slot: recorder.node(tensor) for slot, tensor in results.items()})


def _clear_frames(error: BaseException | None) -> None:
    """A traceback holds the variables of its frames, and with them their stand-ins."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def subtrace(
    function: Callable[..., Sequence[torch.Tensor]], args: Sequence[torch.Tensor], name: str = "body"
) -> tuple[Routine, Tensors]:
    """Record `function(*args)` as a routine of its own, from within a trace.

    It reads `argument/0`... and then the slots of the returned dict: the outer tensors that `function` closes over,
    and `RANDOM_KEY` if it draws. It writes `result/0`... and then any read slot that it changes in place.
    """
    recorder = current_recorder()
    assert recorder, "subtrace is for use within a trace"
    frame = recorder.open_frame()
    try:
        arguments = [recorder.empty(TensorSpec.of(arg), arg.device) for arg in args]
        for position, argument in enumerate(arguments):
            frame.read(f"argument/{position}", argument)
            frame.arguments[f"argument/{position}"] = args[position]
        results = {f"result/{i}": recorder.node(result) for i, result in enumerate(function(*arguments))}
        routine = frame.finish(name, results)
        routine.drop_dead_code()
        return routine, frame.captured
    finally:
        recorder.frames.pop()


def inline(routine: Routine, slots: Mapping[str, torch.Tensor]) -> Tensors:
    """Run `routine` op by op. Within a trace, that records it again, with the lines that it came from."""
    recorder = current_recorder()
    recorded: Any = recorder.frame.graph.nodes if recorder else []

    def apply(node: fx.Node, args: Args, kwargs: Kwargs) -> object:
        last, result = next(iter(reversed(recorded)), None), call(node, args, kwargs)
        for new in reversed(recorded):
            if new is last or not node.meta.get("line"):
                break
            new.meta.update(line=node.meta["line"], updates=new.meta.get("updates") or node.meta.get("updates"))
        return result

    values = interpret(routine.graph.nodes, {node: slots[slot] for slot, node in routine.read_nodes.items()}, apply)
    return {slot: values[node] for slot, node in routine.write_nodes.items()}
