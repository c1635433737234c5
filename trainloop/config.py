"""The settings of a run."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from trainloop.errors import UsageError

# Any other number must be above 0.
_MAY_BE_ZERO = ("seed", "stop_at_step", "skip_nonfinite")
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
# A metric with one of these words in its name is better when higher, unless it has one of the next.
_HIGHER_IS_BETTER = re.compile(
    "acc|accuracy|f1|fscore|auc|auroc|auprc|precision|recall|ap|map|iou|miou|jaccard|dice|bleu|"
    "sacrebleu|rouge(l|lsum)?|meteor|psnr|ssim|reward|mcc|matthews|pearsonr?|spearmanr?|ndcg|mrr|"
    "top|match|em|r2|kappa|win|success"
)
_LOWER_IS_BETTER = re.compile("loss|err|error|mse|mae|rmse|gap|drop|neg|negative|minus")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """A run's settings, and the `train:` section of a recipe. A step is one optimizer update.

    The values are checked when it is built. One of `epochs` and `max_steps` is required.
    """

    seed: int = 0
    """Decides the order of the data, and every random draw during the run."""
    epochs: int | None = None
    """The run ends after so many passes over the data, or at `max_steps` if that comes first."""
    max_steps: int | None = None
    """The run ends after so many steps. Without `epochs`, it cycles through the data."""
    batches_per_step: int | None = None
    """Batches in an update, over all processes. None is one a process at the run's first start."""
    clip_grad_norm: float | None = None
    """Gradients whose norm is larger are scaled down to this."""
    scheduler_interval: Literal["step", "epoch"] = "step"
    """When the scheduler is stepped. `ReduceLROnPlateau` follows `monitor` instead."""
    skip_nonfinite: int = 0
    """How many updates in a row may be skipped for a loss or a gradient that is not finite."""
    skip_steps: Iterable[int | Iterable[int]] = ()
    """Steps to skip, as the logs number them, or `[first, last]` pairs. It is kept as pairs."""

    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    """bf16 and fp16 run forward passes under autocast. tf32 speeds up a GPU's matrix products."""
    device: str = "auto"
    """Such as "cpu" or "cuda:1". "auto" is CUDA or else the CPU, or MPS if not `deterministic`."""
    compile: bool | CompileMode = False
    """Whether to use `torch.compile` on the model, or the name of its mode."""
    deterministic: bool | Literal["warn"] = True
    """Use only deterministic kernels. "warn" lets an operation without one run, and names it."""
    shard: bool | Iterable[str] = False
    """Split the weights over the processes, by the items of `ModuleList`s or by these classes."""
    ordered_sums: bool = True
    """Add gradients in batch order, for the same bits on any number of processes."""

    checkpoint_dir: str | Path | None = "ckpt"
    """The run's folder or URL. A run in it is continued. None writes nothing."""
    work_dir: str | Path | None = None
    """Where a run in a bucket or on a mounted drive works. None is in the user's cache folder."""
    save_every_epochs: int | None = 1
    """Keep a checkpoint after every so many epochs. The last step is always saved."""
    save_every_steps: int | None = None
    """Keep a checkpoint after every so many steps."""
    save_every_minutes: float | None = 10
    """Make a safety save after so long without a checkpoint. Only the newest two are kept."""
    keep_last: int | None = None
    """How many checkpoints to keep, besides the best and the safety saves. None keeps all."""
    save_frozen: bool = True
    """False leaves out frozen weights that never changed, and checks them by hash at a resume."""
    save_in_background: bool = True
    """False pauses training for the whole write, and needs no copy of the state in host memory."""

    eval_every_steps: int | None = None
    """None evaluates after each epoch. The last step is always evaluated."""
    eval_batches: int | None = None
    """Evaluate only so many batches of each loader, over all processes."""
    monitor: str | None = None
    """The metric that decides which checkpoint is the best. A new best is always saved."""
    monitor_mode: Literal["min", "max"] | None = None
    """Whether a lower or a higher `monitor` is better. None is "min", but no accuracy or F1."""
    patience: int | None = None
    """Finish the run after so many evaluations in a row without a new best."""
    log_every_steps: int = 10
    """Write a row of means to the logs after every so many steps."""

    stop_at_step: int | None = None
    """Save and pause at this step, without touching the schedule. `fit` returns normally."""
    stop_after_minutes: float | None = None
    """Save and stop as a signal does, so long after `fit` was called."""

    def __post_init__(self) -> None:
        for field in fields(self):
            key = f"train.{field.name}"
            value = conform(key, getattr(self, field.name), field.type)
            if type(value) in (int, float):
                _check_sign(key, value, may_be_zero=field.name in _MAY_BE_ZERO)
            object.__setattr__(self, field.name, value)
        object.__setattr__(self, "skip_steps", _as_spans(self.skip_steps))
        object.__setattr__(self, "shard", _as_units(self.shard))
        if self.epochs is None and self.max_steps is None:
            raise UsageError("the run has no length: set train.epochs or train.max_steps")
        if self.patience and not self.monitor:
            raise UsageError("train.patience needs train.monitor, the metric to watch")
        if self.monitor and not self.monitor_mode and _sounds_like_a_score(self.monitor):
            raise UsageError(
                f"train.monitor is {self.monitor}, of which the lowest value would count as the "
                'best. Set train.monitor_mode to "max", or to "min" if you mean that.'
            )
        if self.checkpoint_dir == "":
            raise UsageError("train.checkpoint_dir is empty: name a folder, or null for none")
        if url_scheme(self.work_dir):
            raise UsageError("train.work_dir is a URL, and must be a folder on this machine's disk")

    @property
    def folder(self) -> Path | None:
        """`checkpoint_dir` as a path, with `~` expanded. None for a URL."""
        if self.checkpoint_dir is None or url_scheme(self.checkpoint_dir):
            return None
        return Path(self.checkpoint_dir).expanduser()

    @property
    def best_mode(self) -> str:
        """`monitor_mode` with its default."""
        return self.monitor_mode or "min"

    def skips(self, step: int) -> bool:
        """Whether `skip_steps` has this step."""
        spans: Any = self.skip_steps
        return any(first <= step <= last for first, last in spans)


def _sounds_like_a_score(metric: str) -> bool:
    name = metric.rpartition("/")[2]
    # A capital may start a word, as in `valAcc`, or not, as in `mIoU`.
    split_at_capitals = re.sub("(?<=[a-z])(?=[A-Z][a-z]{2})", " ", name)
    words = re.findall("f1|r2|[a-z]+", split_at_capitals.lower())
    is_higher, is_lower = (
        any(map(pattern.fullmatch, words)) for pattern in (_HIGHER_IS_BETTER, _LOWER_IS_BETTER)
    )
    return is_higher and not is_lower


def _as_spans(steps: Any) -> tuple[tuple[int, int], ...]:
    """Sorted `(first, last)` pairs that do not touch, so that equal sets of steps are equal."""
    spans = []
    for entry in _as_list([] if steps is None else steps):
        ends = [conform("a step in train.skip_steps", one, int) for one in _as_list(entry)]
        if len(ends) not in (1, 2) or not 0 < ends[0] <= ends[-1]:
            raise UsageError(
                f"train.skip_steps takes steps from 1 on and [first, last] pairs, not {entry!r}"
            )
        spans.append((ends[0], ends[-1]))
    merged: list[tuple[int, int]] = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            first, last = merged[-1][0], max(last, merged.pop()[1])
        merged.append((first, last))
    return tuple(merged)


def _as_units(shard: Any) -> bool | tuple[str, ...]:
    if isinstance(shard, bool):
        return shard
    names = tuple(one.__name__ if isinstance(one, type) else one for one in _as_list(shard))
    if not names or not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise UsageError(f"train.shard must be true, false or a list of class names, not {shard!r}")
    return names


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _check_sign(key: str, value: float, may_be_zero: bool) -> None:
    if value > 0 or (may_be_zero and value == 0):
        return
    raise UsageError(f"{key} must be {'0 or more' if may_be_zero else 'more than 0'}, not {value}")


def url_scheme(path: str | Path | None) -> str | None:
    """The `s3` of `s3://bucket/run`. Messages show only that, as the rest may hold a password."""
    # One slash is enough, since that is what `Path` makes of two.
    match = re.match(r"([A-Za-z][\w+.:-]+):/", str(path))
    return match[1] if match else None


_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text (in quotes, if it looks like something else)",
    Path: "a path",
    type(None): "null",
}
_SPELLINGS = {"None": "null", "True": "true", "False": "false"}


def conform(key: str, value: Any, annotation: Any) -> Any:
    """Check `value` against a simple annotation, making `1e4` an int. Others pass unchecked."""
    allowed = get_args(annotation) or (annotation,)
    if choices := _choices_of(annotation):
        word = value.lower() if isinstance(value, str) and value not in choices else value
        if word in choices:
            return choices[choices.index(word)]
        listed = ", ".join(_SPELLINGS.get(repr(one), str(one)) for one in choices)
        raise UsageError(f"{key} must be one of {listed}, not {value!r}")
    is_generic = get_origin(annotation) not in (None, Union, UnionType)
    if is_generic or not all(kind in _TYPE_NAMES for kind in allowed):
        return value
    if hasattr(value, "item"):  # a NumPy scalar, as sweeps produce them
        value = value.item()
    if type(value) in allowed or (Path in allowed and isinstance(value, str | os.PathLike)):
        return value
    if type(value) is int and float in allowed:
        return float(value)
    if type(value) is float and int in allowed and value.is_integer():
        return int(value)
    expected = " or ".join(_TYPE_NAMES[kind] for kind in allowed)
    raise UsageError(f"{key} must be {expected}, not {value!r}")


def _choices_of(annotation: Any) -> list[Any]:
    """All values of a `Literal`, alone or joined with `bool` and `None`. Otherwise none."""
    is_union = get_origin(annotation) in (Union, UnionType)
    parts = get_args(annotation) if is_union else (annotation,)
    literals = [part for part in parts if get_origin(part) is Literal]
    others = {bool: (True, False), type(None): (None,)}
    if not literals or any(part not in literals and part not in others for part in parts):
        return []
    return [one for part in parts for one in (get_args(part) or others[part])]
