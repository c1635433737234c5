"""Makes the generators that a pipeline holds follow a stream, as the global ones do."""

from collections.abc import Callable
from typing import Any

from trainloop import rng
from trainloop.data.search import generators, global_generators, members_of, places
from trainloop.hashing import content_hash


class Reseeder:
    """Seeds each generator under `roots` from a batch's number and the generator's path.

    So an augmentation with a generator of its own gives the same in any worker and after a resume.
    """

    def __init__(self, roots: dict[str, Any], skip: Any = None) -> None:
        self.roots, self._skip = roots, skip
        self.search()
        # Those that were seeded alike stay alike, as for an image and its mask.
        first_with: dict[str, str] = {}
        self._twins = {
            path: first_with.setdefault(content_hash(generator), path)
            for path, generator in self._generators.items()
        }

    def search(self) -> None:
        """Find the generators anew."""
        found = places(self.roots, self._skip)
        self._generators = generators(found) | global_generators(found)
        objects = (place.value for place in found if not isinstance(place.value, dict))
        owners = [owner for owner, _ in map(members_of, objects) if owner is not None]
        # A generator that is made on first use is a new attribute, or takes the place of a None.
        self._owners, self._sizes = owners, list(map(len, owners))
        self._vacant = [(owner, key) for owner in owners for key in owner if owner[key] is None]

    def seed(self, stream: rng.SeedStream, counter: int) -> None:
        stream.use(counter)
        for path, generator in self._generators.items():
            rng.reseed(generator, rng.derive(stream.seed(counter), self._twins.get(path, path)))

    def run(self, stream: rng.SeedStream, counter: int, load: Callable[[], Any]) -> Any:
        """`load` runs again if it has made a generator, which was then not seeded."""
        self.seed(stream, counter)
        result = load()
        if self._may_have_new_generator():
            before = self._generators.keys()
            self.search()
            if self._generators.keys() - before:
                return self.run(stream, counter, load)
        return result

    def _may_have_new_generator(self) -> bool:
        if list(map(len, self._owners)) != self._sizes:
            return True
        return any(owner.get(key) is not None for owner, key in self._vacant)
