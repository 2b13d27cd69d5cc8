"""Annotations that divide a model into blocks, and the checks that an IPU would make of the result."""

import builtins
import functools
import os
from collections.abc import Callable
from numbers import Integral
from typing import ParamSpec, TypeVar

import torch

from abele.frontends.poptorch import context
from abele.frontends.poptorch.enums import AutoStage, ConnectionType
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.options import Options
from abele.frontends.poptorch.settings import require, require_type
from abele.frontends.poptorch.strategies import (
    ExecutionStrategy,
    ParallelPhasedExecution,
    PipelinedExecution,
    ShardedExecution,
)
from abele.torch_compat.modules import forward_pre_hooks

_P = ParamSpec("_P")
_R = TypeVar("_R")
_MOST_IPUS = 64


class Placement:
    """Follows the blocks that one forward pass enters."""

    def __init__(self) -> None:
        self.next_auto_id = 0
        #: False between the end of one `with Block` and the start of the next.
        self.inside = True
        self._ipus = [0]
        self._auto_stages: dict[str, int] = {}
        self._hook_ids: dict[object, str] = {}

    @staticmethod
    def of(this: context.Pass) -> "Placement":
        return this.notes.setdefault("placement", Placement())

    def auto_id(self, hook: object | None) -> str:
        """The next free ID. A module that is called twice keeps the one that its hook was first given."""
        if hook is None or hook not in self._hook_ids:
            self._hook_ids[hook] = str(self.next_auto_id)
            self.next_auto_id += 1
        return self._hook_ids[hook]

    def enter(self, strategy: ExecutionStrategy, block: str, ipu: int | None) -> None:
        if strategy._block_map:
            stage = strategy.stage(block)
            ipu = next(choice for choice in (stage._ipu, ipu, stage._stage_id) if choice is not None)
            if isinstance(strategy, ParallelPhasedExecution) and (stage._phase_id - ipu) % 2:
                raise Error(
                    "When phases are executed in parallel: even phases must run on even IPUs and odd phases on odd "
                    f"IPUs. Block '{block}' is in phase {stage._phase_id} and on IPU {ipu}."
                )
        else:
            if block not in self._auto_stages:
                counting = strategy._auto_stage == AutoStage.AutoIncrement
                require(
                    counting or ipu is not None,
                    "No IPU was specified: poptorch.AutoStage.SameAsIpu was selected but no IPU was specified for "
                    f"block {block}. Give it an ipu_id.",
                )
                self._auto_stages[block] = len(self._auto_stages) + 1 if counting or ipu is None else ipu
            ipu = self._auto_stages[block] if ipu is None else ipu
        self.move_to(ipu)

    def move_to(self, ipu: int) -> None:
        self.inside = True
        if ipu != self._ipus[-1]:
            self._ipus.append(ipu)

    def check(self, options: Options, training: bool) -> None:
        """Refuse what the original refuses once it has seen the whole model."""
        if not options._values.get("use_model", os.environ.get("POPTORCH_IPU_MODEL") == "1"):
            self._check_ipus(options)
        strategy = options._execution_strategy
        if not isinstance(strategy, PipelinedExecution) or isinstance(strategy, ShardedExecution):
            return
        stages = len(self._ipus)
        enough = "must be greater than or equal to the number of pipeline stages"
        remedy = "poptorch.ShardedExecution has no such limit."
        if training and options.Training.gradient_accumulation < 2 * stages - 1:
            raise Error(
                f"poptorch.Options().Training.gradientAccumulation {enough} ({2 * stages - 1}) when using "
                f"poptorch.PipelinedExecution. Please note that a model with {stages} pipeline stages in PopTorch "
                f"will have an additional {stages - 1} stages when training. {remedy}"
            )
        if not training and options.device_iterations < stages:
            raise Error(
                f"poptorch.Options().deviceIterations {enough} ({stages}) when using PopTorch.PipelinedExecution. "
                + remedy
            )

    def _check_ipus(self, options: Options) -> None:
        if options.connection_type == ConnectionType.Never:
            return
        span = max(self._ipus) + 1
        count = span * options.replication_factor
        if span & (span - 1) and not options.auto_round_num_ipus:
            raise Error(
                f"The blocks span {span} IPUs. The model specifies the use of {count} IPUs, however PopTorch must "
                f"reserve a minimum of {1 << count.bit_length()} in order to allow the model to run, because "
                f"PopTorch must reserve a power of 2 or maximum of {_MOST_IPUS} IPUs per process. Please reconfigure "
                "your model to use a different number of IPUs or set poptorch.Options().autoRoundNumIPUs(True)."
            )
        if count > _MOST_IPUS:
            raise Error(
                f"Too many IPUs requested ({count}). Experiments that need more than {_MOST_IPUS} can spread their "
                "replicas over processes with poprun."
            )


def _begin(user_id: str | None, ipu_id: int | None, hook: object | None = None) -> None:
    this = context.current()
    if this is not None and this.strategy is not None:
        require(isinstance(ipu_id, Integral | None), f"ipu_id must be an integer or None, not {ipu_id!r}.")
        placement = Placement.of(this)
        placement.enter(this.strategy, user_id or placement.auto_id(hook), ipu_id)


class Block(torch.nn.Module):
    """A context manager that puts the operations inside it in one block."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        """Number the blocks that have no ID from "0", starting here."""
        if this := context.current():
            Placement.of(this).next_auto_id = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Begin a block that lasts until the next one."""
        _begin(user_id, ipu_id)

    def __enter__(self) -> None:
        _begin(self._user_id, self._ipu_id)

    def __exit__(self, *exception: object) -> None:
        if this := context.current():
            Placement.of(this).inside = False


class _BlockHook:
    """The forward pre-hook that `BeginBlock` leaves on a module."""

    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    def __call__(self, module: object = None, inputs: object = None) -> None:
        _begin(self._user_id, self._ipu_id, self)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class LegacyBeginBlockFn(torch.nn.Module):
    """What `BeginBlock` returns for a plain function."""

    def __init__(self, layer_to_call: Callable[..., object], user_id: str | None = None, ipu_id: int | None = None):
        super().__init__()
        self._layer_to_call = layer_to_call
        self._begin = _BlockHook(user_id, ipu_id)

    def forward(self, *args: object, **kwargs: object) -> object:
        self._begin()
        return self._layer_to_call(*args, **kwargs)


def BeginBlock(layer_to_call: object, user_id: str | None = None, ipu_id: int | None = None) -> torch.nn.Module:
    """Make a module begin a block, which lasts until the next one. Returns the same module."""
    if not isinstance(layer_to_call, torch.nn.Module):
        if not callable(layer_to_call):
            raise Error(f"module is not an instance of torch.nn.Module or function. It is a {type(layer_to_call)}.")
        return LegacyBeginBlockFn(layer_to_call, user_id, ipu_id)
    if any(isinstance(hook, _BlockHook) for hook in forward_pre_hooks(layer_to_call).values()):
        raise Error("module has already been assigned to a block. Call poptorch.removeBlocks on it first.")
    layer_to_call.register_forward_pre_hook(_BlockHook(user_id, ipu_id))
    return layer_to_call


def BlockFunction(
    user_id: str | None = None, ipu_id: int | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """A decorator that runs a function inside a `Block`."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def in_block(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: torch.nn.Module) -> None:
    """Undo `BeginBlock` on a module and all within it."""
    require_type("module", module, torch.nn.Module)
    for hooks in map(forward_pre_hooks, module.modules()):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _BlockHook)]:
            del hooks[key]


class Attribute:
    """A context manager that attached compiler hints, such as for outlining, to operations. It has no effect."""

    def __init__(self, **kwargs: dict[str, str]) -> None:
        for name, hints in kwargs.items():
            require_type(name, hints, dict)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def module_repr(m: torch.nn.Module) -> str:
    """A module's description, showing where its blocks begin."""
    marks = "".join(f"{hook} " for hook in forward_pre_hooks(m).values() if isinstance(hook, _BlockHook))
    own = m.extra_repr().splitlines()
    children = [f"({name}): {module_repr(child)}" for name, child in m.named_children()]
    if children or len(own) > 1:
        return f"{marks}{type(m).__name__}(\n  " + "\n".join(own + children).replace("\n", "\n  ") + "\n)"
    return f"{marks}{type(m).__name__}({''.join(own)})"


def print(m: object) -> None:
    """Print a value; a module is shown with its blocks."""
    builtins.print(module_repr(m) if isinstance(m, torch.nn.Module) else m)
