"""The training loop."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainloop import distributed, evaluation, runtime
from trainloop.config import TrainConfig, is_due
from trainloop.data.batches import count_samples, default_loss, default_weight, to_device
from trainloop.data.source import Source, Window
from trainloop.errors import UsageError
from trainloop.reporting.console import format_values, say
from trainloop.rng import RngStreams
from trainloop.run import building
from trainloop.run.lifecycle import Run
from trainloop.state import RunState
from trainloop.update import LossScaler, Update, as_update

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer:
    """Trains a model so that a stopped run continues to the same bits.

    Whatever a subclass keeps on `self` is saved and restored, unless `transient` names it.
    """

    transient: Iterable[str] = ()

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Callable[..., Optimizer],
        loader: Iterable[Any],
        config: TrainConfig,
        *,
        scheduler: Any = None,
        eval_loader: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
    ) -> None:
        self.config = config
        self.device = runtime.pick_device(config.device)
        distributed.join()
        self.state = RunState(RngStreams(config.seed))
        self.model = building.prepare_model(model, self.device)
        self.optimizer = building.build_optimizer(optimizer, self.model)
        self.loader, self.eval_loader, self.loss_fn = loader, eval_loader, loss_fn
        self.scaler = LossScaler() if config.precision == "fp16" else None
        self._run = Run(self, _DEFAULT_METHODS)
        self.scheduler = self._run.build_scheduler(scheduler)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls.optimizer_step, "is_update"):
            cls.optimizer_step = as_update(cls.optimizer_step)  # type: ignore[method-assign]

    def fit(
        self,
        resume_from: str | Path | None = None,
        *,
        restart: bool = False,
        allow_change: Iterable[str] = (),
    ) -> RunState:
        """Start the run, or continue what is in `checkpoint_dir` or at `resume_from`."""
        with self._run.open(resume_from, restart, allow_change) as run:
            if self.state.evaluation_cut or self.state.finished:  # it may owe an evaluation
                self.__after_step()
            while not run.should_stop():
                self.__step(run.next_window())
                self.__after_step()
        return self.state

    def evaluate(
        self, loader: Any = None, checkpoint: str | Path | None = None
    ) -> dict[str, float]:
        """Score the model, or a checkpoint of it. Either way the Trainer stays as it is."""
        metrics: dict[str, float] = {}
        with self._run.evaluator.session(loader, checkpoint) as sources:
            for prefix, source in sources.items():
                outputs = self.__eval_pass(source)
                if outputs is None:  # not an exception, so that an override still cleans up
                    return defaultdict(lambda: math.nan)
                self.state.rng.use("hooks", self.state.step, part=1)
                metrics |= evaluation.as_numbers(self.eval_metrics(outputs), prefix)
        return metrics

    # What a subclass overrides.

    def compute_loss(self, batch: Any) -> Tensor:
        """The mean loss of one batch."""
        return default_loss(self.model, self.loss_fn, batch)

    def loss_weight(self, batch: Any) -> float:
        """How much the batch counts in its update. It sees the batch before the device does."""
        return default_weight(self.model, self.loss_fn, batch)

    def train_step(self, batches: list[Any]) -> Mapping[str, Any]:
        """One whole update from this process's batches. Returns values to log."""
        loss = self.__accumulate(batches)
        self.optimizer_step()
        return {"loss": loss}

    @as_update
    def optimizer_step(self, optimizer: Optimizer | None = None) -> None:
        """Clip, check, step and zero an optimizer. For the main one, schedule too."""
        optimizer = optimizer or self.optimizer
        update, meter = self._run.current_update(), self._run.meter
        norm = update.clip(optimizer, self.config.clip_grad_norm)
        if not update.is_overflow(norm):
            if norm is not None:
                meter.require_finite("gradient norm", norm)
            if optimizer is self.optimizer:
                meter.replace("lr", optimizer.param_groups[0]["lr"])
                if norm is not None:
                    meter.add("grad_norm", norm)
            update.step(optimizer, closure=lambda: self.__reevaluate(optimizer))
            if optimizer is self.optimizer:
                self.__schedule("step")
        update.release_gradients(optimizer)

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        """Scalars are averaged by `loss_weight`, and per-sample tensors are gathered."""
        return {"loss": self.compute_loss(batch)}

    def eval_metrics(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        """Turn what `eval_step` returned, over all batches and processes, into numbers."""
        if not self._run.is_overridden("eval_metrics"):
            return outputs  # where a per-sample value is an error, and does not just vanish
        return {name: value for name, value in outputs.items() if evaluation.is_scalar(value)}

    def on_epoch_end(self) -> None:
        """Runs on all processes, after the epoch's evaluation and before its checkpoint."""

    def on_log(self, values: dict[str, float]) -> None:
        """Gets each row of metrics.jsonl, on the main process."""

    # What a subclass calls.

    def autocast(self) -> AbstractContextManager[Any]:
        """For forward passes. Never keep it open over `optimizer_step`: it caches weights."""
        dtype = _AUTOCAST_TYPES.get(self.config.precision)
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def backward(self, loss: Tensor, batch: Any = None) -> None:
        """`loss` is the mean over `batch`, or by default over all of this process's batches."""
        update = self._run.current_update()
        weight = update.own_weight if batch is None else self.__weight(batch)
        if weight:
            self._run.meter.require_finite("loss", loss)
        update.backward(loss, weight)

    def log(self, **values: Any) -> None:
        """Add numbers to the next row, averaged since the last one. It causes no device sync."""
        for name, value in values.items():
            self._run.meter.add(name, value)

    def stop(self) -> None:
        """Finish the run after this step, on all processes."""
        self._run.stop_requested = True

    @property
    def writer(self) -> "SummaryWriter":
        """TensorBoard. It writes only during `fit`, and only on the main process."""
        return self._run.board

    # The loop's own parts. Two underscores, so that a subclass may have a `_step` of its own.

    def __step(self, window: Window) -> None:
        state, run = self.state, self._run
        state.rng.use("model", next(iter(window.numbers), state.total_batches))
        weights = [float(self.loss_weight(batch)) for batch in window.batches]
        run.meter.samples += sum(map(count_samples, window.batches))
        batches = [to_device(batch, self.device) for batch in window.batches]
        run.update = update = Update(batches, window.numbers, weights, self.scaler)
        run.meter.step_weight = update.own_weight
        try:
            values = self.train_step(list(batches))
            self.log(**_returned("train_step", {} if values is None else values, Mapping))
        finally:
            run.update = run.meter.step_weight = None
        if self.scaler:
            self.scaler.update(update.overflowed)
        state.step += 1
        state.batch += window.size
        state.total_batches += window.size
        state.epoch_exhausted = window.is_last
        run.finish_step()

    def __accumulate(self, batches: list[Any]) -> Tensor | float:
        """Forward and backward for each batch. Returns their weighted mean loss."""
        update, mean = self._run.current_update(), None
        for place, batch in enumerate(batches):
            if weight := self.__weight(batch):  # or the mean over no targets is NaN
                update.seed_for(batch, place, self.state.rng)
                with self.autocast():
                    loss = _returned("compute_loss", self.compute_loss(batch), Tensor)
                self.backward(loss, batch)
                part = loss.detach()
                if weight != update.own_weight:
                    part = part.float() * (weight / update.own_weight)
                mean = part if mean is None else mean + part
        return 0.0 if mean is None else mean

    def __reevaluate(self, optimizer: Optimizer) -> Tensor:
        """The closure for an optimizer such as LBFGS: the same batches at the current weights."""
        update = self._run.current_update()
        update.release_gradients(optimizer)
        own = float(self.__accumulate(update.batches)) * update.own_weight
        update.collect_gradients(optimizer)
        update.clip(optimizer, self.config.clip_grad_norm)
        return torch.tensor(distributed.total([own])[0] / (update.total_weight or 1))

    def __after_step(self) -> None:
        """Log, evaluate, end the epoch and save, each if it is due."""
        state, config, run = self.state, self.config, self._run
        run.evaluator.was_abandoned = False
        if is_due(state.step, config.log_every_steps) or state.is_at_limit(config):
            self.__log_steps()
        every = config.eval_every_steps
        if is_due(state.step, every) if every else state.epoch_exhausted:
            self.__score(scheduled=True)
        if state.epoch_exhausted and not run.evaluator.was_abandoned:
            self.__end_epoch()
        run.agree()
        is_over = state.is_over(config)
        if is_over and not run.evaluator.was_abandoned:
            self.__log_steps()
            self.__score(scheduled=False)
        state.evaluation_cut = run.evaluator.was_abandoned
        state.finished = is_over and not state.evaluation_cut
        run.checkpointer.save_if_due()

    def __eval_pass(self, source: Source) -> dict[str, Any] | None:
        """None if a signal cut it short."""
        outputs = []
        with closing(source.one_pass()) as windows:
            for window in windows:
                for number, batch in zip(window.numbers, window.batches, strict=True):
                    self.state.rng.use("eval", number)
                    weight = float(self.loss_weight(batch))
                    with self.autocast():
                        values = self.eval_step(to_device(batch, self.device))
                    _returned("eval_step", values, Mapping)
                    outputs.append(evaluation.keep(number, weight, values))
                if not window.is_last and self._run.evaluator.should_abandon():
                    return None
        return evaluation.combine(outputs)

    def __score(self, scheduled: bool) -> None:
        state, config = self.state, self.config
        if self.eval_loader is None or state.evaluated_step == state.step:
            return
        with self._run.evaluator.abandonable():
            metrics = self.evaluate()
        if self._run.evaluator.was_abandoned:
            return
        state.metrics, state.evaluated_step = evaluation.as_numbers(metrics, ""), state.step
        if config.monitor:
            score = evaluation.monitored(state.metrics, config.monitor)
            state.note_score(score, config.monitor_mode, scheduled)
            if scheduled and isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step(score)
        self.__write_row({f"eval/{name}": value for name, value in state.metrics.items()})

    def __end_epoch(self) -> None:
        state, run = self.state, self._run
        means = run.meter.take("epoch")
        self.__schedule("epoch")
        if run.is_overridden("on_epoch_end"):
            state.rng.use("hooks", state.step, part=2)
            with run.data.watching_curriculum():
                self.on_epoch_end()
        self.__write_row({f"epoch/{name}": value for name, value in means.items()})
        if state.evaluated_step == state.step:
            means |= {f"eval/{name}": value for name, value in state.metrics.items()}
        say(f"epoch {state.epoch}, step {state.step}: {format_values(means)}")
        state.epoch, state.batch, state.epoch_exhausted = state.epoch + 1, 0, False

    def __schedule(self, interval: str) -> None:
        follows_monitor = isinstance(self.scheduler, ReduceLROnPlateau)
        if self.scheduler and interval == self.config.scheduler_interval and not follows_monitor:
            self.scheduler.step()

    def __log_steps(self) -> None:
        if values := self._run.meter.take("steps"):
            self._run.progress.describe(f"epoch {self.state.step_epoch}, {format_values(values)}")
            self.__write_row(values | self._run.meter.take_rates())

    def __write_row(self, values: dict[str, float]) -> None:
        state = self.state
        row: dict[str, float] = {"step": state.step, "epoch": state.step_epoch}
        row = row | values | self._run.meter.take("hooks") | row  # the position leads, and wins
        self._run.log_files.add_row(row)
        if distributed.is_main() and self._run.is_overridden("on_log"):
            with state.rng.undone():
                state.rng.use("hooks", state.step)
                self.on_log(row)

    def __weight(self, batch: Any) -> float:
        known = self._run.current_update().weights.get(id(batch))
        return self.loss_weight(batch) if known is None else known


_DEFAULT_METHODS = dict(vars(Trainer))


def _returned(method: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise UsageError(f"{method} must return a {kind.__name__}, not {type(value).__name__}")
    return value
