"""A function with its programs. Each call runs one that fits it, makes one, or else is the function's own."""

import functools
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from abele.api.program import BoundPlan, CallValues
from abele.api.recording import FirstRun, Recording
from abele.api.signature import numbers_in
from abele.api.witness import Witness
from abele.api.world import Restless
from abele.capture.outside import noting_questions
from abele.capture.structure import tensors_in
from abele.collector import only_young_collected
from abele.errors import GuardFailed, Untraceable
from abele.ir.trees import Args, Kwargs
from abele.runtime.settings import Settings
from abele.runtime.single import Stopped
from abele.torch_compat.checks import is_watched
from abele.trace import user_line
from abele.trace.random import GENERATOR_LOCK

MOST_PROGRAMS = 16
#: How many calls in a row may turn out to be first runs, and how many programs are made for a guard that keeps failing.
_FIRST_RUNS = 4
_ON_TRUST = {bool: 4, int: 3, float: 2}
#: Once this many calls have failed all guards, and they are the greater part, those programs are given up.
_MOST_MISSES = 8
_is_eager: ContextVar[bool] = ContextVar("is_eager", default=False)
_PYTHON = object()


class _Verdict(NamedTuple):
    """Calls in the same modes as one that could not be compiled are not tried again."""

    cause: Untraceable
    grad_enabled: bool
    modules: list[torch.nn.Module]
    training: list[bool]

    def holds(self) -> bool:
        return self.grad_enabled == torch.is_grad_enabled() and [m.training for m in self.modules] == self.training


class Compiled:
    def __init__(self, function: Callable[..., object], frozen: bool = False) -> None:
        if not isinstance(function, torch.nn.Module):
            functools.update_wrapper(self, function, updated=())
        self._function, self._frozen = function, frozen
        self._abele_settings: dict[str, Any] = {}
        self._lock = threading.RLock()
        self.forget()

    def forget(self) -> None:
        #: The one that ran last comes first.
        self.programs: list[BoundPlan] = []
        #: What ran the last call, or why nothing did. After a first run, its arguments.
        self.last: BoundPlan | str | None = None
        self.first_run: tuple[tuple[object, ...], dict[str, object]] | None = None
        self.calls = self._spent = self._first_runs = self._misses = self._refused = 0
        self._verdicts: list[_Verdict] = []
        self._restless, self._met = Restless(), weakref.WeakSet[torch.optim.Optimizer]()
        self._numbers: dict[int | str, list[object]] = {}
        self._varying: set[int | str] = set()
        self._said: set[str] = set()
        self._modules: list[torch.nn.Module] = []

    def inlined(self) -> Callable[..., object]:
        return self._function

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def __reduce__(self) -> tuple[object, ...]:
        return Compiled, (self._function, self._frozen), {"_abele_settings": self._abele_settings}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_watched() or _is_eager.get():
            return self._function(*args, **kwargs)
        with self._lock:
            self.calls, self.first_run = self.calls + 1, None
            result = self._run(args, kwargs)
        return self._function(*args, **kwargs) if result is _PYTHON else result

    def _run(self, args: Args, kwargs: Kwargs, may_compile: bool = True) -> object:
        stale, failed, cause = [], [], None
        for program in self.programs:
            if not (call := program.takes(args, kwargs)):
                continue
            if not program.plan.assumptions.hold():
                stale.append(program)
                continue
            if program.has_aliases(call):
                return self._as_python(Untraceable("an argument shares memory with a tensor that changes"))
            try:
                result = program.run(call) if program.is_checked else self._witnessed(program, call, args, kwargs)
            except Stopped as stopped:
                if not isinstance(stopped.__cause__, GuardFailed):
                    cause = _cause_of("its program", stopped.__cause__ or stopped)
                    break
                failed.append(program)
                continue
            if program is not self.last and program in self.programs:
                self.last, self.programs = program, [program, *(each for each in self.programs if each is not program)]
            return result
        if cause:  # If the step does not handle the error, it now raises it as it would have.
            result = self._eagerly(args, kwargs)
            self._as_python(cause)
            return result
        if may_compile:
            return self._miss(args, kwargs, stale, failed)
        self.last = "no program fitted the last call"  # A guard stands for other random numbers than this call's.
        return _PYTHON

    # Where no program fits

    def _miss(self, args: Args, kwargs: Kwargs, stale: list[BoundPlan], failed: list[BoundPlan]) -> object:
        settings = Settings.of(**self._abele_settings)
        if settings.backend == "eager":
            self.last = f"{settings.source} is eager"
            return _PYTHON
        if verdict := next((verdict for verdict in self._verdicts if verdict.holds()), None):
            return self._as_python(verdict.cause)
        if failed and not self._is_worth_another(failed):
            return _PYTHON
        most = self._abele_settings.get("shapes") or MOST_PROGRAMS
        self._refused += len(self.programs) + self._spent >= most
        # To look for what has changed takes longer than a small step.
        if self._refused & (self._refused - 1) == 0 and sum(map(self._follow, stale)):
            return self._run(args, kwargs)
        if len(self.programs) + self._spent >= most:
            cause = Untraceable(f"it has been compiled {most} times, for other shapes, values or modes")
            cause.advice = "Pad the inputs to a few shapes, or raise the limit with abele.configure(shapes=...)."
            return self._as_python(cause)
        self._refused = 0
        return self._compile(args, kwargs)

    def _follow(self, program: BoundPlan) -> bool:
        """Take note of how the world has changed. True if the program fits after all."""
        changes = program.plan.assumptions.changes()
        if not changes:
            program.plan.assumptions.note()
            return program.plan.assumptions.hold()
        given = [self._restless.note(change) for change in changes]
        if any(given) or any(tensors_in(c.before) or isinstance(c.before, torch.nn.Module) for c in changes):
            self._drop([program])
        return False

    def _drop(self, programs: list[BoundPlan]) -> None:
        """Those that have been of no use count towards the limit."""
        self._spent += sum(not program.runs for program in programs if program in self.programs)
        self.programs = [program for program in self.programs if program not in programs]

    def _is_worth_another(self, failed: list[BoundPlan]) -> bool:
        readings = [reading for program in failed for reading in program.plan.readings]
        kind, cause, _ = min(
            readings, key=lambda r: _ON_TRUST[r.kind], default=(float, Untraceable("a number overflows"), "")
        )
        runs = sum(program.runs for program in failed)
        if readings and len(failed) < _ON_TRUST[kind] + runs * (kind is not float):
            return True
        self._misses, self.last = self._misses + 1, str(cause)
        if self._misses >= _MOST_MISSES and self._misses > runs:
            self._drop(failed)
            self._give_up(cause)
        return False

    def make(self, args: Args, kwargs: Kwargs) -> BoundPlan:
        """A program for this call, which has yet to be checked. Nothing is run."""
        for name, value in (*enumerate(args), *kwargs.items()):
            if self._numbers.setdefault(name, numbers := numbers_in(value)) != numbers:  # type: ignore[arg-type]
                self._varying.add(name)  # type: ignore[arg-type]
        recording = Recording(self._function, args, kwargs, self._restless, self._varying, self._met)
        try:
            with GENERATOR_LOCK, only_young_collected(), warnings.catch_warnings(action="ignore"):
                plan = recording.plan()
        finally:
            self._modules = recording.modules
        is_frozen = self._frozen or bool(self._abele_settings.get("weights"))
        program = BoundPlan(plan, args, kwargs, self._abele_settings, is_frozen)
        if not (program.takes(args, kwargs) and plan.assumptions.hold()):
            raise Untraceable("it changes its arguments or torch's modes in a way that no trace can follow")
        self.programs.insert(0, program)
        return program

    def _compile(self, args: Args, kwargs: Kwargs) -> object:
        try:
            self.make(args, kwargs)
        except Untraceable as error:
            cause = error.with_traceback(None)
        except Exception as error:
            cause = _cause_of("tracing it", error)
        else:
            self._first_runs = 0
            return self._run(args, kwargs, may_compile=False)
        verdict = self._verdict(cause)
        result = self._eagerly(args, kwargs)
        self._first_runs += 1
        if isinstance(cause, FirstRun) and self._first_runs <= _FIRST_RUNS:
            self.last, self.first_run = f"the last call was a first run: {cause}", (args, kwargs)
        else:
            self._verdicts.append(verdict)
            self._as_python(cause)
        return result

    def _witnessed(self, program: BoundPlan, call: CallValues, args: Args, kwargs: Kwargs) -> object:
        """Make the call in eager PyTorch. The program stays only if it would have done the same."""
        try:
            witness = Witness(program, call)
        except GuardFailed as error:
            raise Stopped from error
        except Exception as error:
            cause: Untraceable | None = _cause_of("its trace alone", error)
            witness = None
        verdict = self._verdict(Untraceable(""))
        with noting_questions() as asked:
            result = self._eagerly(args, kwargs)
        try:
            for function, line in asked:
                raise Untraceable(f"it calls {function}, whose answer no trace can follow", line)
            if witness:
                cause = None
                witness.check(result, functools.partial(self._meet_second_order, weakref.ref(program), verdict))
        except Untraceable as error:
            cause = error.with_traceback(None)
        if cause:
            self._drop([program])
            self._verdicts.append(verdict._replace(cause=cause))
            self._as_python(cause)
        program.is_checked = True
        return result

    def _meet_second_order(self, program: "weakref.ref[BoundPlan]", verdict: _Verdict) -> None:
        with self._lock:
            self._drop([each for each in self.programs if each is program()])
            self._verdicts.append(verdict._replace(cause=Untraceable("a gradient of its gradient is asked for")))

    def _eagerly(self, args: Args, kwargs: Kwargs) -> object:
        """The compiled functions that it calls are parts of it."""
        token = _is_eager.set(True)
        try:
            return self._function(*args, **kwargs)
        finally:
            _is_eager.reset(token)

    def _verdict(self, cause: Untraceable) -> _Verdict:
        return _Verdict(cause, torch.is_grad_enabled(), self._modules, [module.training for module in self._modules])

    def _give_up(self, cause: Untraceable) -> None:
        self._verdicts.append(self._verdict(cause))
        self._as_python(cause)

    def _as_python(self, cause: Untraceable) -> object:
        self.last = f"it cannot be compiled: {cause}"
        if self.last not in self._said:
            self._said.add(self.last)
            name = getattr(self._function, "__name__", type(self._function).__name__)
            text = f"{str(cause).rstrip('.')}. {name} runs as Python, which gives the same results more slowly."
            warnings.warn(f"{text} {cause.advice}".strip(), stacklevel=4)
        return _PYTHON

    def _abele_engine(self) -> object:
        from abele.api.described import Described

        return Described(self)


def _cause_of(what: str, error: BaseException) -> Untraceable:
    return Untraceable(
        f"{what} raises {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}", user_line(error)
    )
