"""What works on the CPU and can go wrong on a GPU."""

import threading
import types
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.support import (
    Augmented,
    assert_exact,
    build,
    build_full,
    mock_hub_kernels,
    network,
    python,
    setting,
    subclass,
)
from trainloop import SeededLoader, Trainer, UsageError
from trainloop.checkpoint import tensor_file
from trainloop.run import scores

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")


class Kernelised(nn.Linear):
    """As transformers' layers: a change of mode binds the kernel for the present device."""

    def train(self, mode=True):
        if mode != self.training and self.weight.is_cuda:
            self.forward = types.MethodType(nn.Linear.forward, self)
        return super().train(mode)


def test_a_layer_may_bind_its_forward_at_each_change_of_mode():
    assert_exact(lambda: build_full(model=partial(Kernelised, 4, 3)))


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3"])
def test_transformers_with_its_hub_kernels(name, monkeypatch):
    transformers = pytest.importorskip("transformers")
    mock_hub_kernels(monkeypatch.setattr)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    models = transformers.AutoModelForCausalLM
    models.from_config(transformers.AutoConfig.for_model(name, **sizes)).save_pretrained("model")
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.arange(48).view(6, 8) % 20]
    loader = SeededLoader(samples, 2)
    model = partial(models.from_pretrained, "model")
    assert_exact(lambda: build(model=model, loader=loader, eval_loader=loader), stops=[2, 3])


def test_a_stream_draws_on_the_device():
    class Synthetic:
        def __iter__(self):
            for _ in range(5):
                yield torch.randn(4, 4, device="cuda"), torch.randint(3, (4,), device="cuda")

    assert_exact(lambda: build(loader=Synthetic()))


@needs_two
def test_the_second_gpu_is_seeded_on_any_thread():
    class Threaded(Trainer):
        def fit(self):
            (thread := threading.Thread(target=super().fit)).start()
            thread.join()
            return self.state

    try:
        assert_exact(lambda: build(Threaded, device="cuda:1"), stops=[7])
    finally:
        torch.cuda.set_device(0)


class Graph:
    def __init__(self, data):
        self.data = data

    def to(self, device):
        return Graph(self.data.to(device))


@pytest.mark.parametrize("wrap", [Graph, lambda x: nn.utils.rnn.pack_sequence([x])])
def test_an_object_inside_a_batch_is_moved(wrap):
    class Unwrapping(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.data)

    loader = [(wrap(torch.ones(2, 4)), torch.arange(2))]
    assert build(model=partial(Unwrapping, 4, 3), loader=loader).fit().finished


class Centred(Trainer):
    centre = None

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.on_host, self.own = torch.zeros(4), torch.Generator(self.device)

    def compute_loss(self, batch):
        inputs, targets = batch
        self.centre = inputs.mean(0) + (0 if self.centre is None else 0.9 * self.centre)
        self.on_host = self.on_host + self.centre.cpu()
        for generator in (self.state.rng.generator("noise", self.device), self.own):
            inputs = inputs + torch.randn(4, device=self.device, generator=generator)
        return F.cross_entropy(self.model(inputs - self.centre), targets)


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_a_run_moves_between_the_cpu_and_a_gpu(devices, capsys):
    build(Centred, device=devices[0], stop_at_step=3).fit()
    assert build(Centred, device=devices[1]).fit().finished
    assert "other random numbers" in capsys.readouterr().out


def test_a_run_from_a_gpu_continues_on_a_machine_without_one():
    build(Centred, stop_at_step=3).fit()
    code = "from tests.test_cuda import *; assert build(Centred).fit().step == 15"
    result = python("-c", code, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    assert "Continuing from ckpt/step_3" in result.stdout


def test_optimizer_state_returns_to_its_own_device():
    assert_exact(lambda: build(optimizer=torch.optim.ASGD), stops=[7])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in range(8))


@pytest.mark.parametrize("dataset", [Augmented(), Stream()])
def test_pin_memory_needs_no_worker(dataset):
    class Looking(Trainer):
        def loss_weight(self, batch):
            assert batch[0].is_pinned()
            return 1

    assert build(Looking, loader=DataLoader(dataset, 4, pin_memory=True)).fit().finished


def syncs_in(function):
    """How often the host waits for the GPU inside operations. `synchronize` is not among them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(one.message) for one in caught)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("optimizer", ["AdamW", "Lion"])
def test_more_steps_make_no_more_syncs(precision, optimizer):
    def syncs(steps):
        home = torch.optim if optimizer == "AdamW" else pytest.importorskip("pytorch_optimizer")
        trainer = build_full(
            subclass(setting(total=lambda: torch.zeros(3, device="cuda"))),
            optimizer=getattr(home, optimizer),
            loader=SeededLoader(Augmented(400), 4),
            loss_fn=nn.CrossEntropyLoss(torch.ones(3)),
            **{"max_steps": steps, "log_every_steps": 99, "precision": precision},
            checkpoint_dir=f"{steps}",
        )
        return syncs_in(trainer.fit)

    assert syncs(20) == syncs(3)


def test_a_save_waits_for_the_gpu_once_and_fills_pinned_memory(monkeypatch):
    waits, fill = [], tensor_file.Snapshot.fill

    def counting(self, tensors):
        assert syncs_in(lambda: fill(self, tensors)) == 0
        assert next(iter(self.tensors.values())).is_pinned()

    monkeypatch.setattr(tensor_file.Snapshot, "fill", counting)
    wait = torch.cuda.synchronize
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: waits.append(wait(device)))
    build().fit()
    assert len(waits) == 3


def test_the_outputs_of_an_evaluation_leave_the_gpu_batch_by_batch():
    class Scoring(Trainer):
        def eval_step(self, batch):
            return {"logits": self.model(batch[0])}

        def eval_metrics(self, outputs):
            return {"is_on_host": outputs["logits"].is_cpu}

    assert scores.keep(0, 1, {"x": torch.ones(2, device="cuda")}).values["x"].is_cpu
    assert build_full(Scoring).evaluate() == {"is_on_host": 1}


class Distilling(Trainer):
    def __init__(self, *args, keeps, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = network().cpu() if keeps else network()
        self.optimizer.add_param_group({"params": list(self.teacher.parameters())})

    def compute_loss(self, batch):
        return F.mse_loss(self.model(batch[0]), self.teacher(batch[0].cpu()).to(self.device))


def test_a_module_stays_on_the_cpu_or_is_named():
    assert_exact(lambda: build(Distilling, arguments={"keeps": True}), stops=[7])
    with pytest.raises(UsageError, match=r"call self.teacher.cpu\(\) in __init__"):
        build(Distilling, arguments={"keeps": False}).fit()


def test_an_average_that_was_sent_to_the_cpu_stays_there():
    def start(self):
        self.average = torch.optim.swa_utils.AveragedModel(self.model, device="cpu")
        self.head = nn.Linear(3, 3)
        self.first_weights = self.head.weight.cpu().detach().clone(), self.head.bias.cpu().detach()

    (trainer := build(subclass(start))).fit()
    assert trainer.head.weight.is_cuda
    assert all(one.is_cpu for one in trainer.average.parameters())


@needs_two
def test_a_model_on_two_gpus_is_refused():
    with pytest.raises(UsageError, match="model is on cuda:0 and cuda:1"):
        build(model=lambda: nn.Sequential(nn.Linear(4, 4).cuda(0), nn.Linear(4, 3).cuda(1)))


def on_images(loss):
    def step(self):
        loss(self.model[0].weight.view(1, 2, 4, 4)).backward()

    return subclass(step=step)


def pixel_loss(x, **options):
    return F.cross_entropy(x, torch.zeros_like(x[:, 0], dtype=torch.int64), **options)


def ctc_loss(x):
    return F.ctc_loss(x.view(8, 1, 4), torch.ones(1, 2, dtype=torch.int64).to(x.device), [8], [2])


@pytest.mark.parametrize(
    ("refused", "remedy", "way_round"),
    [
        (pixel_loss, 'reduction="none"', lambda x: pixel_loss(x, reduction="none").mean()),
        (
            lambda x: F.adaptive_avg_pool2d(x, 2).sum(),
            "fixed kernel",
            lambda x: F.avg_pool2d(x, 2).sum(),
        ),
        (ctc_loss, "on the CPU", lambda x: ctc_loss(x.cpu())),
    ],
)
def test_strict_mode_names_a_way_round_that_works(refused, remedy, way_round):
    make = partial(build, max_steps=1, checkpoint_dir=None)
    with pytest.raises(UsageError, match=f"{remedy}.*train.deterministic=warn"):
        make(on_images(refused)).fit()
    assert make(on_images(way_round)).fit().finished
    assert make(on_images(refused), deterministic="warn").fit().finished
