"""An optimizer's state, saved and restored by its parameters' names.

`Optimizer.load_state_dict` would match by position, and cast the state to the parameter's dtype.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainloop.errors import ResumeError
from trainloop.hashing import content_hash

# What a scheduler counts or derives. The rest of its starting state is settings.
SCHEDULER_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "base_lrs"}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def name_parameters(optimizer: Optimizer, path: str, names: dict[int, str]) -> dict[str, Tensor]:
    """A parameter that no module or attribute holds is named by its place in the optimizer."""
    return {
        names.get(id(parameter), f"{path}.params.{group_number}.{number}"): parameter
        for group_number, group in enumerate(optimizer.param_groups)
        for number, parameter in enumerate(group["params"])
    }


def settings_of(optimizer: Optimizer, path: str, names: dict[int, str]) -> dict[str, Any]:
    groups = [dict(group) for group in optimizer.param_groups]
    for group in groups:
        group["lr"] = group.pop("initial_lr", group.get("lr"))  # a warm-up has set `lr` to 0
        own_names = sorted(names.get(id(parameter), "") for parameter in group["params"])
        group["params"] = f"{len(own_names)} tensors ({content_hash(own_names)[:8]})"
        group.pop("param_names", None)
    settings = {}
    for key in dict.fromkeys(key for group in groups for key in group):
        values = [group.get(key) for group in groups]
        values = [value.tolist() if isinstance(value, Tensor) else value for value in values]
        is_shared = all(value == values[0] for value in values)
        settings[f"{path}.{key}"] = values[0] if is_shared else values
    return settings


def capture(optimizer: Optimizer, path: str, names: dict[int, str]) -> dict[str, Any]:
    parameters = name_parameters(optimizer, path, names)
    state = dict(optimizer.state_dict())
    groups, by_index = state.pop("param_groups"), state.pop("state")
    name_of = {id(parameter): name for name, parameter in parameters.items()}
    by_position = {
        index: name_of[id(parameter)]
        for group, live in zip(groups, optimizer.param_groups, strict=True)
        for index, parameter in zip(group["params"], live["params"], strict=True)
    }
    own_state = {
        name: by_index[index] for index, name in by_position.items() if by_index.get(index)
    }
    return {
        "state": own_state,
        "groups": [
            group | {"params": [by_position[i] for i in group["params"]]} for group in groups
        ],
        "unnamed": {name: p for name, p in parameters.items() if id(p) not in names},
        "on_host": sorted(
            {
                key
                for name, values in own_state.items()
                for key, value in values.items()
                if isinstance(value, Tensor) and value.device != parameters[name].device
            }
        ),
        # What an optimizer with a `state_dict` of its own adds.
        "other_state": {key: value for key, value in by_index.items() if key not in by_position},
        "other": state,
    }


@torch.no_grad()
def restore(
    optimizer: Optimizer,
    saved: dict[str, Any],
    path: str,
    parameters: dict[str, Tensor],
    changed: Mapping[str, Any],
    copy: bool,
) -> None:
    """The settings in `changed` keep the values that the optimizer was just built with."""
    if path in changed:
        return
    names = {id(parameter): name for name, parameter in parameters.items()}
    parameters = parameters | name_parameters(optimizer, path, names)
    names = {id(parameter): name for name, parameter in parameters.items()}
    fresh = [dict(group) for group in optimizer.param_groups]
    groups: list[dict[str, Any]]
    if f"{path}.params" in changed:
        groups = [group | {"params": [names[id(p)] for p in group["params"]]} for group in fresh]
    else:
        groups = [dict(group) for group in saved["groups"]]
    for group in groups:  # a newer torch may have options that the checkpoint lacks
        group |= {
            key: value
            for key, value in getattr(optimizer, "defaults", {}).items()
            if key not in group
        }
    old_rates = changed.get(f"{path}.lr")
    for number, (group, new) in enumerate(zip(groups, fresh, strict=False)):
        old_rate = dict(enumerate(old_rates)).get(number) if type(old_rates) is list else old_rates
        same = {"params", "lr"} if old_rate == new.get("initial_lr", new.get("lr")) else {"params"}
        group |= {key: new[key] for key in new.keys() - same if f"{path}.{key}" in changed}
        # A tensor rate is filled in place, since a scheduler or a compiled step may hold it too.
        for key in [key for key in group if isinstance(group[key], Tensor)]:
            is_held = isinstance(new.get(key), Tensor)
            group[key] = new[key].copy_(group[key]) if is_held else group[key].clone()
    if missing := [name for group in groups for name in group["params"] if name not in parameters]:
        raise ResumeError(f"{path} trained {missing[0]}, which this Trainer does not have")
    for name, value in saved["unnamed"].items():
        if name in parameters:
            parameters[name].copy_(value)

    state = {}
    for group in groups:
        stays_on_host = set(saved["on_host"])
        if not (group.get("fused") or group.get("capturable")):
            stays_on_host.add("step")
        for name in filter(saved["state"].__contains__, group["params"]):
            if f"{name}.shape" not in changed:
                device = parameters[name].device
                state[name] = {
                    key: _copy_to(value, "cpu" if key in stays_on_host else device, copy)
                    for key, value in saved["state"][name].items()
                }
    live_groups = [group | {"params": [parameters[n] for n in group["params"]]} for group in groups]
    set_groups(optimizer, live_groups)
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        optimizer.state.clear()
        optimizer.state.update({parameters[name]: values for name, values in state.items()})
        return
    index = {name: number for number, name in enumerate(n for g in groups for n in g["params"])}
    optimizer.load_state_dict(
        {
            "state": {index[name]: values for name, values in state.items()}
            | _copy_to(saved["other_state"], "cpu"),
            "param_groups": [g | {"params": [index[n] for n in g["params"]]} for g in groups],
            **_copy_to(saved["other"], "cpu"),
        }
    )


def set_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """In place, since a scheduler or a wrapper may refer to a group."""
    for live, group in zip(optimizer.param_groups, groups, strict=False):
        for key in live.keys() - group.keys():
            del live[key]
        live["params"][:] = group["params"]
        live.update(group | {"params": live["params"]})
    kept = min(len(groups), len(optimizer.param_groups))
    optimizer.param_groups[kept:] = groups[kept:]


def _copy_to(value: Any, device: torch.device | str, copy: bool = True) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=copy)
    if type(value) in (list, tuple):
        return type(value)(_copy_to(item, device, copy) for item in value)
    if type(value) is dict:
        return {key: _copy_to(item, device, copy) for key, item in value.items()}
    return value


def sample_schedule(function: Any) -> list[float]:
    """A lambda's values at fixed steps. They show a changed schedule, which its code may not."""
    values = []
    for step in sorted({*range(16), *(int(1.25**power) for power in range(80))}):
        try:
            values.append(float(f"{float(function(step)):.12g}"))  # libm's last bit may differ
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
            break  # the function is not defined past the run's end
    return values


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
    for _ in range(steps):
        scheduler.step()
    groups += added
