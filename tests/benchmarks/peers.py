"""Is a resume exact, and is a checkpoint safe? Each framework as its documentation sets it up.

python tests/benchmarks/peers.py

A small MLP with dropout trains for three epochs of 13 batches, saving after every step. Each run
is a forked process that seeds everything and builds anew. The peers also get torchdata's
StatefulDataLoader where they support it, and a cell shows the better of their two results.
"""

import contextlib
import multiprocessing
import os
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import accelerate
import lightning
import torch
import torch.nn.functional as F
import transformers
from harness import scratch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import trainloop

BATCHES, EPOCHS = 13, 3
OPTIMIZER = torch.optim.AdamW
transformers.Trainer  # noqa: B018 - imported once, before the forks


class Data(torch.utils.data.Dataset):
    def __init__(self, run):
        self.run = run

    def __len__(self):
        return 4 * BATCHES + self.run.more_samples

    def __getitem__(self, index):
        x = torch.tensor([index / 50, index % 3.0]) + (torch.rand(2) if self.run.augment else 0)
        return {"x": x, "labels": index % 3}


class Model(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.Dropout(0.3), nn.Linear(64, 3))
        self.signal = run.signal

    def forward(self, x, labels):
        if self.signal:
            self.signal = os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": F.cross_entropy(self.layers(x), labels)}


def loader(run):
    kind = StatefulDataLoader if run.stateful else DataLoader
    return kind(Data(run), 4, shuffle=True, num_workers=run.workers)


def with_trainloop(run, model):
    config = trainloop.TrainConfig(epochs=EPOCHS, device="cpu", save_every_steps=run.every)
    optimizer = OPTIMIZER(model.parameters(), run.lr)
    trainloop.Trainer(model, optimizer, loader(run), config).fit(
        run.start and f"ckpt/step_{run.start}"
    )


def with_accelerate(run, model):
    settings = accelerate.DataLoaderConfiguration(
        use_stateful_dataloader=run.stateful, use_seedable_sampler=True
    )
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    data = DataLoader(Data(run), 4, shuffle=True, num_workers=run.workers)
    model, optimizer, data = accelerator.prepare(model, OPTIMIZER(model.parameters(), run.lr), data)
    step = run.start or 0
    if step:
        accelerator.load_state(f"ckpt/step_{step}")
    for epoch in range(step // BATCHES, EPOCHS):
        data.set_epoch(epoch)
        skipped = 0 if run.stateful else step % BATCHES
        for batch in accelerator.skip_first_batches(data, skipped) if skipped else data:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if run.every and step % BATCHES:
                accelerator.save_state(f"ckpt/step_{step}")
        accelerator.save_state(f"ckpt/step_{step}")


def with_lightning(run, model):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return OPTIMIZER(self.parameters(), run.lr)

    saver = partial(
        lightning.pytorch.callbacks.ModelCheckpoint, save_top_k=-1, auto_insert_metric_name=False
    )
    callbacks = [
        saver("ckpt", "epoch_{step}"),
        saver("ckpt", "step_{step}", every_n_train_steps=run.every or 10**6),
    ]
    trainer = lightning.Trainer(
        max_epochs=EPOCHS, accelerator="cpu", callbacks=callbacks, enable_progress_bar=False
    )
    path = run.start and f"ckpt/{'step' if run.start % BATCHES else 'epoch'}_{run.start}.ckpt"
    trainer.fit(Module(), loader(run), ckpt_path=path)


def with_transformers(run, model):
    arguments = transformers.TrainingArguments(
        "ckpt",
        per_device_train_batch_size=4,
        num_train_epochs=EPOCHS,
        learning_rate=run.lr,
        save_steps=run.every or 10**6,
        dataloader_num_workers=run.workers,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=Data(run))
    trainer.train(run.start and f"ckpt/checkpoint-{run.start}")


def child(framework, run):
    trainloop.seed_everything(0)
    model = Model(run)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.fsync = lambda descriptor, fsync=os.fsync: (Path("fsynced").touch(), fsync(descriptor))
    framework(run, model)
    Path("weights").write_bytes(nn.utils.parameters_to_vector(model.parameters()).detach().numpy())


def train(framework, **options):
    """The final weights, or None if the run ended with an error."""
    defaults = {"start": None, "every": 1, "augment": 0, "workers": 0, "stateful": False}
    run = SimpleNamespace(**defaults | {"lr": 0.01, "more_samples": 0, "signal": False} | options)
    Path("weights").unlink(missing_ok=True)
    process = multiprocessing.get_context("fork").Process(target=child, args=(framework, run))
    process.start()
    process.join()
    with contextlib.suppress(FileNotFoundError):
        return Path("weights").read_bytes()


def is_exact(framework, start, then=None, **options):
    for stateful in (False, True) if framework in (with_accelerate, with_lightning) else (False,):
        with scratch():
            reference = train(framework, stateful=stateful, **options)
            assert reference, f"{framework.__name__} failed without a resume"
            if (
                train(framework, start=start, stateful=stateful, **options | (then or {}))
                == reference
            ):
                return True
    return False


def notices_a_flipped_bit(framework):
    train(framework)
    path = max(
        (p for p in Path("ckpt").glob("*[_-]20*/model.safetensors")),
        default=Path("ckpt/step_20.ckpt"),
    )
    weights = torch.load(path)["state_dict"] if path.suffix == ".ckpt" else load_file(path)
    data = bytearray(path.read_bytes())
    data[data.index(max(weights.values(), key=torch.numel).numpy().tobytes())] ^= 1
    path.write_bytes(data)
    return train(framework, start=20) is None


def notices(framework, **change):
    """Whether a changed setting is refused or has any effect."""
    train(framework)
    unchanged = train(framework, start=20)
    changed = train(framework, start=20, **change)
    return changed is None or "lr" in change and changed != unchanged


def saves_on_sigterm(framework):
    train(framework, every=None, signal=True)
    return any(path.suffix in (".ckpt", ".safetensors") for path in Path().rglob("*"))


EXACTNESS = {
    "Exact from an epoch's end": partial(is_exact, start=BATCHES),
    "Exact from mid-epoch": partial(is_exact, start=20),
    "... with random augmentation": partial(is_exact, start=20, augment=1),
    "... in 2 workers": partial(is_exact, start=20, augment=1, workers=2),
    "... in 2 workers, then none": partial(
        is_exact, start=20, then={"workers": 0}, augment=1, workers=2
    ),
}
SAFETY = {
    "Saves on SIGTERM by default": saves_on_sigterm,
    "Calls fsync": lambda framework: bool(train(framework)) and Path("fsynced").exists(),
    "Notices a flipped bit in the weights": notices_a_flipped_bit,
    "Refuses or uses a changed learning rate": partial(notices, lr=0.02),
    "Refuses a dataset of another length": partial(notices, more_samples=4),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| | trainloop | accelerate | Lightning | transformers |\n|---|---|---|---|---|")
    for title, check in (EXACTNESS | SAFETY).items():
        cells = []
        for framework in (with_trainloop, with_accelerate, with_lightning, with_transformers):
            with scratch():
                cells.append("yes" if check(framework) else "no")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
