"""Three writers race for one run, and a seeded choice decides who makes each call to the store."""

import random
import threading

import pytest

from trainloop.checkpoint import mirror
from trainloop.checkpoint.mirror import Mirror, Superseded, keys_of
from trainloop.checkpoint.store import StoreError


class Killed(BaseException):
    pass


class World:
    """One thread runs at a time. A call may fail, and its request may still arrive, much later."""

    def __init__(self, seed):
        self.keys, self.late, self.acknowledged = {}, [], set()
        self.chooser, self.turns = random.Random(seed), {}
        self.returned, self.errors = threading.Semaphore(0), []

    def run(self, programs):
        for program in programs:
            thread = threading.Thread(target=self._live, args=[program], daemon=True)
            self.turns[thread] = threading.Semaphore(0)
            thread.start()
        while self.turns:
            thread = self.chooser.choice(list(self.turns))
            for _ in range(self.chooser.choice([1, 1, 2, 5, 12])):
                if thread in self.turns:
                    self.turns[thread].release()
                    self.returned.acquire()
            if self.late and self.chooser.random() < 0.1:
                self.late.pop(0)()
            self.assert_nothing_is_lost()
        assert not self.errors

    def _live(self, program):
        self.turns[threading.current_thread()].acquire()
        try:
            program()
        except (Killed, Superseded):
            pass
        except BaseException as error:
            self.errors.append(error)
        del self.turns[threading.current_thread()]
        self.returned.release()

    def wait_for_turn(self):
        turn = self.turns[threading.current_thread()]
        self.returned.release()
        turn.acquire()

    def assert_nothing_is_lost(self):
        (reader := Mirror(Store(self.keys))).read()
        assert keys_of(reader.index) <= self.keys.keys()
        assert self.acknowledged <= set(reader.index["waiting"])


class Store:
    label, is_mount = "the store", False

    def __init__(self, keys):
        self.keys = keys

    def list(self, folder, is_deep=False):
        return {key: len(data) for key, data in self.keys.items() if key.startswith(folder)}

    def read(self, key, start, size):
        if key not in self.keys:
            raise FileNotFoundError(key)
        return self.keys[key]


class RacingStore(Store):
    def __init__(self, world):
        super().__init__(world.keys)
        self.world = world

    def list(self, *args, **kwargs):
        self.world.wait_for_turn()
        return super().list(*args, **kwargs)

    def read(self, *args):
        self.world.wait_for_turn()
        return super().read(*args)

    def put(self, key, data, on_bytes=None):
        self._change(
            lambda: self.keys.update({key: data}), lambda: self.keys.update({key: data[:9]})
        )

    def delete(self, key):
        self._change(lambda: self.keys.pop(key, None), lambda: None)

    def _change(self, whole, torn):
        self.world.wait_for_turn()
        luck = self.world.chooser.random()
        if luck < 0.01:
            torn()
            raise Killed
        if luck < 0.04:
            self.world.late.append(whole)
            raise Killed if luck < 0.02 else StoreError("no answer")
        whole()


def write(kind, world):
    """Each commit prunes the checkpoint before it. `waiting` lists all that led up to it."""
    own = kind(RacingStore(world))
    try:
        own.read()
        own.claim()
    except StoreError:
        return
    for step in range(4):
        try:
            at = f"checkpoints/step_{step}.{own.new_stamp()}"
            own.put(f"{at}/safety", b"numbers", None)
            checkpoints = {f"step_{step}": {"at": at, "files": {"safety": 7}}}
            own.commit(
                own.index | {"checkpoints": checkpoints, "waiting": [*own.index["waiting"], at]}
            )
            world.acknowledged.add(at)
            own.clean(is_thorough=step % 2 == 0)
        except StoreError:
            continue


def race(kind, seed):
    world = World(seed)
    world.run([lambda: write(kind, world)] * 3)
    return len(world.acknowledged)


@pytest.fixture(autouse=True)
def _one_call_at_a_time(monkeypatch):
    monkeypatch.setattr(mirror, "side_by_side", lambda *arguments: list(map(*arguments)))
    ids = random.Random(0)
    monkeypatch.setattr(mirror.secrets, "token_hex", lambda size: ids.randbytes(size).hex())


def test_no_acknowledged_checkpoint_is_lost():
    assert sum(race(Mirror, seed) for seed in range(1000)) > 3000


class WithoutTheSecondRead(Mirror):
    def read(self):
        return self.writer is None and super().read()


class WithoutTheCheckAfterThePut(Mirror):
    def check(self, just_put=None):
        return super().check() if just_put is None else []


@pytest.mark.parametrize("kind", [WithoutTheSecondRead, WithoutTheCheckAfterThePut])
def test_each_half_of_the_fence_is_needed(kind):
    with pytest.raises(AssertionError):
        for seed in range(1000):
            race(kind, seed)
