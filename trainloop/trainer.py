"""The Trainer and its loop: all that happens to the user's model, from top to bottom."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainloop import parallel
from trainloop.config import TrainConfig
from trainloop.data import loss_probe, weighing
from trainloop.data.batches import count_samples, count_tokens, default_loss, to_device
from trainloop.data.loader import is_data_of, open_source
from trainloop.data.source import Position, Source, Window
from trainloop.errors import UsageError
from trainloop.parallel import processes
from trainloop.reporting.console import format_values, say
from trainloop.reporting.logs import Logs
from trainloop.reporting.meter import Meter
from trainloop.rng import RngStreams
from trainloop.run import (
    eval_checks,
    mistakes,
    placement,
    probes,
    runtime,
    schedule_free,
    scheduling,
    scores,
    spreading,
)
from trainloop.run.attempt import Attempt
from trainloop.run.data_watch import DataWatch
from trainloop.run.evaluation import EvalSources, borrowing_checkpoint, eval_mode, switch_modes
from trainloop.run.factories import SchedulerFactory, build_optimizer
from trainloop.run.gradients import clear_gradients, clip_gradients
from trainloop.run.observer import Observer
from trainloop.run.opening import Request, open_run
from trainloop.run.plan import Plan, make_plan
from trainloop.run.rollback import Rollback
from trainloop.run.rounds import Rounds
from trainloop.run.step_guard import StepGuard
from trainloop.run.tracking import Tracking, describe_run
from trainloop.run.update import LossScaler, Update, Verdict
from trainloop.state import RunState, is_due
from trainloop.tracking import code, own_values
from trainloop.tracking.optimizers import is_optimizer, keeps_sample_gradients
from trainloop.tracking.parts import Parts
from trainloop.tracking.tracker import SHALLOW_CELLS, Roots, Tracker

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Each hook has a substream of its own in the "hooks" stream of random numbers.
_ON_LOG, _EVAL_METRICS, _ON_EPOCH_END = range(3)


class Trainer:
    """Trains a model so that a stopped run continues to the same bits.

    Whatever a subclass keeps on `self` is saved and restored, unless `transient` names it.

    Args:
        model: It is moved to the device and put in training mode.
        optimizer: An optimizer, or a callable that takes the model's parameters. A callable with
            a `model` argument gets the model.
        loader: A `SeededLoader`, a `DataLoader` or an iterable of batches.
        config: The run's settings.
        scheduler: A scheduler, or a callable that takes the optimizer and, if it asks for that,
            the number of steps in the schedule.
        eval_loader: A loader, or a dict of loaders whose names prefix their metrics.
        loss_fn: Takes the model's output and the targets, for `(inputs, targets)` batches.
    """

    transient: Iterable[str] = ()
    """Attributes that are neither saved nor compared, such as `"tracker"` or `"args.resume"`."""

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
        self.config = self.__built_with = config
        self.device = placement.pick_device(config)
        """Where the model and each batch are."""
        self.__parallel = parallel.connect(config)
        placement.refuse_shared_gpu(self.device)
        self.state = RunState(RngStreams(config.seed, processes.rank()))
        """Where the run is."""
        mistakes.check_model(model)
        placement.refuse_spread("model", model)
        self.model = self.__parallel.accept(model, self.device)
        self.model.train()
        self.optimizer = build_optimizer(optimizer, self.model)
        self.loader, self.eval_loader, self.loss_fn = loader, eval_loader, loss_fn
        self.scaler = LossScaler() if config.precision == "fp16" else None
        """The loss scale under fp16, and otherwise None."""

        # The loop's own names have two underscores, which leaves all others to a subclass.
        # A new one must be added to _UNTRACKED_ATTRIBUTES, at the end of this file.
        self.__data = open_source(loader, config.seed, "data")
        self.__eval_data = EvalSources()
        self.__scheduler_factory = SchedulerFactory(scheduler, self.optimizer)
        self.scheduler = self.__scheduler_factory.build(config, self.__data)
        self.__meter = Meter(self.state)
        self.__logs = Logs(self.state)

        # Only `verify` sets one.
        self.__observer: Observer | None = None
        # None until this Trainer has trained or been restored.
        self.__tracking: Tracking | None = None
        # The ids that a subclass's `__init__` has made, which a resume keeps. See `own_values`.
        self.__made_ids: set[Any] = set()
        # An error may have left the state half-way through a step or a restore.
        self.__is_torn = False
        # Whether `optimizer_step` may draw random numbers, and so needs to be seeded.
        self.__may_draw_in_update = True
        # A finished run leaves a schedule-free optimizer in eval mode, and this takes that back.
        self.__to_training_weights: Callable[[], None] = schedule_free.use_scored_weights([])
        # The call of `fit` and the step that are under way.
        self.__attempt: Attempt | None = None
        self.__guard: StepGuard | None = None
        self.__update: Update | None = None

    def fit(
        self,
        resume_from: str | Path | None = None,
        *,
        restart: bool = False,
        allow_change: Iterable[str] = (),
    ) -> RunState:
        """Start the run, or continue the one in `checkpoint_dir`. Returns where it has got to.

        Args:
            resume_from: A checkpoint to continue from instead. Later ones are set aside.
            restart: Start over, and set the folder's run aside.
            allow_change: Settings that may differ from the saved ones, such as "optimizer.lr".

        Raises:
            Interrupted: A signal or the time limit stopped the run, which is saved.
            ResumeError: The run cannot go on from the checkpoint. Its folder is unchanged.
        """
        with self.__open(Request.of(resume_from, restart, allow_change)) as attempt:
            # An evaluation is owed if a signal cut it, or if the run was shortened to this step.
            if self.state.evaluation_cut or self.state.finished:
                self.__after_step(attempt)
            self.__show_state(attempt)
            while not attempt.should_stop():
                self.__step(attempt)
                self.__after_step(attempt)
                self.__show_state(attempt)
            attempt.conclude()
            self.__is_torn = False
            if self.state.finished:
                optimizers = attempt.parts.optimizers.values()
                self.__to_training_weights = schedule_free.use_scored_weights(optimizers)
        attempt.raise_if_interrupted()
        return self.state

    @contextmanager
    def __open(self, request: Request) -> Iterator[Attempt]:
        """Get the model ready, and bring it to where the run was."""
        config, state, data = self.config, self.state, self.__data
        has_trained = self.__tracking is not None
        if self.__attempt:
            raise UsageError("fit is already running on this Trainer")
        mistakes.check_config(config, self.__built_with)
        mistakes.check_setup(config, self.scaler, self.scheduler, self.eval_loader)
        with ExitStack() as stack:
            opening = stack.enter_context(
                open_run(config, self.device, request, has_trained, self.__is_torn)
            )
            stack.enter_context(self.__parallel.running())
            stack.enter_context(closing(data))
            stack.enter_context(closing(self.__eval_data))
            self.__to_training_weights()
            parts = self.__prepare_parts()
            stack.enter_context(placement.naming_moved_module(parts.modules, self.device))
            watch = self.__tracking.data.renewed() if self.__tracking else self.__watch_data(parts)
            data.curriculum = watch.curricula[0]
            plan = make_plan(opening, state, data)
            if not has_trained:
                self.scheduler = self.__scheduler_factory.fit_to(
                    config, data, plan.batches_per_step, self.scheduler
                )
            tracking = self.__tracking or self.__start_tracking(watch)
            description = describe_run(config, plan, tracking, self.__eval_data, self.eval_loader)
            is_read = code.names_in_use(tracking.tracker.baseline.code)
            self.__name_mistakes(plan, parts, is_read)
            attempt = Attempt(
                opening,
                plan,
                description,
                tracking,
                parts,
                state,
                data,
                self.__meter,
                self.__logs,
                self.__parallel,
            )
            if self.eval_loader is not None:
                self.__try_evaluation(attempt, plan)
            attempt = attempt.taken_over()
            saved = attempt.read_checkpoint()

            self.__tracking, self.__is_torn, self.__attempt = tracking, True, attempt
            stack.callback(self.__forget_attempt)
            stack.push(attempt.close)
            attempt.begin(saved, self.__is_overridden("train_step"))
            del saved  # it keeps the checkpoint's files mapped
            stack.enter_context(self.__guard_updates(parts, is_read))
            yield attempt

    def __name_mistakes(self, plan: Plan, parts: Parts, is_read: Callable[[str], bool]) -> None:
        has_custom_step = self.__is_overridden("train_step")
        mistakes.check_batches_per_process(plan, self.__data, parts, has_custom_step)
        mistakes.check_optimizers(self.config, parts, plan.batches_per_step)
        if plan.is_first_start:
            mistakes.check_hooks(type(self), is_read)

    def __try_evaluation(self, attempt: Attempt, plan: Plan) -> None:
        """Find now what would otherwise fail only at the first evaluation."""
        config, watch = self.config, attempt.tracking.data
        opened = self.__eval_data.open(self.eval_loader, config.seed, keep_open=False)
        with watch.evaluating(), watch.loading(), opened as sources:
            eval_checks.check(sources, self.__data, config, plan)
            # An override of `evaluate` may add metrics, and a trial would use up an iterator.
            can_try = not any(source.holds_iterator for source in sources.values())
            if attempt.has_new_monitor and can_try and not self.__is_overridden("evaluate"):
                is_custom = any(map(self.__is_overridden, ("eval_step", "eval_metrics")))
                trial = partial(self.__trial, attempt.parts)
                texts = attempt.tracking.tracker.baseline.code.names
                probes.check_monitor(
                    config, sources, self.__eval_batch, self.__metrics_of, trial, is_custom, texts
                )

    def __trial(self, parts: Parts) -> AbstractContextManager[None]:
        return probes.trial(self.__roots(), parts, self.state, self.__meter)

    def __guard_updates(
        self, parts: Parts, is_read: Callable[[str], bool]
    ) -> AbstractContextManager[None]:
        """Decide whether updates are seeded, and forbid `optimizer.step()` where it is wrong."""
        # torch's own optimizers draw no random numbers, but any other code may.
        is_torchs = type(self.optimizer).__module__.startswith("torch.optim.")
        is_custom = self.__is_overridden("train_step") or self.__is_overridden("optimizer_step")
        self.__may_draw_in_update = is_custom or not is_torchs
        is_shared = self.__parallel.exchanges_gradients
        config = self.config
        has_duties = bool(
            self.scaler or config.clip_grad_norm or config.skip_nonfinite or is_shared
        )
        self.__guard = StepGuard(parts, is_read, has_duties, bool(self.scheduler), is_shared)
        return self.__guard.listening(lambda: self.__update)

    def __forget_attempt(self) -> None:
        self.__attempt = self.__guard = None

    def __prepare_parts(self) -> Parts:
        """Move each module on `self` to the device, make the processes agree on it, and compile."""
        parts = spreading.prepare(self.__roots(), self.__parallel, self.device)
        if self.device.type != "cpu" and self.__tracking is None:
            switch_modes(parts.modules.values())  # at which transformers picks the device's kernels
        is_compiled = self.model._compiled_call_impl or hasattr(self.model, "_orig_mod")
        if (mode := self.config.compile) and not is_compiled:
            # In place, so its attributes and its weights' names stay.
            self.model.compile(**{} if mode is True else {"mode": mode})
        return parts

    def __roots(self) -> Roots:
        """Where the search for state starts."""
        is_data = is_data_of(self.loader, self.eval_loader)
        return Roots(
            self, _UNTRACKED_ATTRIBUTES, lambda one: is_data(one) or self.__logs.is_board(one)
        )

    def __watch_data(self, parts: Parts) -> DataWatch:
        has_hooks = any(map(self.__is_overridden, _PUBLIC_METHODS))
        return DataWatch(self.__roots(), parts, self.__data, self.device, has_hooks)

    def __start_tracking(self, watch: DataWatch) -> Tracking:
        """Note what is on `self` now, so that a checkpoint can hold whatever training changes."""
        may_evaluate = self.eval_loader is not None or watch.has_hooks
        runs_compute_loss = may_evaluate and self.__scores_loss()
        return Tracking(
            Tracker(self.__roots(), self.device, watch.curricula), watch, runs_compute_loss
        )

    # A step: one update of the weights.

    def __step(self, attempt: Attempt) -> None:
        state = self.state
        if self.loader is not self.__data.loader:
            raise UsageError(
                "self.loader cannot be replaced, since a resume would not know of it. Change its "
                "dataset in on_epoch_end, or start the next phase with allow_change."
            )
        window = self.__data.take(Position.of(state), state.batches_per_step)
        attempt.tracking.data.after_training_load()
        if self.__observer:
            self.__observer.see_batches(window.batches)
        sizes = sum(map(count_samples, window.batches)), sum(map(count_tokens, window.batches))
        if self.config.skip_steps and self.config.skips(state.step + 1):
            self.__meter.skip_step()
            self.__schedule("step")
        else:
            self.__train_on(window, attempt)
        if state.step == 0 and self.eval_loader is not None:
            switch_modes(attempt.parts.modules.values())  # so that a change it leaves is found now
        state.count_step(window.size, window.is_last)
        self.__meter.count_step(*sizes)
        attempt.note_step()

    def __train_on(self, window: Window, attempt: Attempt) -> None:
        state, parts = self.state, attempt.parts
        assert self.__guard is not None
        if state.weighing is None:
            self.__measure_loss(window.batches, parts, is_for_training=True)
            attempt.note_weighing()
        state.rng.use("model", window.numbers[0] if window.numbers else state.total_batches)
        weights = [float(self.loss_weight(batch)) for batch in window.batches]
        if (old := attempt.old_weights) and not self.__is_overridden("loss_weight"):
            old.compare(window.batches, weights, self.model, self.loss_fn, self.__scores_loss())
        batches = [to_device(batch, self.device) for batch in window.batches]
        limit = self.config.skip_nonfinite
        rollback = Rollback(parts, may_skip=limit > 0) if limit or self.scaler else None
        # With data of its own, or a list from the user's code, any process may have the most.
        is_dealt = not (self.__data.shards_itself or self.__is_overridden("train_step"))
        rounds = Rounds(
            weights,
            state.batches_per_step,
            window.size if is_dealt else None,
            parts,
            self.__parallel,
            self.__meter,
            self.device,
        )
        self.__update = update = Update(
            batches,
            window.numbers,
            weights,
            rounds,
            parts,
            state,
            self.scaler,
            self.__parallel,
            limit,
            rollback,
        )
        try:
            with attempt.tracking.watching_step(state), self.__parallel.in_step():
                values = self.train_step(list(batches))
            if values is not None:
                self.log(**_checked("train_step", values, Mapping))
        finally:
            self.__update = None
        self.__guard.check(update, attempt.is_new_run)
        update.finish()
        if update.is_skipped:
            self.__meter.skip_step()
        clear_gradients(parts.parameters)

    def train_step(self, batches: list[Any]) -> Mapping[str, Any]:
        """Make one whole update from this process's batches, and return values to log.

        An override calls `self.backward` and `self.optimizer_step`, in place of torch's own.
        """
        mean_loss = self.__accumulate(batches)
        self.optimizer_step()
        return {"loss": mean_loss()}

    def __accumulate(self, batches: list[Any]) -> Callable[[], Tensor | float]:
        """Run each batch forward and backward. What it returns gives the mean loss of all."""
        update = self.__current_update()
        assert self.__attempt is not None
        may_overlap = not self.__is_overridden("backward")  # which may look at the gradients
        for index, batch in update.in_rounds(batches, may_overlap):
            weight = self.__loss_weight_of(batch)
            if not weight:  # a batch without targets, whose mean loss is NaN
                if keeps_sample_gradients(self.optimizer):  # and needs them of an empty batch too
                    self.__loss_of(batch).backward()
                continue
            update.seed_for(batch, index)
            with self.__attempt.watching_batch():
                loss = self.__loss_of(batch)
            if (
                weighing.kind_of(self.state.weighing) == "sum"
                and weight != update.total_loss_weight
            ):
                loss = loss.float() * (update.total_loss_weight / weight)  # each counts in full
            self.backward(loss, batch)
            update.rounds.add_loss(index, loss, weight)
        return update.start_mean_loss()

    def __loss_of(self, batch: Any) -> Tensor:
        with self.autocast(), self.__parallel.in_batch():
            return _checked("compute_loss", self.compute_loss(batch), Tensor)

    def compute_loss(self, batch: Any) -> Tensor:
        """The mean loss of one batch.

        By default that is `loss_fn(model(inputs), targets)` for a pair, and the `loss` of
        `model(**batch)` for a mapping.
        """
        return default_loss(self.model, self.loss_fn, batch)

    def loss_weight(self, batch: Any) -> float:
        """How much the batch counts in its update: by default its labelled tokens, or its samples.

        It gets the batch before the device does.
        """
        return weighing.weight_of(batch, self.state.weighing, self.loss_fn)

    def __measure_loss(self, batches: list[Any], parts: Parts, is_for_training: bool) -> None:
        """Learn which labels `compute_loss` counts, where a result may depend on that."""
        state, is_overridden = self.state, self.__is_overridden("loss_weight")
        is_joined = is_for_training and state.batches_per_step > 1
        is_scored = self.__scores_loss() and (self.eval_loader is not None or not is_for_training)
        is_needed = is_joined or is_scored or any(map(loss_probe.has_tokens, batches))
        found: loss_probe.Finding | None = loss_probe.Finding({"kind": "unmeasured"})
        if is_needed and (not is_overridden or code.calls_super(self.loss_weight)):
            trial = partial(self.__trial, parts)
            found = probes.measure_loss(batches, self.__loss_of, self.loss_fn, self.device, trial)
        is_vital = is_joined and state.step == 0
        state.weighing = probes.agree_on_weighing(found, is_overridden, is_vital)

    def autocast(self) -> AbstractContextManager[Any]:
        """Mixed precision for a forward pass. It caches weights, so end it before they change."""
        dtype = _AUTOCAST_TYPES.get(self.config.precision)
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def backward(self, loss: Tensor, batch: Any = None) -> None:
        """Add the loss's gradients, weighted by its share of the update and scaled for fp16.

        `loss` is the mean over `batch`, or by default over all of this process's batches.
        """
        update = self.__current_update()
        weight = update.own_loss_weight if batch is None else self.__loss_weight_of(batch)
        update.backward(loss, weight, self.__meter.require_finite("loss", loss) if weight else 0)

    def optimizer_step(self, optimizer: Optimizer | None = None) -> None:
        """Clip, check, step and zero an optimizer: by default the main one, with its scheduler.

        An override sees gradients that are already summed over the processes and unscaled.
        """
        optimizer = optimizer or self.optimizer
        update = self.__current_update()
        update.complete_gradients(optimizer)
        with update.equal_draws(self.__may_draw_in_update):
            norm = self.__clip(optimizer)
            verdict = update.judge(optimizer, norm)
            if verdict is Verdict.STEP:
                self.__report_update(optimizer, norm)
                verdict = update.step(optimizer, lambda: self.__reevaluate(optimizer))
            if verdict is not Verdict.OVERFLOW and optimizer is self.optimizer:
                self.__schedule("step")
            update.discard_gradients(optimizer)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Wrap an override of `optimizer_step`, so gradients are summed and unscaled before it."""
        super().__init_subclass__(**kwargs)
        code.count_as_users(cls)
        if "__init__" in vars(cls):
            noting = own_values.noting_ids(cls.__init__)
            cls.__init__ = placement.noting_moves_to_cpu(noting)  # type: ignore[method-assign]
        override = cls.optimizer_step
        if override is _DEFAULT_METHODS["optimizer_step"] or hasattr(override, "is_wrapped"):
            return

        @wraps(override)
        def optimizer_step(self: Trainer, *args: Any, **kwargs: Any) -> None:
            update, arguments = self.__current_update(), [*args, *kwargs.values()]
            chosen = list(filter(is_optimizer, arguments))
            if not chosen and self.__attempt and any(one is not None for one in arguments):
                chosen = list(self.__attempt.parts.optimizers.values())  # "critic" may mean any
            for optimizer in chosen or [self.optimizer]:
                update.complete_gradients(optimizer)
            with update.equal_draws(may_draw=True):
                override(self, *args, **kwargs)

        optimizer_step.is_wrapped = True  # type: ignore[attr-defined]
        cls.optimizer_step = optimizer_step  # type: ignore[method-assign]

    def __clip(self, optimizer: Optimizer) -> Tensor | None:
        return clip_gradients(optimizer, self.config.clip_grad_norm, self.__parallel)

    def __report_update(self, optimizer: Optimizer, norm: Tensor | None) -> None:
        number = None if norm is None else self.__meter.require_finite("gradient norm", norm)
        if optimizer is self.optimizer:
            if (rate := optimizer.param_groups[0].get("lr")) is not None:
                self.__meter.replace("lr", rate)
            if number is not None:
                self.__meter.add("grad_norm", number, self.__current_update().log_weights)

    def __reevaluate(self, optimizer: Optimizer) -> Tensor:
        """The closure for LBFGS or SAM: the same batches at the current weights."""
        update = self.__current_update()
        update.discard_gradients(optimizer)
        self.__accumulate(update.batches)
        update.complete_gradients(optimizer)
        update.judge_again(optimizer, self.__clip(optimizer))
        return update.closure_loss(optimizer)

    def __schedule(self, interval: str) -> None:
        scheduling.advance(self.scheduler, interval, self.config, self.state)

    # After a step: the one place where a run logs, evaluates, saves and stops.

    def __after_step(self, attempt: Attempt) -> None:
        state, config = self.state, attempt.config
        if is_due(state.step, config.log_every_steps) or state.is_at_limit(config):
            self.__log_steps(attempt)
        was_cut = False
        if state.is_evaluation_due(config):
            was_cut = not self.__score(attempt, is_periodic=True)
        if state.epoch_exhausted and not was_cut:
            self.__end_epoch(attempt)
        attempt.agree_on_stopping()
        is_over = state.is_over(config)
        if is_over and not was_cut:  # the last step is logged and evaluated, due or not
            self.__log_steps(attempt)
            was_cut = not self.__score(attempt, is_periodic=False)
        state.evaluation_cut = was_cut
        state.finished = is_over and not was_cut
        if attempt.tracking.data.settle_training(state.is_inside_epoch):
            self.__data.close()  # persistent workers hold the data as it was
            self.__eval_data.close()
        has_new_config = self.config is not config and self.config != config
        attempt.save_if_due(has_new_config)  # training waits here while the state is copied
        if has_new_config:
            raise UsageError(
                "self.config cannot be replaced during fit, since a resume would not know of it. "
                "Keep what changes in an attribute of your own, or call self.stop() to end early."
            )

    def __end_epoch(self, attempt: Attempt) -> None:
        state = self.state
        means = self.__meter.take("epoch")
        self.__schedule("epoch")
        if self.__is_overridden("on_epoch_end"):  # watching the data costs a walk over it
            state.rng.use("hooks", state.step, _ON_EPOCH_END)
            with attempt.tracking.watching_epoch_end():
                self.on_epoch_end()
                self.__parallel.release()
        self.__write_row({f"epoch/{name}": value for name, value in means.items()})
        if state.evaluated_step == state.step:
            means |= state.logged_metrics()
        say(f"epoch {state.epoch}, step {state.step}: {format_values(means)}")
        state.count_epoch()

    def on_epoch_end(self) -> None:
        """Runs on all processes, after the epoch's evaluation and before its checkpoint."""

    def stop(self) -> None:
        """Finish the run after this step, on all processes, with an evaluation and a checkpoint."""
        if self.__attempt:
            self.__attempt.request_stop()

    # Evaluation.

    def __score(self, attempt: Attempt, is_periodic: bool) -> bool:
        """Evaluate this step, unless that is done. Returns False if a signal cut it short."""
        state, config = self.state, attempt.config
        if self.eval_loader is None or state.evaluated_step == state.step:
            return True
        with attempt.evaluation_guard.cuttable():
            metrics = self.evaluate()
        if attempt.evaluation_guard.was_cut:
            return False
        state.metrics, state.evaluated_step = scores.as_numbers(metrics), state.step
        if config.monitor:
            score = scores.monitored(state.metrics, config.monitor)
            state.note_score(score, config.best_mode, is_periodic)
            if is_periodic and isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step(score)
        self.__write_row(state.logged_metrics())
        return True

    def evaluate(
        self, loader: Any = None, checkpoint: str | Path | None = None
    ) -> dict[str, float]:
        """Score the model, and return the metrics. The Trainer stays as it was.

        Args:
            loader: A loader or a dict of loaders, by default `eval_loader`.
            checkpoint: Score this checkpoint's weights instead of the model's own.
        """
        with ExitStack() as stack:
            if self.__attempt is None:  # called by itself, so it sets up what `fit` would have
                stack.enter_context(processes.sharing_failure())
                stack.enter_context(runtime.exact_arithmetic(self.config, self.device))
                stack.enter_context(self.__parallel.running())
                stack.callback(self.__meter.bookmark())
            parts = self.__attempt.parts if self.__attempt else self.__prepare_parts()
            stack.callback(schedule_free.use_scored_weights(parts.optimizers.values()))
            stack.callback(setattr, self.state, "weighing", self.state.weighing)
            if checkpoint is not None:
                if self.__attempt:
                    self.__attempt.wait_for_save()  # it may be writing that very checkpoint
                tracking = self.__tracking or self.__start_tracking(self.__watch_data(parts))
                stack.enter_context(
                    borrowing_checkpoint(checkpoint, self.config, tracking.tracker, self.state)
                )
            if self.__tracking:
                stack.enter_context(self.__tracking.evaluating(self.__eval_data.close))
            stack.enter_context(self.state.rng.preserved())
            modules = parts.modules | self.__roots().parts(SHALLOW_CELLS).modules  # some may be new
            stack.enter_context(eval_mode(modules.values()))
            loaders = self.eval_loader if loader is None else loader
            is_recurring = self.__attempt is not None and loader is None
            with self.__loading():
                opened = self.__eval_data.open(loaders, self.config.seed, keep_open=is_recurring)
                sources = stack.enter_context(opened)

            metrics: dict[str, float] = {}
            for prefix, source in sources.items():
                with self.__undoing_compute_loss() as end_batches:
                    outputs = self.__eval_pass(source, parts)
                    end_batches()
                    if outputs is None:
                        # A signal cut it short, and the loop discards the result. Any key gives
                        # NaN, so that an override of this method runs to its end and cleans up.
                        return defaultdict(lambda: math.nan)
                    self.state.rng.use("hooks", self.state.step, _EVAL_METRICS)
                    metrics |= scores.as_numbers(self.__metrics_of(outputs), prefix)
            return metrics

    def __loading(self) -> AbstractContextManager[None]:
        return self.__tracking.data.loading() if self.__tracking else nullcontext()

    def __undoing_compute_loss(self) -> AbstractContextManager[Callable[[], None]]:
        """The default `eval_step` runs the code of a training step, with all its side effects."""
        if self.__tracking and self.__scores_loss():
            return self.__tracking.side_effects.undone()
        return nullcontext(lambda: None)

    def __eval_pass(self, source: Source, parts: Parts) -> dict[str, Any] | None:
        """The outputs of all batches on all processes, or None if a signal cut the pass short."""
        own, attempt = [], self.__attempt
        with closing(source.one_pass(self.config.eval_batches)) as windows:
            for taken in itertools.count():
                with self.__loading():
                    window = next(windows, None)
                if window is None:
                    break
                if taken == 0 and weighing.kind_of(self.state.weighing) == "unmeasured":
                    self.__measure_loss(window.batches, parts, is_for_training=False)
                for number, batch in zip(window.numbers, window.batches, strict=True):
                    self.state.rng.use("eval", number)
                    weight = float(self.loss_weight(batch))
                    with self.__meter.in_batch(number):
                        own.append(scores.keep(number, weight, self.__eval_batch(batch)))
                if not window.is_last and attempt and attempt.evaluation_guard.should_cut():
                    return None
        are_sums = weighing.kind_of(self.state.weighing) == "sum" and self.__scores_loss()
        return scores.join(scores.gather(own), are_sums)

    def __eval_batch(self, batch: Any) -> Mapping[str, Any]:
        with self.autocast(), self.__parallel.in_batch():
            return _checked("eval_step", self.eval_step(to_device(batch, self.device)), Mapping)

    def __metrics_of(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        try:
            return self.eval_metrics(outputs)
        finally:
            self.__parallel.release()

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        """Values for one batch, by default its loss. It runs in eval mode, without gradients.

        Single numbers are averaged by `loss_weight`. Tensors and lists are joined per sample.
        """
        return {"loss": self.compute_loss(batch)}

    def eval_metrics(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        """Turn what `eval_step` returned, over all batches and processes, into numbers.

        An override gets the single numbers from `super()`, and adds its own, such as F1.
        """
        if self.__is_overridden("eval_metrics"):
            return scores.single_numbers(outputs)
        return outputs  # nothing reduces a per-sample value, so `evaluate` must raise on it

    # Logging.

    def log(self, **values: Any) -> None:
        """Add numbers to the next row, averaged since the last one. It causes no device sync."""
        weights = self.__update.log_weights if self.__update else None
        for name, value in values.items():
            self.__meter.add(name, value, weights)

    def on_log(self, values: dict[str, float]) -> None:
        """Gets each row of metrics.jsonl, on the main process."""

    @property
    def writer(self) -> "SummaryWriter":
        """TensorBoard. It writes only during `fit`, and only on the main process."""
        return self.__logs.board(self.config.folder)

    def __log_steps(self, attempt: Attempt) -> None:
        if values := self.__meter.take("steps"):
            attempt.progress.describe(f"epoch {self.state.step_epoch}, {format_values(values)}")
            self.__write_row(values | self.__meter.take_rates())

    def __write_row(self, values: dict[str, float]) -> None:
        state = self.state
        position: dict[str, float] = {"step": state.step, "epoch": state.step_epoch}
        row = position | values | self.__meter.take("hooks")
        row.update(position)  # a logged value that is called "step" must not replace it
        self.__logs.add_row(row)
        if self.__attempt:
            self.__attempt.note_row(row)
        if processes.is_main() and self.__is_overridden("on_log"):
            with state.rng.preserved():
                state.rng.use("hooks", state.step, _ON_LOG)
                self.on_log(row)
                self.__parallel.release()

    # Small helpers.

    def __current_update(self) -> Update:
        if self.__update is None:
            raise UsageError("backward and optimizer_step work only inside train_step")
        return self.__update

    def __loss_weight_of(self, batch: Any) -> float:
        weight = self.__current_update().loss_weight_of(batch)
        return self.loss_weight(batch) if weight is None else weight

    def __is_overridden(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not _DEFAULT_METHODS[name]

    def __scores_loss(self) -> bool:
        """Whether an evaluation runs `compute_loss`, as the default `eval_step` does."""
        return not self.__is_overridden("eval_step")

    def _observe(self, observer: Observer) -> None:
        """`verify` calls `Trainer._observe(trainer, ...)`, so a subclass may use this name too."""
        self.__observer = observer
        self.config = observer.adjust(self.config)
        self.__data.step_limit = observer.steps_per_epoch

    def __show_state(self, attempt: Attempt) -> None:
        if self.__observer:
            self.__observer.see_state(attempt.tracking.tracker)


def _checked(method: str, result: Any, kind: type) -> Any:
    if not isinstance(result, kind):
        raise UsageError(f"{method} must return a {kind.__name__}, not {type(result).__name__}")
    return result


_DEFAULT_METHODS = dict(vars(Trainer))
# The methods through which a subclass's code runs during `fit`.
_PUBLIC_METHODS = [name for name, one in vars(Trainer).items() if name[0] != "_" and callable(one)]
# The tracker passes over these. The manifest and the source save what a resume needs of them.
_UNTRACKED_ATTRIBUTES = (
    "config",
    "device",
    "state",
    "loader",
    "eval_loader",
    "transient",
    "_Trainer__attempt",
    "_Trainer__built_with",
    "_Trainer__data",
    "_Trainer__eval_data",
    "_Trainer__guard",
    "_Trainer__is_torn",
    "_Trainer__logs",
    own_values.MADE_IDS,
    "_Trainer__may_draw_in_update",
    "_Trainer__meter",
    "_Trainer__observer",
    "_Trainer__parallel",
    "_Trainer__scheduler_factory",
    "_Trainer__to_training_weights",
    "_Trainer__tracking",
    "_Trainer__update",
)
