"""Which device a run uses, and which of the user's modules go there."""

import inspect
import os
import socket
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trainloop import sharded
from trainloop.config import TrainConfig
from trainloop.data.batches import tensors_in
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.tracking.parts import Parts

# The tensors that a subclass's `__init__` has sent to the CPU.
_sent_to_cpu: Any = WeakIdKeyDictionary()
_APPLY = nn.Module._apply.__code__


def pick_device(config: TrainConfig) -> torch.device:
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and processes.size() == 1,
        "cpu": True,
    }
    choices = [kind for kind in present if present[kind]]
    name = config.device.lower()
    if name == "auto":
        # Some of MPS's kernels differ from run to run, even where torch is asked to refuse those.
        name = next(kind for kind in choices if kind != "mps" or not config.deterministic)
    kind, _, index = name.partition(":")
    if kind not in choices or (index and not index.isdigit()):
        raise UsageError(
            f"train.device is {config.device!r}, but this machine has {', '.join(choices)}"
        )
    if kind != "cuda":
        return torch.device(kind)
    # cuBLAS reads this once, at its first call.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    number = int(index or os.getenv("LOCAL_RANK") or torch.cuda.current_device())
    if number >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"train.device asks for GPU {number}, but this machine has {count}. "
            "Start at most one process for each GPU."
        )
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


def refuse_shared_gpu(device: torch.device) -> None:
    """NCCL would hang or fail at the first exchange. All processes must call this."""
    if processes.size() == 1:
        return
    gpus = processes.gather(_identity_of(device) if device.type == "cuda" else None)
    for rank, gpu in enumerate(gpus):
        if gpu and gpus.index(gpu) < rank:
            raise UsageError(
                f"processes {gpus.index(gpu)} and {rank} would share one GPU. Leave the number out "
                "of train.device, and start at most one process for each GPU."
            )


def _identity_of(gpu: torch.device) -> str:
    """Not its number alone, since a scheduler may show each process its own GPU as number 0."""
    try:
        return str(torch.cuda.get_device_properties(gpu).uuid)
    except Exception:  # not every build has a UUID
        return f"{socket.gethostname()} {os.getenv('CUDA_VISIBLE_DEVICES')} {gpu.index}"


def refuse_spread(name: str, module: nn.Module) -> None:
    """Moving it to one device would undo what made it fit."""
    places = {str(tensor.device) for tensor in _tensors_of(module) if not tensor.is_cpu}
    for layer in module.modules():  # accelerate moves the inputs by this map, wherever weights are
        if len(mapped := set(map(str, vars(layer).get("hf_device_map", {}).values()))) > 1:
            places = mapped
    if len(places) > 1 or "meta" in places:
        remedy = "Load it whole, without a device_map"
        if name != "model":
            remedy += f", or if it never changes, add {name!r} to `transient` to leave it there"
        raise UsageError(
            f"{name} is on {' and '.join(sorted(places))}, and trainloop trains on one device for "
            f"each process. {remedy}."
        )


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def modules_to_move(parts: Parts) -> dict[str, nn.Module]:
    """All but those that `__init__` has sent to the CPU."""
    found = {}
    for name, module in parts.modules.items():
        refuse_spread(name, module)
        on_cpu = [one for one in list(module.parameters()) or module.buffers() if one.is_cpu]
        if not on_cpu or any(tensor not in _sent_to_cpu for tensor in on_cpu):
            found[name] = module
    return found


def move_parts(parts: Parts, device: torch.device) -> None:
    for module in modules_to_move(parts).values():
        if not any(map(sharded.is_sharded, module.parameters())):
            module.to(device)
            continue
        for tensor in _tensors_of(module):  # `to` would give each shard another object
            if not sharded.is_sharded(tensor):
                tensor.data = tensor.data.to(device)
    for parameter in filterfalse(sharded.is_sharded, parts.loose_parameters):
        parameter.data = parameter.data.to(device)
    # Adagrad makes its state when it is built. A step count has no dimension, and stays.
    for optimizer in parts.all_optimizers:
        for parameter, state in vars(optimizer).get("state", {}).items():
            if isinstance(parameter, Tensor) and isinstance(state, dict):
                moving = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.ndim}
                state.update({key: one.to(parameter.device) for key, one in moving.items()})


def noting_moves_to_cpu(initialise: Callable[..., None]) -> Callable[..., None]:
    """Wraps an `__init__`, to tell a module that is sent to the CPU from one merely built there."""

    @wraps(initialise)
    def __init__(*args: Any, **kwargs: Any) -> None:
        if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
            return initialise(*args, **kwargs)
        with _MovesToCpu():
            return initialise(*args, **kwargs)

    return __init__


class _MovesToCpu(TorchFunctionMode):
    """Sees each call of torch's, and so each tensor that `Module.cpu` moves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Libraries call `to("cpu")` on what they have just loaded, which says nothing.
        is_sent = func is Tensor.cpu or (func is Tensor.to and result.is_cpu and not args[0].is_cpu)
        # A module is moved by `_apply`. Any other call only makes a copy.
        if is_sent and any(
            one.f_code is _APPLY for one, _ in traceback.walk_stack(inspect.currentframe())
        ):
            _sent_to_cpu[args[0]] = _sent_to_cpu[result] = True
        return result


@contextmanager
def naming_moved_module(modules: Mapping[str, nn.Module], device: torch.device) -> Iterator[None]:
    """Explain torch's error for mixed devices, where a moved module was given a CPU tensor."""
    try:
        yield
    except RuntimeError as error:
        if device.type == "cpu" or not any(w in str(error) for w in ("same device", "be the same")):
            raise
        names = {
            id(layer): name
            for root, module in modules.items()
            for name, layer in module.named_modules(prefix=root)
            if not all(tensor.is_cpu for tensor in _tensors_of(layer))
        }
        for frame, _ in traceback.walk_tb(error.__traceback__):
            name, inputs = names.get(id(frame.f_locals.get("self"))), frame.f_locals.get("args")
            inputs = tensors_in([inputs, frame.f_locals.get("kwargs")]).values()
            if name and inputs and all(tensor.is_cpu for tensor in inputs):
                raise UsageError(
                    f"self.{name} got tensors on the CPU, but has been moved to {device}, as each "
                    "module on the Trainer is. Give it tensors on self.device, or keep it on the "
                    f"CPU: call self.{name}.cpu() in __init__."
                ) from error
        raise
