"""A torch or PopTorch optimizer, described for the engine."""

import functools
import inspect
import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from abele.frontends.poptorch import enums, optim
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.log import logger
from abele.frontends.poptorch.optim_host import has_hooks
from abele.frontends.poptorch.optim_step import OwnStep
from abele.frontends.poptorch.option_fates import SCALING
from abele.frontends.poptorch.options import Options
from abele.frontends.poptorch.settings import require
from abele.optim import HOST, AutoScale, Clip, Group, OptimizerSpec

# AdamW comes under Adam, its base class.
_RULES = {torch.optim.SGD: "sgd", torch.optim.Adam: "adam", torch.optim.RMSprop: "rmsprop", optim.LAMB: "lamb"}
_VALUES = {
    "sgd": ("lr", "momentum", "dampening", "weight_decay"),
    "adam": ("lr", "eps", "weight_decay"),
    "lamb": ("lr", "eps", "weight_decay", "max_weight_norm"),
    "rmsprop": ("lr", "alpha", "momentum", "eps", "weight_decay"),
}
_COMMON = {"adam": "decoupled_weight_decay", "rmsprop": "centered"}
#: These only choose how torch computes a step.
_NEUTRAL = ("foreach", "fused", "capturable", "differentiable")
_STATE_TYPES = {
    "accum": "accum_type",
    "accl1": "first_order_momentum_accum_type",
    "accl2": "second_order_momentum_accum_type",
}
_ADDED = (
    "loss_scaling",
    "max_grad_norm",
    "use_combined_accum",
    "use_tf_variant",
    "velocity_accum_type",
    *_STATE_TYPES.values(),
)
_AUTO_SCALE = {"binEdgeLocation": "bin_edge", "thresholdUpperCountProportion": "threshold", "updatePeriod": "period"}


def rule_of(optimizer: torch.optim.Optimizer) -> str:
    require(
        isinstance(optimizer, torch.optim.Optimizer),
        f"Unsupported optimizer type {type(optimizer).__name__}. It must be a torch.optim.Optimizer.",
    )
    kind = next((kind for kind in _RULES if isinstance(optimizer, kind)), None)
    return _RULES[kind] if kind and _fits(optimizer, kind) and not has_hooks(optimizer) else HOST


def _fits(optimizer: torch.optim.Optimizer, kind: type) -> bool:
    """Whether the rule does all that each group asks for. It does not know `amsgrad`, for one."""
    groups, rule = optimizer.param_groups, _RULES[kind]
    if rule in _COMMON and len(_flags(optimizer, rule)) > 1:
        return False
    return all(group.get(name, usual) == usual for name, usual in _unknown_options(kind).items() for group in groups)


@functools.cache
def _unknown_options(kind: type) -> dict[str, object]:
    """The defaults of the options that a class of torch's has, and its rule does not."""
    options = inspect.signature(kind).parameters if kind is not optim.LAMB else {}
    known = {*_VALUES[_RULES[kind]], *_COMMON.values(), *_NEUTRAL, "params", "betas", "nesterov"}
    return {name: option.default for name, option in options.items() if name not in known}


def _flags(optimizer: torch.optim.Optimizer, rule: str) -> set[bool]:
    """The groups' values of the flag that a rule has once for all."""
    return {
        bool(group.get(_COMMON[rule], isinstance(optimizer, torch.optim.AdamW))) for group in optimizer.param_groups
    }


def describe(optimizer: torch.optim.Optimizer, names: Mapping[int, str] | None, options: Options) -> OptimizerSpec:
    """`names` gives each parameter's name by its `id`. Without it the optimizer is only checked."""
    rule, settings = rule_of(optimizer), options._Popart.options
    combined = rule == "sgd" and bool(getattr(optimizer, "use_combined_accum", False))
    loss_scaling = _number(getattr(optimizer, "loss_scaling", 1.0), "loss_scaling")
    max_norm = getattr(optimizer, "max_grad_norm", math.inf)
    if max_norm != max_norm:
        raise Error("Maximum norm of gradients cannot be NaN.")
    max_norm = _number(max_norm, "max_grad_norm")
    clips = () if max_norm == math.inf else (Clip(max_norm),)
    auto_scale = {name: settings[SCALING + key] for key, name in _AUTO_SCALE.items() if SCALING + key in settings}
    scales = AutoScale(**auto_scale) if settings.get(SCALING + "enabled") else None
    rounds = bool(settings.get("enableStochasticRounding"))
    if rule == HOST:
        require(
            not getattr(optimizer, "use_tf_variant", False),
            "use_tf_variant cannot be used with maximize, step hooks, or groups that differ in 'centered'.",
        )
        require(
            isinstance(optimizer, optim.LAMB)
            or getattr(optimizer, "bias_correction", True)
            or not isinstance(optimizer, optim.Optimizer),
            "bias_correction=False cannot be used with amsgrad, maximize or step hooks.",
        )
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return OptimizerSpec(
            rule,
            (Group(() if names is None else _weights(parameters, names)),),
            loss_scaling,
            clips=clips,
            auto_scale=scales,
            stochastic_rounding=rounds and any(parameter.dtype == torch.float16 for parameter in parameters),
            step=OwnStep(optimizer, names or {}),
        )

    types = {"accum": "accum_type", "accl1": "velocity_accum_type"} if rule == "sgd" else _STATE_TYPES
    dtypes = {} if combined else {kind: _dtype_name(optimizer, name) for kind, name in types.items()}
    if rule == "rmsprop":
        dtypes["accl3"] = "float32"
    decoupled = rule == "lamb" or rule == "adam" and any(_flags(optimizer, rule))
    groups = []
    for group in optimizer.param_groups:
        values = _values(rule, group)
        if combined:
            values["velocity_scaling"] = _number(group.get("velocity_scaling", 1.0), "velocity_scaling")
        elif rule == "sgd" and dtypes["accl1"] == "float16":
            values["velocity_scaling"] = loss_scaling
        attributes = getattr(optimizer, "variable_attrs", None)
        may_gain_momentum = attributes is not None and not attributes.isConstant("momentum")
        weights = () if names is None else _weights(group["params"], names)
        groups.append(Group(weights, values, rule == "sgd" and bool(group.get("nesterov")), may_gain_momentum))
    return OptimizerSpec(
        rule,
        tuple(groups),
        loss_scaling=loss_scaling,
        decay="decoupled" if decoupled else "l2",
        bias_correction=rule != "lamb" or bool(getattr(optimizer, "bias_correction", True)),
        combined=combined,
        centered=rule == "rmsprop" and any(_flags(optimizer, rule)),
        tf_variant=bool(getattr(optimizer, "use_tf_variant", False)),
        clips=clips,
        dtypes=dtypes,
        auto_scale=scales,
        stochastic_rounding=rounds,
    )


def has_running_mean(options: Options) -> bool:
    return options.Training.meanAccumulationAndReplicationReductionStrategy == enums.MeanReductionStrategy.Running


def settle_mean_strategy(spec: OptimizerSpec, options: Options, is_compiled: bool) -> None:
    """As in the SDK, float16 accumulators switch the options to a running mean."""
    if spec.dtypes.get("accum") == "float16" and not has_running_mean(options):
        if is_compiled:
            raise ValueError(
                "Invalid optimizer: accum_type cannot become float16 now, as the model is already compiled with "
                "another meanAccumulationAndReplicationReductionStrategy. Destroy it first."
            )
        options.Training._values["meanAccumulationAndReplicationReductionStrategy"] = (
            enums.MeanReductionStrategy.Running
        )


def added_settings(optimizer: torch.optim.Optimizer | None) -> dict[str, object]:
    """PopTorch's settings on an optimizer. They count on one of torch's too, whose copies leave them out."""
    return {name: getattr(optimizer, name) for name in _ADDED if hasattr(optimizer, name)}


def _values(rule: str, group: dict[str, Mapping[str, object]]) -> dict[str, float]:
    values = {name: _number(group.get(name), name) for name in _VALUES[rule]}
    if rule in ("adam", "lamb"):
        require(len(group["betas"]) == 2, f"Expected a pair for betas but got {group['betas']}.")
        values["beta1"], values["beta2"] = (_number(beta, "betas") for beta in group["betas"])
    return values


def _weights(parameters: list[torch.Tensor], names: Mapping[int, str]) -> tuple[str, ...]:
    for parameter in parameters:
        if id(parameter) not in names and parameter.requires_grad:
            raise Error(
                f"The optimizer holds a parameter of shape {list(parameter.shape)} that is not in the model. "
                "Create the optimizer from the parameters of the model that you wrap, after replacing any of them."
            )
    return tuple(dict.fromkeys(names[id(p)] for p in parameters if names.get(id(p))))


def _number(value: Any, name: str) -> float:
    is_number = isinstance(value, numbers.Real) or isinstance(value, torch.Tensor) and value.numel() == 1
    require(is_number, f"Expected a number for {name} but got {value!r}.")
    if math.isnan(value):
        raise ValueError(f"{name} must not be NaN.")
    return float(value)


def _dtype_name(optimizer: torch.optim.Optimizer, attribute: str) -> str:
    dtype = getattr(optimizer, attribute, torch.float32)
    if dtype not in (torch.float16, torch.float32):
        raise ValueError(f"{attribute} must be set to either torch.float16 or torch.float32, not {dtype}.")
    return str(dtype).removeprefix("torch.")


def _rates(optimizer: torch.optim.Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


class AttributeWatch:
    """Warns, once each, of changes to an optimizer that do not reach the training."""

    #: What schedulers add, and what is read although torch's optimizers lack it.
    _EXPECTED = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "step"}
    _EXPECTED_ON_OPTIMIZER = {"loss_scaling", "max_grad_norm"}

    def __init__(self, options: Options) -> None:
        self._log = logger.debug if options._relax_optimizer_checks else logger.warning
        self._known: dict[type, tuple[set[str], set[str]]] = {}
        self._rates: list[float] | None = None
        self._has_warned = False

    def check_rates(self, optimizer: torch.optim.Optimizer) -> None:
        """Before a call, warn if the learning rates are not those that were last given to the device."""
        if self._rates and not self._has_warned and (now := _rates(optimizer)) != self._rates:
            self._has_warned = True
            warnings.warn(
                f"The optimizer's learning rates are now {now}, but the model still trains with {self._rates}. As on "
                "an IPU, call setOptimizer(optimizer) on the training model after each scheduler.step().",
                stacklevel=4,
            )

    def note_rates(self, optimizer: torch.optim.Optimizer) -> None:
        self._rates = _rates(optimizer)

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        kind = type(optimizer)
        if kind not in self._known:
            in_groups = self._EXPECTED.union(*optimizer.param_groups).difference(_ADDED).union(optimizer.defaults)
            self._known[kind] = (self._EXPECTED | self._EXPECTED_ON_OPTIMIZER | set(vars(optimizer)), in_groups)
            if not kind.__module__.startswith(("torch.optim", optim.__name__)):
                logger.warning(
                    f"Optimizer `{kind.__name__}` is a subclass. Its attributes are read, but its Python code, "
                    "such as step(), does not run."
                )
        own, in_groups = self._known[kind]
        places = [("optimizer attribute", vars(optimizer), own), ("default variable", optimizer.defaults, in_groups)]
        places += [(f"group {i} attribute", group, in_groups) for i, group in enumerate(optimizer.param_groups)]
        for place, present, known in places:
            if new := sorted(name for name in present.keys() - known if not name.startswith("_")):
                self._log(f"Ignoring unexpected {place} in {kind.__name__} optimizer: {new}")
                known.update(new)
