"""What `test_processes.py` runs under torchrun: `cases.py NAME...`.

Starting processes is slow, so one launch runs many cases, each in a folder of its own.
"""

import json
import os
import signal
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from tests.checkpoint import test_format
from tests.checkpoint.released_runs import PROGRAMS, TWO_PROCESSES
from tests.data import sources
from tests.run.test_evaluation import Scoring
from tests.run.test_optimizers import OPTIMIZERS
from tests.run.test_update import token_loss, tokens
from tests.support import (
    ROOT,
    Augmented,
    Recording,
    build,
    mock_hub_kernels,
    network,
    noise,
    rows,
    sample,
    subclass,
    weights,
)
from tests.test_recipes import shortened, trainer_for, write_tiny_bert
from tests.tracking.test_objects import Meter
from trainloop import Interrupted, ResumeError, SeededLoader, Trainer, UsageError
from trainloop.checkpoint import files
from trainloop.cli import recipe
from trainloop.cli.build import build_trainer
from trainloop.parallel import processes
from trainloop.parallel.processes import gather, rank, size
from trainloop.schedules import warmup_linear


def assert_exact(make):
    """From every step, on every process."""
    reference = make(checkpoint_dir="reference")
    end = reference.fit()
    for step in range(1, end.step + 1):
        trainer = make(stop_at_step=step)
        state = trainer.fit()
    assert state.digest == end.digest
    assert set(gather(weights(trainer))) == {weights(reference)}
    assert rows() == rows("reference")
    return reference, trainer


def loader(count=29, **options):
    return SeededLoader(Augmented(count + 1), 4, **options)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide, self.rare = nn.Linear(4, 4), network(), nn.Linear(4, 3)

    def forward(self, x):
        output = checkpoint(self.wide, self.first(x), use_reentrant=True)
        return output + self.rare(x) if x[0, 0] < 3 else output


def case_exact():
    """With accumulation, idle processes, workers, BatchNorm and activation checkpointing."""
    options = {"batches_per_step": 7, "eval_loader": loader(6), "clip_grad_norm": 1.0}
    assert_exact(lambda **c: build(model=Deep, loader=loader(num_workers=1), **options, **c))


def case_fp16():
    assert_exact(lambda **config: build(loader=loader(), precision="fp16", **config))


def case_compiled():
    assert_exact(lambda **config: build(loader=loader(23), compile=True, epochs=2, **config))


def case_gan():
    def make(**config):
        changes = ["loader.dataset.size=110", "loader.batch_size=16", "train.epochs=2"]
        changes += [
            f"train.{key}={value}" for key, value in ({"checkpoint_dir": "ckpt"} | config).items()
        ]
        return build_trainer(recipe.load(str(ROOT / "recipes/gan.yaml"), changes))

    _, trainer = assert_exact(make)
    assert len(set(gather(trainer.critic[0].weight.sum().item()))) == 1


class Private(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.draws = []

    def compute_loss(self, batch):
        draws = torch.rand(1 + rank(), generator=self.state.rng.generator("own"))
        self.draws.append(draws.sum().item())
        return super().compute_loss(batch) * draws.mean()

    def optimizer_step(self):
        super().optimizer_step()
        self.model[0].weight.data += 1e-3 * noise()


def case_own_state():
    reference, trainer = assert_exact(lambda **config: build(Private, loader=loader(), **config))
    assert trainer.draws == reference.draws
    assert len({draws[0] for draws in gather(trainer.draws)}) == size()


def case_found_state():
    def start(self):
        self.meter = Meter()
        if processes.is_main():
            self.started = time.time()

    def epoch_end(self):
        self.loader.dataset.shift += 1

    kind = subclass(start, lambda self: self.meter.add(rank() / 9 + 1), epoch_end)
    assert_exact(lambda **config: build(kind, loader=loader(), epochs=2, **config))

    def hook_on_last(self):
        if rank() == size() - 1:
            self.model.register_forward_hook(lambda *_: None)

    with pytest.raises(UsageError, match="model._forward_hooks cannot be saved"):
        build(subclass(epoch_end=hook_on_last), loader=loader(), checkpoint_dir="hooked").fit()


def own_ids():
    return range(10) if rank() == 0 else range(10 + rank() - 1, 14, size() - 1)


class UnevenShards(data.IterableDataset):
    def __iter__(self):
        return (sample(index, noise()) for index in own_ids())


def case_each_sample_once():
    made = {
        "seeded": lambda: SeededLoader(Augmented(14), 2),
        "sampler": lambda: data.DataLoader(Augmented(14), 2, sampler=sources.LazySampler()),
        "stream": lambda: data.DataLoader(sources.Stream(), 2),
        "uneven shards": lambda: data.DataLoader(UnevenShards(), 2),
        "own part": lambda: SeededLoader(data.Subset(Augmented(14), own_ids()), 2),
        "own indices": lambda: data.DataLoader(
            Augmented(14), 2, sampler=data.SubsetRandomSampler(own_ids())
        ),
        "distributed sampler": lambda: data.DataLoader(
            Augmented(12), 2, sampler=data.DistributedSampler(range(12))
        ),
    }
    for name, source in made.items():
        enter(name)
        model = partial(network, batch_norm=False)
        scheduler = warmup_linear if name.startswith("own") else None
        make = partial(build, Recording, model=model, scheduler=scheduler)
        reference, _ = assert_exact(
            lambda make=make, source=source, **c: make(loader=source(), **c)
        )
        for epoch in range(3):
            ids = sorted(index for part in gather(reference.ids(epoch)) for index in part)
            assert ids == list(range(12 if name == "distributed sampler" else 14)), name


def case_an_update_equals_one_large_batch():
    counts = (1, 3, 0, 20, 2)
    trainer = build(
        model=lambda: nn.Linear(4, 3),
        optimizer=partial(torch.optim.SGD, lr=1.0),
        loader=SeededLoader(tokens(counts), 1, shuffle=False),
        loss_fn=token_loss,
        batches_per_step=8,
        epochs=1,
    )
    inputs, targets = tokens(counts).tensors
    loss = token_loss(trainer.model(inputs), targets)
    expected = trainer.model.weight.detach() - torch.autograd.grad(loss, trainer.model.weight)[0]
    trainer.fit()
    torch.testing.assert_close(trainer.model.weight, expected)
    assert rows()[0]["loss"] == pytest.approx(loss.item())


def case_evaluation():
    batches = data.BatchSampler(data.DistributedSampler(range(7)), 2, drop_last=False)
    padded = data.DataLoader(Augmented(7), batch_sampler=batches)
    loaders = {"seven": loader(6), "two": SeededLoader(Augmented(2), 1), "padded": padded}
    metrics = build(Scoring, eval_loader=loaders).evaluate()
    assert [metrics[f"{name}/count"] for name in loaders] == [7, 2, 7]
    assert [metrics[f"{name}/mean_id"] for name in loaders] == pytest.approx([3, 0.5, 3])
    return build(eval_loader=loader()).evaluate()


class Custom(Trainer):
    def train_step(self, batches):
        return super().train_step(batches)


def case_refusals():
    uneven = 4 * (size() + 1) - 1
    with pytest.raises(UsageError, match="custom train_step.*drop_last"):
        build(Custom, loader=loader(uneven)).fit()
    assert build(Custom, loader=loader(uneven, drop_last=True), checkpoint_dir=None).fit().finished
    synced = lambda: nn.SyncBatchNorm.convert_sync_batchnorm(network())  # noqa: E731
    with pytest.raises(UsageError, match="SyncBatchNorm.*drop_last"):
        build(model=synced, loader=loader(uneven)).fit()
    with pytest.raises(UsageError, match=f"at least {size()}"):
        build(batches_per_step=1).fit()
    with pytest.raises(UsageError, match="model is sharded"):
        build(model=lambda: dist.fsdp.fully_shard(network()))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError, match="all nodes share"):
        patch.setattr("trainloop.run.opening._SECONDS_TO_SEE_FOLDER", 0)
        if rank():  # as on a node with a disk of its own
            patch.setattr(
                Path, "exists", lambda path: "own" not in path.parts and os.path.exists(path)
            )
        build(checkpoint_dir="own").fit()


def case_a_wrapped_model_has_plain_keys():
    build(model=lambda: nn.parallel.DistributedDataParallel(network()), stop_at_step=1).fit()
    assert build().fit().finished


class Signalled(Trainer):
    transient = ("place",)

    def compute_loss(self, batch):
        if (self.place, self.state.step, rank()) == (self.model.training, 3, size() - 1):
            signal.raise_signal(signal.SIGTERM)
        return super().compute_loss(batch)

    def on_log(self, values):
        if values["step"] == 6:
            self.stop()


def case_a_signal_to_one_process():
    def make(place, **config):
        trainer = build(
            Signalled, loader=loader(), eval_loader=loader(), eval_every_steps=3, **config
        )
        trainer.place = place
        return trainer

    reference = make(None, checkpoint_dir="reference").fit()
    assert reference.step == 6
    for place, step in ((False, 3), (True, 4)):
        with pytest.raises(Interrupted):
            make(place).fit()
        saved = json.loads(Path("ckpt/latest/manifest.json").read_text())["state"]
        assert (saved["step"], saved["evaluation_cut"]) == (step, not place)
    assert make(None).fit().digest == reference.digest


def case_a_slow_writer():
    write = files.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "write", lambda *args: (time.sleep(0.03), write(*args)))
        build(epochs=1).fit()
    assert Path("ckpt/epoch_0/manifest.json").exists()


def case_a_released_run_continues():
    processes.on_main(partial(test_format.unpack, TWO_PROCESSES))
    expected = test_format.released()[TWO_PROCESSES][rank()]
    test_format.assert_restored(TWO_PROCESSES, expected)
    (trainer := PROGRAMS[TWO_PROCESSES]()).fit()
    # The means of what is logged for each batch are now those of one process.
    found, wanted = (
        [n for n in one if "means" not in n] for one in (trainer.notes, expected["following"])
    )
    assert found == wanted


def elastic(**config):
    model = partial(network, batch_norm=False)
    options = {"scheduler": partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.01)}
    return build(Recording, model=model, loader=loader(), **options, **config)


def summary(trainer):
    batches = sorted(entry for part in gather(trainer.seen) for entry in part)
    return {
        "batches": batches,
        "weights": nn.utils.parameters_to_vector(trainer.model.parameters()).tolist(),
    }


def case_save_for_another_size():
    elastic(stop_at_step=4, checkpoint_dir=START / "elastic").fit()
    build(Private, stop_at_step=1, checkpoint_dir=START / "private").fit()
    (trainer := elastic()).fit(START / "elastic/step_4")
    return summary(trainer)


def case_continue_on_another_size():
    with pytest.raises(ResumeError, match="saved by 3 processes.*its own rng, trainer.draws"):
        build(Private, checkpoint_dir=None).fit(START / "private/step_1")
    allowed = ["rng", "draws"]
    assert (
        build(Private, checkpoint_dir=None)
        .fit(START / "private/step_1", allow_change=allowed)
        .finished
    )
    (trainer := elastic()).fit(START / "elastic/step_4")
    return summary(trainer)


def case_skipping():
    """A batch that is bad on one process is skipped on all."""

    class Poisoned(Trainer):
        def compute_loss(self, batch):
            is_bad = self.model.training and (self.state.step, rank()) == (1, 1)
            return super().compute_loss(batch) + (torch.inf if is_bad else 0)

    make = partial(build, Poisoned, loader=loader(), epochs=1)
    reference, _ = assert_exact(partial(make, skip_nonfinite=1))
    assert make(skip_steps=[2], checkpoint_dir=None).fit().digest == reference.state.digest


def case_libraries():
    """A closure, a swap of weights, a summed loss and a backward pass in `optimizer_step`."""
    for name in ("SAM", "schedule-free"):
        enter(f"libraries, {name}")
        make = partial(build, optimizer=OPTIMIZERS[name], eval_loader=loader(9), monitor="loss")
        assert_exact(partial(make, loader=loader(), epochs=1, eval_batches=2))

    class Twice(Trainer):
        def train_step(self, batches):
            self.batches = batches
            return super().train_step(batches)

        def optimizer_step(self):
            for batch in vars(self).pop("batches"):
                self.backward(self.compute_loss(batch), batch)
            super().optimizer_step()

    samples = data.TensorDataset(torch.arange(24.0).view(6, 4) / 24, torch.ones(6, 3))
    options = {"loader": data.DataLoader(samples), "batches_per_step": 6, "checkpoint_dir": None}
    options |= {"model": partial(nn.Linear, 4, 3), "optimizer": partial(torch.optim.SGD, lr=1)}
    for kind, reduction, factor in ((Trainer, "sum", 1), (Twice, "mean", 2)):
        trainer = build(kind, epochs=1, loss_fn=nn.MSELoss(reduction=reduction), **options)
        inputs, targets = (one.to(trainer.device) for one in samples.tensors)
        bias, loss = trainer.model.bias, trainer.loss_fn(trainer.model(inputs), targets)
        expected = bias - factor * torch.autograd.grad(loss, bias)[0]
        trainer.fit()
        torch.testing.assert_close(bias, expected)


def case_evaluating_a_part():
    metrics = build(eval_loader=loader(), eval_batches=5, checkpoint_dir=None).evaluate()
    with pytest.raises(UsageError, match="Did you mean loss"):
        build(eval_loader=loader(3), monitor="los").fit()
    return metrics


def case_recipes():
    """On GPUs."""
    mock_hub_kernels()
    bert = processes.on_main(lambda: write_tiny_bert(Path("bert").resolve()))
    for name in ("gan", "pretrain_gpt", "mrpc_bert"):
        for precision in ("fp32", "bf16", "fp16"):
            enter(f"{name}, {precision}")
            changes = processes.on_main(partial(shortened, name, bert))
            changes += [f"train.precision={precision}"]
            if name == "gan":
                changes += ["loader.drop_last=true"]

            def make(name=name, changes=changes, **config):
                own = [f"train.{k}={v}" for k, v in ({"checkpoint_dir": "ckpt"} | config).items()]
                return trainer_for(name, *changes, *own)

            assert assert_exact(make)[1].device == torch.device("cuda", rank())
    with pytest.raises(UsageError, match="processes 0 and 1 would share one GPU"):
        build(device="cuda:0")


def enter(name):
    folder = START / f"{size()}" / name
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)


if __name__ == "__main__":
    import torch.distributed.fsdp

    START = Path.cwd()
    processes.join()
    for case in sys.argv[1:]:
        enter(case)
        try:
            result = globals()[f"case_{case}"]()
        except BaseException:
            Path(f"failure.{rank()}").write_text(traceback.format_exc())
            raise
        gather(None)
        if processes.is_main():
            (START / f"{size()}" / f"{case}.json").write_text(json.dumps(result))
