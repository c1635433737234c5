"""One module's weights out of a checkpoint, for `load_weights` and `export`."""

from pathlib import Path
from typing import Any

from torch import nn

from trainloop import secrets
from trainloop.checkpoint import format
from trainloop.errors import ResumeError, suggest
from trainloop.tracking import modules
from trainloop.tracking.captured import Reference


def read_weights(checkpoint: str | Path, module: str = "model") -> dict[str, Any]:
    """The weights of `model`, or of another module on the Trainer, such as `ema.module`."""
    found = format.read_weights(checkpoint, only_model=module.split(".")[0] == "model")
    by_name = {path.removeprefix("trainer."): weights for path, weights in found.items()}
    # `ema.module` is a part of `ema`, and its weights are those that start with "module.".
    owner = next((name for name in by_name if f"{module}.".startswith(f"{name}.")), "")
    prefix = f"{module}.".removeprefix(f"{owner}.")
    chosen = {
        n.removeprefix(prefix): w for n, w in by_name.get(owner, {}).items() if n.startswith(prefix)
    }
    if not chosen:
        raise ResumeError(
            f"{secrets.hide(str(checkpoint))} holds no module {module}. {suggest(module, by_name)}"
        )
    # A weight that two modules share is stored under the first of them.
    everything = {f"{path}.{name}": w for path in found for name, w in found[path].items()}
    return {
        name: everything.get(value.name, value) if isinstance(value, Reference) else value
        for name, value in chosen.items()
    }


def load_weights(model: nn.Module, checkpoint: str | Path, module: str = "model") -> nn.Module:
    """Load only the weights from a checkpoint, to start a new run from them or to use them.

    Args:
        model: It is filled in place, and returned. Every name and shape must match.
        checkpoint: A checkpoint's path or URL, or a run's for its newest one.
        module: The Trainer's attribute whose weights to take, or a part of it: "ema.module".
    """
    modules.restore(model, read_weights(checkpoint, module), module)
    return model
