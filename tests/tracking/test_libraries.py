"""Real libraries' objects, and optimizers whose state has any layout."""

import enum
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from tests.data.sources import SIZE, Transformed, brightness, collate_rows, table
from tests.support import DEVICE, Augmented, assert_same_end, build, setting, subclass, weights
from trainloop import SeededLoader, Trainer, load_weights

pytestmark = pytest.mark.filterwarnings("ignore")
Stage = enum.Enum("Stage", "EARLY LATE")


class Projector:
    basis = None


class Unusual(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "stage": Stage.EARLY})

    @torch.no_grad()
    def step(self):
        steps = self.state["steps"] = self.state.get("steps", 0) + 1
        group = self.param_groups[0]
        for parameter in group["params"]:
            projector = self.state[parameter].setdefault("projector", Projector())
            if projector.basis is None:
                projector.basis = parameter.grad.abs()
            parameter -= projector.basis * parameter.grad / steps / group["stage"].value
        group["stage"] = Stage.LATE


class Combined(torch.optim.Optimizer):
    """Muon for the matrices and AdamW for the rest, with a nested `state_dict`."""

    def __init__(self, parameters):
        parameters = list(parameters)
        self.parts = [
            torch.optim.Muon([one for one in parameters if one.ndim == 2]),
            torch.optim.AdamW([one for one in parameters if one.ndim != 2]),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}


@pytest.mark.parametrize("optimizer", [Unusual, Combined])
def test_an_optimizers_state_has_any_layout(optimizer):
    assert_same_end(partial(build, optimizer=optimizer))


def wide():
    return nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 64), nn.Linear(64, 3))


@pytest.mark.parametrize("name", ["Lookahead", "GaLore", "Ranger", "Prodigy", "SOAP"])
def test_pytorch_optimizer(name):
    library = pytest.importorskip("pytorch_optimizer")

    def optimizer(model):
        if name == "Lookahead":
            return library.Lookahead(torch.optim.AdamW(model.parameters()), k=4)
        options = (
            {"rank": 2, "scale": 1, "projection_type": "std", "update_proj_gap": 4}
            if name == "GaLore"
            else {}
        )
        return getattr(library, name)(model.parameters(), **options)

    assert_same_end(partial(build, model=wide, optimizer=optimizer))


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_low_bit_optimizer_state_comes_back_as_itself(name):
    make = partial(build, model=wide, optimizer=getattr(pytest.importorskip("torchao.optim"), name))
    with torch.compiler.set_stance("force_eager"):  # it would compile each parameter's step
        assert_same_end(make)
        make(stop_at_step=2).fit()
        (resumed := make(stop_at_step=2)).fit()
    state = resumed.optimizer.state[resumed.model[2].weight]
    assert type(state["exp_avg"]).__name__ == f"OptimState{name[5:]}"


@pytest.mark.parametrize("save_frozen", [True, False])
def test_quantised_weights_come_back_as_themselves(save_frozen):
    quantization = pytest.importorskip("torchao.quantization")

    def model():
        layers = wide()
        layers[:3].requires_grad_(False)
        quantization.quantize_(layers[:3], quantization.Int8WeightOnlyConfig())
        return layers

    make = partial(build, model=model, save_frozen=save_frozen)
    assert_same_end(make)
    (trainer := make()).fit()
    if save_frozen:
        assert torch.int8 in {
            one.dtype for one in load_file("ckpt/latest/model.safetensors").values()
        }
        loaded, features = load_weights(model().to(DEVICE), "ckpt"), torch.ones(1, 4).to(DEVICE)
        assert type(loaded[2].weight) is type(trainer.model[2].weight)
        assert loaded(features).equal(trainer.model(features))


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=9, num_hidden_layers=2, **sizes)
    )


def tokens():
    return list(torch.randint(9, (5, 2, 4), generator=torch.Generator().manual_seed(0)))


class Distilling(Trainer):
    def compute_loss(self, batch):
        states = self.model(batch, output_hidden_states=True).hidden_states
        assert len(states) == 3
        return sum(state.sin().mean() for state in states)


def test_hooks_that_transformers_adds_on_first_use_are_added_again():
    assert_same_end(
        lambda **config: build(
            Distilling, model=bert, loader=tokens(), eval_loader=tokens(), **config
        )
    )


def test_adaloras_allocator():
    peft = pytest.importorskip("peft")

    class Allocating(Trainer):
        def compute_loss(self, batch):
            return self.model(input_ids=batch).last_hidden_state.sin().mean()

        def optimizer_step(self):
            self.model.base_model.update_and_allocate(self.state.step)
            super().optimizer_step()

    def model():
        steps = {"tinit": 1, "tfinal": 2, "deltaT": 2, "total_step": 15}
        config = peft.AdaLoraConfig(
            init_r=4, target_r=2, target_modules=["query", "value"], **steps
        )
        return peft.get_peft_model(bert(), config)

    assert_same_end(lambda **config: build(Allocating, model=model, loader=tokens(), **config))


def test_torchmetrics():
    library = pytest.importorskip("torchmetrics")

    def metrics():
        options = {"task": "multiclass", "num_classes": 3}
        return library.MetricCollection([library.Accuracy(**options), library.AUROC(**options)])

    def step(self):
        self.metrics(torch.randn(4, 3).softmax(-1), torch.arange(4) % 3)
        self.mean.update(torch.rand(()))
        return sum(self.metrics.compute().values()) + self.mean.compute()

    def epoch_end(self):
        self.metrics.reset()
        self.mean = library.MeanMetric()

    kind = subclass(setting(metrics=metrics, mean=library.MeanMetric), step, epoch_end)
    assert_same_end(partial(build, kind))


def test_a_curriculum_of_albumentations():
    library = pytest.importorskip("albumentations")

    def epoch_end(self):
        dataset = self.loader.dataset
        dataset.transform.args[0].transforms[0].p = 0.5
        if self.state.epoch:
            transform = library.Compose([library.RandomGamma(p=1), library.GaussNoise(p=1)])
            dataset.transform = partial(brightness, transform)

    def make(**config):
        transform = library.Compose([library.RandomBrightnessContrast(p=1)], seed=3)
        loader = DataLoader(Transformed(partial(brightness, transform)), 4)
        return build(subclass(epoch_end=epoch_end), loader=loader, epochs=4, **config)

    def end(**config):
        (trainer := make(**config)).fit()
        return weights(trainer)

    for stop in (3, 6, 8, 10):
        end(stop_at_step=stop)
    assert end() == end(checkpoint_dir=None)


def test_a_datasets_table_on_the_trainer_and_in_the_loader():
    def step(self):
        return (
            1
            + self.extra[self.state.step % SIZE]["id"]
            + len(self.frame["id"]) / len(self.loader.dataset)
        )

    def make(**config):
        kind = subclass(setting(extra=table, frame=lambda: table().to_pandas()), step)
        return build(kind, loader=SeededLoader(table(), 4, collate_fn=collate_rows), **config)

    assert_same_end(make)


@pytest.mark.parametrize("wrap", [torch.jit.script, partial(torch.compile, backend="eager")])
def test_a_scripted_or_compiled_teacher(wrap):
    kind = subclass(
        setting(teacher=lambda: wrap(wide())),
        lambda self: self.teacher(torch.ones(4).to(DEVICE)).sum().item(),
    )
    assert_same_end(
        lambda **config: build(kind, eval_loader=SeededLoader(Augmented(4), 4), **config)
    )
