"""The settings of a run."""

import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from trainloop.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The `train:` section of a recipe. A step is one optimizer update."""

    seed: int = 0
    # The run ends at whichever comes first. `max_steps` alone cycles through the data.
    epochs: int | None = None
    max_steps: int | None = None
    # Over all processes. None is one per process at the run's first start.
    batches_per_step: int | None = None
    clip_grad_norm: float | None = None
    scheduler_interval: Literal["step", "epoch"] = "step"

    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    device: str = "auto"
    compile: bool = False
    deterministic: bool = True

    # None writes nothing.
    checkpoint_dir: str | Path | None = "ckpt"
    save_every_epochs: int | None = 1
    save_every_steps: int | None = None
    # Safety saves, of which the newest two are kept.
    save_every_minutes: float | None = 10
    keep_last: int | None = None
    # False leaves out frozen weights that never changed, and checks them by hash at a resume.
    save_frozen: bool = True
    # False pauses training for the whole write, and needs no host copy of the state.
    save_in_background: bool = True

    # None evaluates after each epoch.
    eval_every_steps: int | None = None
    monitor: str | None = None
    monitor_mode: Literal["min", "max"] = "min"
    # Evaluations in a row without an improvement that finish the run.
    patience: int | None = None
    log_every_steps: int = 10

    # These save and pause, without touching the schedule.
    stop_at_step: int | None = None
    stop_after_minutes: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            key = f"train.{field.name}"
            value = conform(key, getattr(self, field.name), field.type)
            may_be_zero = field.name in ("seed", "stop_at_step")
            if type(value) in (int, float) and not (value > 0 or may_be_zero and value == 0):
                bound = "0 or more" if may_be_zero else "more than 0"
                raise UsageError(f"{key} must be {bound}, not {value}")
            object.__setattr__(self, field.name, value)
        if self.epochs is None and self.max_steps is None:
            raise UsageError("the run has no length: set train.epochs or train.max_steps")
        if self.patience and not self.monitor:
            raise UsageError("train.patience needs train.monitor, the metric to watch")
        if self.checkpoint_dir == "":
            raise UsageError("train.checkpoint_dir is empty: name a folder, or null for none")
        if scheme := url_scheme(self.checkpoint_dir):
            raise UsageError(
                f"train.checkpoint_dir is a URL ({scheme}://), and trainloop writes only to "
                "folders. Name one on a disk that outlives this machine."
            )

    @property
    def folder(self) -> Path | None:
        return None if self.checkpoint_dir is None else Path(self.checkpoint_dir).expanduser()


def url_scheme(path: str | Path | None) -> str | None:
    """The `s3` of `s3://bucket/run`. Messages show only that, as the rest may hold a password."""
    # One slash is enough, since that is what `Path` makes of two.
    match = re.match(r"([A-Za-z][\w+.:-]+):/", str(path))
    return match[1] if match else None


def is_due(count: int, every: int | None) -> bool:
    return every is not None and count % every == 0


_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text (in quotes, if it looks like something else)",
    Path: "a path",
    type(None): "null",
}


def conform(key: str, value: Any, annotation: Any) -> Any:
    """Check `value` against a simple annotation, making `1e4` an int. Others pass unchecked."""
    allowed = get_args(annotation) or (annotation,)
    if get_origin(annotation) is Literal:
        if isinstance(value, str) and value.lower() in allowed:
            return value.lower()
        if value in allowed:
            return value
        raise UsageError(f"{key} must be one of {', '.join(map(str, allowed))}, not {value!r}")
    is_generic = get_origin(annotation) not in (None, Union, UnionType)
    if is_generic or not all(kind in _TYPE_NAMES for kind in allowed):
        return value
    if hasattr(value, "item"):  # a NumPy scalar, as sweeps produce them
        value = value.item()
    if type(value) in allowed or Path in allowed and isinstance(value, str | os.PathLike):
        return value
    if type(value) is int and float in allowed:
        return float(value)
    if type(value) is float and int in allowed and value.is_integer():
        return int(value)
    expected = " or ".join(_TYPE_NAMES[kind] for kind in allowed)
    raise UsageError(f"{key} must be {expected}, not {value!r}")
