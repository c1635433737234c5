"""The same training under each framework, set up as its documentation does.

`model(**batch)` returns a mapping with the loss. Each loop calls `make_optimizer(parameters)`.
"""

import time

import torch
from torch.utils.data import DataLoader


def pace(model, loop, skip=0):
    """Seconds from one forward pass to the next, leaving out the start and the end of the run."""
    times = []
    model.register_forward_pre_hook(torch.compiler.disable(lambda *_: times.append(now())))
    loop(model)
    return (times[-1] - times[skip]) / (len(times) - 1 - skip)


def now():
    return time.perf_counter()


def bare(model, make_optimizer, dataset, batch_size, epochs=1, collate=None, unpack=dict):
    optimizer = make_optimizer(model.parameters())
    for _ in range(epochs):
        for batch in DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate):
            model(**unpack(batch))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()


def accelerate(
    model, make_optimizer, dataset, batch_size, epochs=1, collate=None, unpack=dict, gpu=None
):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    backend = "inductor" if gpu == "compiled" else "no"
    accelerator = Accelerator(
        cpu=not gpu, mixed_precision="bf16" if gpu else "no", dynamo_backend=backend
    )
    loader = DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(
        model, make_optimizer(model.parameters()), loader
    )
    for _ in range(epochs):
        for batch in loader:
            accelerator.backward(model(**unpack(batch))["loss"])
            optimizer.step()
            optimizer.zero_grad()


def lightning(model, make_optimizer, dataset, batch_size, epochs=1, collate=None, gpu=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.compile(model) if gpu == "compiled" else model

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.log("loss", loss, batch_size=batch_size)
            return loss

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    device = {"accelerator": "gpu", "precision": "bf16-mixed"} if gpu else {"accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=epochs, devices=1, enable_progress_bar=False, **device)
    trainer.fit(Module(), DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate))


def transformers(model, make_optimizer, dataset, batch_size, epochs=1, collate=None, gpu=None):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=batch_size,
        num_train_epochs=epochs,
        use_cpu=not gpu,
        bf16=bool(gpu),
        torch_compile=gpu == "compiled",
        max_grad_norm=0,
        disable_tqdm=True,
    )
    options = {
        "data_collator": collate or torch.utils.data.default_collate,
        "train_dataset": dataset,
    }
    Trainer(
        model, arguments, optimizers=(make_optimizer(model.parameters()), None), **options
    ).train()
