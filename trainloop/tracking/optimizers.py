"""The settings of optimizers and schedulers, and what an allowed change to them keeps.

Their state is found by the walk, as any other is. `Optimizer.load_state_dict` would match it by
position, and cast it to the parameter's dtype.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainloop.hashing import content_hash
from trainloop.tracking import settings
from trainloop.tracking.captured import Made

# What a scheduler counts, derives or nests. The rest of its starting state is settings.
_NO_SETTINGS = {"last_epoch", "_step_count", "_last_lr", "base_lrs", "_schedulers", "lr_lambdas"}
_IN_GROUP = re.compile(r"(.+)\.param_groups(?:\.(\d+)(?:\.([^.]+).*)?)?")


def is_optimizer(value: Any) -> bool:
    """One of torch's, or a wrapper that acts as one without being a subclass."""
    if isinstance(value, Optimizer):
        return True
    cls = type(value)
    members = getattr(value, "__dict__", {}).values() if hasattr(cls, "__getattr__") else ()
    can_step = hasattr(cls, "step") or any(isinstance(one, Optimizer) for one in members)
    return can_step and hasattr(value, "param_groups")


def keeps_sample_gradients(optimizer: Any) -> bool:
    """Opacus's does. It makes each gradient anew from those, whatever was done to it before."""
    return hasattr(type(optimizer), "grad_samples")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(optimizer: Optimizer, path: str, name_of: Callable[[Any], str]) -> dict[str, Any]:
    groups = [dict(group) for group in getattr(optimizer, "param_groups", ())]
    for group in groups:
        group["lr"] = group.pop("initial_lr", group.get("lr"))  # a warm-up has set `lr` to 0
        names = sorted(map(name_of, group["params"]))
        group["params"] = f"{len(names)} tensors ({content_hash(names)[:8]})"
        group.pop("param_names", None)
    found = {}
    for key in dict.fromkeys(key for group in groups for key in group):
        values = [group.get(key) for group in groups]
        values = [value.tolist() if isinstance(value, Tensor) else value for value in values]
        is_shared = all(value == values[0] for value in values)
        found[f"{path}.{key}"] = values[0] if is_shared else values
    return found


def scheduler_settings(scheduler: Any, path: str) -> dict[str, Any]:
    found: dict[str, Any] = {path: type(scheduler).__name__}
    for key, value in scheduler.state_dict().items():
        if key not in _NO_SETTINGS:
            is_shown = settings.is_plain(value) or isinstance(value, dict | list | tuple)
            own = f"{path}.{key}"
            found |= {own: value} if is_shown else settings.describe(own, value)
    lambdas = {id(function): function for function in getattr(scheduler, "lr_lambdas", ())}
    for number, function in enumerate(lambdas.values()):
        name = f"{path}.{number}" if number else path
        if dataclasses.is_dataclass(function):
            found |= {f"{name}.{key}": item for key, item in vars(function).items()}
        else:
            found[f"{name}.values"] = _sample_schedule(function)
    for number, inner in enumerate(getattr(scheduler, "_schedulers", ())):
        found |= scheduler_settings(inner, f"{path}._schedulers.{number}")
    return found


def _sample_schedule(function: Any) -> list[float]:
    """A lambda's values at fixed steps. They show a changed schedule, which its code may not."""
    values = []
    for step in sorted({*range(16), *(int(1.25**power) for power in range(80))}):
        try:
            values.append(float(f"{float(function(step)):.12g}"))  # libm's last bit may differ
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
            break  # the function is not defined past the run's end
    return values


def keeps_new_value(path: str, changed: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether this is a place in an optimizer's groups whose setting was allowed to change.

    `changed` has the old values of such settings, and `now` the new values of all.
    """
    if not (match := _IN_GROUP.fullmatch(path)):
        return False
    optimizer, number, key = match.groups()
    setting = f"{optimizer}.{key}"
    # The saved rate is the old scheduler's.
    if f"{optimizer}.params" in changed or (setting == "optimizer.lr" and "scheduler" in changed):
        return True
    if key != "lr" or setting not in changed:
        return setting in changed
    # A new rate for one group leaves the others alone.
    old, new = (
        dict(enumerate(rates)).get(int(number)) if isinstance(rates, list) else rates
        for rates in (changed[setting], now.get(setting))
    )
    return bool(old != settings.show("", new))


def drop_idle_state(optimizer: Optimizer) -> None:
    """That of the parameters which it no longer has."""
    state = vars(optimizer).get("state", {})
    trained = set(map(id, parameters_of(optimizer)))
    for key in [key for key in state if isinstance(key, Tensor) and id(key) not in trained]:
        del state[key]


def place_step_counts(optimizer: Optimizer) -> None:
    """Fused and captured steps count on the device, which may not be the one that saved them."""
    state = vars(optimizer).get("state", {})
    for group in getattr(optimizer, "param_groups", ()):
        if group.get("fused") or group.get("capturable"):
            for parameter in group["params"]:
                if isinstance(step := state.get(parameter, {}).get("step"), Tensor):
                    state[parameter]["step"] = step.to(parameter.device)


def set_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """In place, since a scheduler or a wrapper may refer to a group."""
    for live, group in zip(optimizer.param_groups, groups, strict=False):
        for key in live.keys() - group.keys():
            del live[key]
        live["params"][:] = group["params"]
        live.update(group | {"params": live["params"]})
    kept = min(len(groups), len(optimizer.param_groups))
    optimizer.param_groups[kept:] = groups[kept:]


def count_steps(saved: Any) -> int:
    """How often a scheduler was stepped, from its captured `state_dict`."""
    state = _fields_of(saved)
    if "last_epoch" not in state and "_schedulers" in state:  # ChainedScheduler keeps no count
        inner = state["_schedulers"]
        return count_steps((inner.content["items"] if isinstance(inner, Made) else inner)[0])
    return int(state.get("last_epoch", 0))


def _fields_of(saved: Any) -> dict[str, Any]:
    if isinstance(saved, Made):
        return dict(zip(saved.content["keys"], saved.content["items"], strict=True))
    return saved or {}


def replay(scheduler: Any, steps: int, fresh_groups: list[dict[str, Any]]) -> None:
    """Bring a scheduler with new settings to where they would have led by now."""
    groups = scheduler.optimizer.param_groups
    # Groups that were added during the run sit this out, and keep their rates.
    added = groups[len(fresh_groups) :]
    del groups[len(fresh_groups) :]
    for group, fresh in zip(groups, fresh_groups, strict=False):
        group["lr"] = fresh["lr"]
        group |= {key: value for key, value in fresh.items() if key.endswith(("_lr", "_momentum"))}
    scheduler.optimizer._opt_called = True  # or torch warns that the scheduler steps first
    for _ in range(steps - getattr(scheduler, "last_epoch", 0)):
        scheduler.step()
    groups += added
