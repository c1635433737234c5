"""Randomness as a function of position.

The derivations here are part of the checkpoint format: changing one changes every run.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_HAS_MPS = torch.backends.mps.is_available()


def derive(*parts: object) -> int:
    """A 64-bit key for this combination of names and numbers."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def seed_of(state: torch.Tensor) -> int:
    """Generators on different kinds of device cannot take each other's state, but a seed of it."""
    return derive(state.tolist())


def seed_everything(seed: int) -> None:
    """Seed the global generators, so that the initial weights are repeatable."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class SeedStream:
    """Seeds for the global generators, numbered by a counter.

    The CPU generator reads only 32 bits of a seed, where hashes would collide within 100,000
    batches. An odd stride is a bijection, so no seed repeats within 2**30 counts.
    """

    def __init__(self, *key: object) -> None:
        self._offset = derive(*key)
        self._stride = derive(*key, "stride") | 1

    def seed(self, counter: int, slot: int = 0) -> int:
        """Each count has four seeds, and `slot` picks one."""
        return (self._offset + self._stride * (4 * counter + slot)) % 2**63

    def use(self, counter: int) -> None:
        """Seed the global generators of torch, NumPy and `random`."""
        # All three are Mersenne Twisters, so each gets a seed of its own.
        seed = self.seed(counter)
        torch.default_generator.manual_seed(seed)
        np.random.seed(self.seed(counter, slot=1) % 2**32)
        random.seed(self.seed(counter, slot=2))
        if device := _device_in_use():
            device.manual_seed(seed)


def _device_in_use() -> Any:
    """`torch.cuda` or `torch.mps`, whose generator is one of the global ones. Or else None."""
    if torch.cuda.is_initialized():
        return torch.cuda
    return torch.mps if _HAS_MPS and torch.utils.data.get_worker_info() is None else None


class RngStreams:
    """A run's streams, and the named generators that are saved with it."""

    def __init__(self, seed: int, rank: int = 0) -> None:
        self.seed, self._rank = seed, rank
        self.generators: dict[str, torch.Generator] = {}
        self._streams: dict[tuple[str, int], SeedStream] = {}

    def use(self, name: str, counter: int, substream: int = 0) -> None:
        """Seed the global generators from a stream. Each use in a step has its own substream."""
        if (name, substream) not in self._streams:
            self._streams[name, substream] = SeedStream(self.seed, name, substream)
        self._streams[name, substream].use(counter)

    def generator(self, name: str, device: torch.device | str | None = None) -> torch.Generator:
        """A generator that is seeded by its name, and saved. Each process has its own.

        It is made on the CPU unless `device` is given.
        """
        if (saved := self.generators.get(name)) is None:
            seed = derive(self.seed, "generator", name, self._rank)
            self.generators[name] = torch.Generator(device or "cpu").manual_seed(seed)
        elif device and saved.device.type != torch.device(device).type:  # the run has moved
            self.generators[name] = torch.Generator(device).manual_seed(seed_of(saved.get_state()))
        return self.generators[name]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Take back every draw, so that evaluating or logging more often changes nothing."""
        states = {name: (one, one.get_state()) for name, one in self.generators.items()}
        try:
            with keep_globals():
                yield
        finally:
            for name in self.generators.keys() - states.keys():
                del self.generators[name]
            for name, (generator, state) in states.items():
                self.generators[name] = generator.set_state(state)


def _swap_globals(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Set the states of the global generators, and return those that they had."""
    # Swapping NumPy's bit generator costs 1 µs, where copying its state costs 90.
    numpy: Any = np.random
    device = _device_in_use()
    on_device = device.get_rng_state() if device else None
    previous = torch.get_rng_state(), numpy.get_bit_generator(), random.getstate(), on_device
    if device and state[3] is not None:
        device.set_rng_state(state[3])
    torch.set_rng_state(state[0])
    numpy.set_bit_generator(state[1])
    random.setstate(state[2])
    return previous


# Valid states to start from. They are seeded before anything draws from them.
_ANY_TORCH_STATE, _ANY_PYTHON_STATE = torch.get_rng_state(), random.getstate()


class PrivateGlobals:
    """A state of the global generators for one sampler or stream alone.

    What it draws inside `run` does not depend on what training draws between two such calls.
    """

    def __init__(self, stream: SeedStream, counter: int) -> None:
        self._state = _ANY_TORCH_STATE, np.random.MT19937(0), _ANY_PYTHON_STATE, None
        self.run(stream.use, counter)

    def adopt_current(self) -> None:
        """Go on from the state that the global generators have now."""
        self._state = _swap_globals(self._state)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        outer = _swap_globals(self._state)
        try:
            return function(*args)
        finally:
            self._state = _swap_globals(outer)


@contextmanager
def keep_globals() -> Iterator[None]:
    """Put the global generators back afterwards."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def is_generator(value: object) -> bool:
    return isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def continue_from(generator: Any, other: Any) -> None:
    """Take on the other's state, or a seed of it where that is on another kind of device."""
    if isinstance(other, torch.Generator) and other.device.type != generator.device.type:
        generator.manual_seed(seed_of(other.get_state()))
    else:
        set_state(generator, get_state(other))


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(seed).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)
