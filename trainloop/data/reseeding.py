"""Makes the generators that a pipeline holds follow a stream, as the global ones do."""

from collections.abc import Callable
from typing import Any

from trainloop import rng
from trainloop.data.search import generators, members_of, slots
from trainloop.hashing import content_hash


class Reseeder:
    def __init__(self, roots: dict[str, Any], skip: Any = None) -> None:
        self._roots, self._skip = roots, skip
        self.search()
        # Those that were seeded alike stay alike, as for an image and its mask.
        first_with: dict[str, str] = {}
        self._twins = {
            path: first_with.setdefault(content_hash(generator), path)
            for path, generator in self._generators.items()
        }

    def search(self) -> None:
        found = slots(self._roots, self._skip)
        self._generators = generators(found)
        objects = (slot.value for slot in found if not isinstance(slot.value, dict))
        owners = [owner for owner, _ in map(members_of, objects) if owner is not None]
        # Where a generator that is made on first use can appear.
        self._owners, self._sizes = owners, list(map(len, owners))
        self._vacant = [(owner, key) for owner in owners for key in owner if owner[key] is None]

    def seed(self, stream: rng.Stream, counter: int) -> None:
        stream.use(counter)
        for path, generator in self._generators.items():
            rng.reseed(generator, rng.derive(stream.seed(counter), self._twins.get(path, path)))

    def run(self, stream: rng.Stream, counter: int, load: Callable[[], Any]) -> Any:
        """`load` runs again if it has made a generator, which was then not seeded."""
        self.seed(stream, counter)
        result = load()
        if list(map(len, self._owners)) != self._sizes or (
            self._vacant and any(owner.get(key) is not None for owner, key in self._vacant)
        ):
            before = self._generators.keys()
            self.search()
            if self._generators.keys() - before:
                return self.run(stream, counter, load)
        return result
