"""What a front end knows of its engine's calls: how their tensors are named and shaped."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import torch

from abele.api.described import Described
from abele.api.program import BoundPlan
from abele.capture.forward import RESULT, Capture
from abele.capture.structure import tensors_in
from abele.errors import AbeleError
from abele.exporting.programs import RATE, EntryPoint, refusal
from abele.frontends.poptorch.executor import PoplarExecutor
from abele.frontends.poptorch.program import CompiledModule
from abele.ir import CHANGED
from abele.ir.step import INPUT, OUTPUT
from abele.runtime import Engine
from abele.runtime.report import _engine_of


@contextlib.contextmanager
def calls_of(model: object) -> Iterator[tuple[Engine, list[EntryPoint]]]:
    """Within it, the engine has the state that the model's next call would start from."""
    engine = _engine_of(model)
    if isinstance(engine, Described):
        yield _program_call(engine.program())
    elif isinstance(model, PoplarExecutor):
        with model._lock:
            yield engine, _executor_calls(model) if model.isCompiled() else _generation_calls(model)
    else:
        popart = sys.modules.get("abele.frontends.popart.session")
        is_session = popart is not None and isinstance(model, popart._Session)
        yield engine, [EntryPoint({variant: {}}, stacked=is_session) for variant in engine.variants]


def _program_call(program: BoundPlan | None) -> tuple[Engine, list[EntryPoint]]:
    """Of what `abele.compile` gives, the program that ran its last call."""
    plan = program.plan if program else None
    if not program or not plan or not program.is_checked:
        raise AbeleError("Its last call ran as Python, so there is no program to export. abele.report says why.")
    first, streams = len(plan.slots), [slot for slot in plan.routine.reads if slot.startswith(INPUT)]
    inputs = plan.slots[: program.input_count]
    has_effects = plan.backward or plan.gradients or plan.places or plan.moved or any(plan.written.values())
    if (
        has_effects
        or plan.derived
        or plan.turned
        or not set(streams) <= {*inputs}
        or min(plan.leaves, default=0) < first
    ):
        raise AbeleError(
            "Only a function from contiguous tensors to new ones can be exported from abele.compile. For inference, "
            "call it under torch.no_grad() first. To export training, use poptorch.trainingModel."
        )
    result, engine = plan.template[0], program.frozen_engine()
    names = dict(zip(inputs, _distinct(["input"] * len(inputs)), strict=True))
    results = _distinct(list(_paths("" if isinstance(result, Mapping) else "output", result)))
    names |= {plan.outputs[index - first]: name for index, name in zip(plan.leaves, results, strict=True)}
    return engine, [EntryPoint({engine.variant: names})]


def _executor_calls(executor: PoplarExecutor, rename: Callable[[str], str] = str) -> list[EntryPoint]:
    executor._compiled().module_weights.catch_up()
    if executor._training:
        executor._catch_up()
    last = executor._compiled().paths.path
    if not last.host.send(executor._compiled().engine, last.values):
        raise AbeleError("What the model keeps between calls has another form than in its last call. Call it again.")
    return [
        EntryPoint(
            {path.variant: _names(each, path.capture, rename) for path in each.paths.traced or [each.paths.path]}
        )
        for each in executor._programs
    ]


def _generation_calls(model: PoplarExecutor) -> list[EntryPoint]:
    """The steps for a prompt and for a token. The cache is emptied, since it tells of the last prompt."""
    generation = model._generation
    assert generation
    if generation.is_given_up or generation.unfit:
        raise refusal("generate", "", "it runs some of this model's steps in plain PyTorch")
    decoder = generation.decoders[-1]
    runner, step = decoder.executor, decoder.step
    decoder.fill([], 0)
    decoder.catch_up(runner._abele_settings, step.names)
    # A prompt's step also gives the keys and values of an encoder's output, each named for the state that takes it.
    outputs = {f"output.{index}": name for index, name in enumerate(["logits", *step.names[step.own :]])}
    return _executor_calls(runner, lambda name: outputs.get(name, name.removeprefix("arguments.")))


def _names(program: CompiledModule, capture: Capture, rename: Callable[[str], str]) -> dict[str, str]:
    """Inputs are named for the parameters of `forward`, and outputs for their places in its result."""
    inputs = [path for name, value in program.arguments.named().items() for path in _paths(name.lstrip("*"), value)]
    result = capture.result
    outputs = list(_paths("" if isinstance(result, Mapping) else "output", result))
    names: dict[str, str] = {}
    for own, name in zip(program.inputs, _distinct(inputs, RATE * bool(program.engine.optimizer)), strict=True):
        names |= {INPUT + own: name, OUTPUT + CHANGED + own: CHANGED + name}
    names |= {f"{OUTPUT}{RESULT}{index}": name for index, name in enumerate(_distinct(outputs))}
    return {stream: rename(name) for stream, name in names.items()}


def _paths(name: str, value: object) -> Iterator[str]:
    """A name for each of the tensors that `tensors_in` finds."""
    if isinstance(value, torch.Tensor):
        yield name
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        paths = [path for key, item in items for path in _paths(f"{name}.{key}" if name else str(key), item)]
        yield from paths if len(paths) == len(tensors_in(value)) else [name] * len(tensors_in(value))
    else:
        yield from [name] * len(tensors_in(value))


def _distinct(names: list[str], taken: str = "") -> list[str]:
    counts = Counter([*names, taken])
    return [name if counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(names)]
