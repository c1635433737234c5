"""When a run is saved, under which names, and what goes into the checkpoint."""

from typing import Any

from trainloop import distributed
from trainloop.checkpoint import contents, logs, saver
from trainloop.checkpoint.capture import Capture
from trainloop.checkpoint.folder import RunFolder
from trainloop.checkpoint.manifest import MODEL_FILE
from trainloop.checkpoint.origin import Origin
from trainloop.checkpoint.weights import plain
from trainloop.config import TrainConfig, is_due
from trainloop.data.source import Source
from trainloop.hashing import content_hash
from trainloop.reporting.console import say
from trainloop.state import RunState


def kept_names(state: RunState, config: TrainConfig) -> list[str]:
    """The names under which this step is due as a checkpoint that is kept."""
    if state.evaluation_cut:
        return []
    by_step = is_due(state.step, config.save_every_steps) or state.step == config.stop_at_step
    by_epoch = state.batch == 0 and is_due(state.epoch, config.save_every_epochs)
    is_best = state.best is not None and state.best["step"] == state.step
    if (state.finished or is_best) and not (by_step or by_epoch):
        by_step, by_epoch = state.batch != 0, state.batch == 0
    return [f"epoch_{state.epoch - 1}"] * by_epoch + [f"step_{state.step}"] * by_step


class Checkpointer:
    """Every process calls these methods together. The main one does the writing."""

    def __init__(
        self,
        folder: RunFolder | None,
        config: TrainConfig,
        state: RunState,
        origin: Origin,
        data: Source,
        description: dict[str, Any],
    ) -> None:
        self._folder, self._config, self._state = folder, config, state
        self._origin, self._data, self._description = origin, data, description
        self._saver = saver.Saver(folder, config) if folder and distributed.is_main() else None
        self.newest: saver.Saved | None = None

    def capture(self) -> contents.Contents:
        """On the main process, the state of all."""
        is_alone = distributed.size() == 1
        found = Capture(
            self._origin,
            strict=self._folder is not None,
            copies=not is_alone,
            save_frozen=self._config.save_frozen,
        )
        found.own["data"] = self._data.state_dict()
        result = found.contents() if distributed.is_main() else contents.Contents()
        if not is_alone and len(set(distributed.gather(content_hash(found.own)))) > 1:
            result.processes = distributed.gather(found.own)
        return result

    def _encode(self) -> tuple[bytes, saver.Tables]:
        state = self._state
        position = [state.epoch, state.step, state.batch, state.total_batches]
        return contents.encode(self.capture(), position)

    def rehearse(self) -> int:
        """Find what cannot be saved now, not after an hour. Returns a checkpoint's size."""
        text, tables = self._encode()
        return len(text) + sum(
            tensor.nbytes for table in tables.values() for tensor in table.values()
        )

    def save(self, names: list[str], means: dict[str, Any], marks: logs.Marks | None) -> None:
        """Without `names` it is a safety save."""
        state, is_safety = self._state, not names
        names = names or [f"step_{state.step}" + "_unevaluated" * state.evaluation_cut]
        if state.best is not None:
            is_best = state.best["step"] == state.step
            state.best.setdefault(
                "checkpoint", names[0] if is_best else f"step_{state.best['step']}"
            )
        self.collect(wait=True)
        text, tables = self._encode()
        if self._saver and self._folder:
            record = {"names": names, "state": state.to_json(), **self._description}
            record["logs"] = {"marks": marks or logs.marks(self._folder.path), "means": means}
            self._saver.start(record, text, tables, self._trained(), is_safety)

    def _trained(self) -> list[str]:
        model = self._origin.get("model")
        return [plain(name) for name, p in model.named_parameters() if p.requires_grad]

    def collect(self, wait: bool) -> None:
        """Raises the error of a background save."""
        if self._saver and (saved := self._saver.collect(wait)):
            self.newest = saved
            if saved.twin:
                say(f"{saved.path} reproduced the earlier run bit for bit, so one copy is kept.")

    def digest(self) -> str:
        """For a state that was not saved."""
        text, tables = self._encode()
        saver.check_finite(tables.get(MODEL_FILE, {}), self._trained(), self._state.step)
        return distributed.on_main(lambda: saver.digest(text, tables))

    def close(self, cancel: bool) -> None:
        if self._saver:
            self._saver.close(cancel)
