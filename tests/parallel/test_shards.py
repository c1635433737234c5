"""What `train.shard` covers, what it refuses, and how much each process holds."""

import copy
import gc
import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.parallel.forks import on
from tests.parallel.models import Stack, make
from tests.parallel.test_same_bits import Moody, end_of
from tests.run.test_optimizers import OPTIMIZERS
from tests.support import Augmented, rows, subclass
from tests.test_recipes import shortened, trainer_for
from trainloop import (
    SaveError,
    SeededLoader,
    TrainConfig,
    Trainer,
    UsageError,
    load_weights,
    sharded,
)
from trainloop.checkpoint import files, format, manifest
from trainloop.cli.main import main
from trainloop.parallel.processes import is_main, rank

sharding = partial(make, shard=True)


def assert_like_a_whole_run(**options):
    """Through whole and sharded stretches on several numbers of processes."""
    whole = make(checkpoint_dir="whole", **options).fit().digest
    for count, shard, stop in ((1, False, 1), (3, True, 2), (2, True, 4), (1, False, None)):
        moved, _ = end_of(count, "moved", shard=shard, stop_at_step=stop, **options)
    assert moved == whole or not main(["diff", "whole", "moved"])


class Averaging(Trainer):
    """An average in each of the forms that programs keep one in."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.ema = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        self.teacher = copy.deepcopy(self.model).requires_grad_(False).eval()
        self.shadow = {name: one.detach().clone() for name, one in self.model.named_parameters()}
        self.named, self.late = list(self.model.named_parameters()), None

    def compute_loss(self, batch):
        with torch.no_grad():
            target = self.teacher(batch[0])
        return super().compute_loss(batch) + F.mse_loss(self.model(batch[0]), target)

    def optimizer_step(self):
        super().optimizer_step()
        self.ema.update_parameters(self.model)
        self.teacher.load_state_dict(self.shadow)
        self.late = self.late or [torch.zeros_like(one) for one in self.model.parameters()]
        with torch.no_grad():
            for (name, weight), total in zip(self.named, self.late, strict=True):
                self.shadow[name].mul_(0.5).add_(weight, alpha=0.5)
                total += weight

    def eval_step(self, batch):
        return {"loss": F.cross_entropy(self.ema(batch[0]), batch[1])}


def test_averages():
    assert_like_a_whole_run(kind=Averaging, monitor="loss")
    assert rows("moved")[-2]["eval/loss"] == rows("whole")[-2]["eval/loss"]


def test_a_single_sharded_tensor_beside_state_of_each_process():
    def step(self):
        self.own = rank()

    def epoch_end(self):
        self.last = self.model.head.weight.detach() + getattr(self, "last", 0)

    options = {"kind": subclass(step=step, epoch_end=epoch_end), "shard": True}
    end_of(2, "resumed", stop_at_step=4, **options)
    assert end_of(2, "resumed", **options) == end_of(2, "straight", **options)


def with_groups(model):
    weights = list(model.parameters())
    return torch.optim.Adagrad([{"params": weights[:3], "lr": 0.1}, {"params": weights[3:]}])


def looking_ahead(weights):
    return pytorch_optimizer.Lookahead(torch.optim.AdamW(weights), k=2)


@pytest.mark.parametrize(
    "optimizer",
    [
        with_groups,
        partial(torch.optim.AdamW, foreach=True),
        OPTIMIZERS["schedule-free"],
        looking_ahead,
    ],
    ids=["built with state", "foreach", "schedule-free", "a wrapper"],
)
def test_optimizers(optimizer):
    class Scaled(Stack):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            return super().forward(x) * self.scale

    assert_like_a_whole_run(model=Scaled, optimizer=optimizer, scheduler=None)


def test_freezing_unfreezing_and_hooks_on_weights():
    def start(self):
        self.model.blocks[0].requires_grad_(False)
        self.model.head.weight.register_hook(lambda gradient: gradient * 3)

    def epoch_end(self):
        self.model.blocks[0].requires_grad_(True)

    assert_like_a_whole_run(kind=subclass(start, epoch_end=epoch_end), save_frozen=False)
    assert "blocks.0.up.weight" not in load_file("moved/step_2/model.safetensors")


def before_stepping(edit):
    class Editing(Trainer):
        def optimizer_step(self):
            with torch.no_grad():
                edit(self.model.blocks[0].up.weight)
            super().optimizer_step()

    return Editing


EDITS = {
    "a number": lambda weight: weight.grad.div_(1 + weight.grad.norm().item()),
    "torch's clipping": lambda weight: nn.utils.clip_grad_norm_([weight], 0.01),
    "noise": lambda weight: weight.grad.add_(torch.randn_like(weight)),
    "a new start": nn.init.xavier_uniform_,
    "rows": lambda weight: weight.grad.__setitem__(slice(9), 0),
    "a mask": lambda weight: weight.mul_(torch.arange(13)[:, None] % 2),
    "data": lambda weight: setattr(weight, "data", weight.data.clamp(-0.2, 0.2)),
    "a gradient's data": lambda weight: setattr(weight.grad, "data", weight.grad.sign()),
    "columns": lambda weight: weight.copy_(F.normalize(weight, dim=0)),
}


@pytest.mark.parametrize("name", EDITS)
def test_arithmetic_on_shards_is_that_on_whole_weights(name):
    options = {"kind": before_stepping(EDITS[name]), "max_steps": 3, "checkpoint_dir": None}
    digests = on(2, lambda: sharding(**options).fit().digest)
    assert digests[0] == make(**options).fit().digest


def test_a_pickled_weight_is_whole():
    def save(self):
        torch.save(self.model.state_dict(), f"{rank()}.pt")

    end_of(2, "ckpt", shard=True, epochs=1, kind=subclass(epoch_end=save))
    torch.testing.assert_close(dict(torch.load("1.pt")), load_file("ckpt/latest/model.safetensors"))


class Adversarial(Trainer):
    """With a gradient penalty, and with the critic frozen and cleared around its calls."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 1))
        self.judge = nn.Linear(3, 1)
        self.other = torch.optim.SGD([*self.critic.parameters(), *self.judge.parameters()], 0.1)

    def train_step(self, batches):
        fake = self.model(batches[0][0])
        self.judge.requires_grad_(False)
        score = self.judge(fake)
        self.judge.requires_grad_(True)
        self.backward((score * self.judge(fake) + self.critic(fake)).mean())
        self.optimizer_step()
        fake = fake.detach().requires_grad_()
        score = (self.critic(fake) + self.judge(fake)).sum()
        (slope,) = torch.autograd.grad(score, fake, create_graph=True)
        self.judge.zero_grad()
        self.backward(score + slope.square().sum())
        self.optimizer_step(self.other)


def test_a_gradient_penalty_and_a_critic_that_is_frozen_and_cleared():
    options = {"kind": Adversarial, "batches_per_step": 2, "max_steps": 3, "drop_last": True}
    end_of(2, "whole", **options), end_of(2, "sharded", shard=True, **options)
    found = [load_file(f"{one}/latest/state.safetensors") for one in ("whole", "sharded")]
    torch.testing.assert_close(*found)


def test_a_layer_that_keeps_its_weights_in_a_list():
    class Recurrent(Stack):
        def __init__(self):
            super().__init__()
            self.memory = nn.LSTM(4, 4)

        def forward(self, x):
            return super().forward(self.memory(x)[0])

    end_of(2, "moved", shard=True, model=Recurrent, stop_at_step=2)
    ends = [end_of(1, one, shard=True, model=Recurrent) for one in ("moved", "straight")]
    assert ends[0] == ends[1] and not Path("moved/latest/state.safetensors").exists()


def test_skipped_steps():
    def step(self):
        return float("inf") if self.state.step == 2 and self.model.training else 1

    assert_like_a_whole_run(kind=subclass(step=step), skip_nonfinite=1)
    assert rows("moved")[2]["skipped_steps"] == 1


def llama(lora):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=31, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    )
    if not lora:
        return model
    model.gradient_checkpointing_enable()
    return get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))


def sentences(count=22):
    ids = torch.arange(count * 6).view(count, 6) ** 2 % 31
    return SeededLoader([{"input_ids": row, "labels": row} for row in ids], 2)


class Generating(Trainer):
    def eval_step(self, batch):
        """Each batch takes another number of passes."""
        ids = batch["input_ids"]
        made = self.model.generate(input_ids=ids, max_new_tokens=1 + int(ids[0, 0]) % 3)
        states = self.model(input_ids=ids, output_hidden_states=True).hidden_states
        return {"last": made[:, -1].float().mean(), "layers": len(states)}


@pytest.mark.parametrize("lora", [False, True])
def test_transformers(lora):
    llama(lora)  # so that no fork has to import it
    options = {"model": partial(llama, lora), "loader": sentences, "eval_loader": sentences(5)}
    assert_like_a_whole_run(kind=Generating, loss_fn=None, save_frozen=False, **options)
    evaluations = [[row for row in rows(one) if "eval/last" in row] for one in ("whole", "moved")]
    assert evaluations[0] == evaluations[1] and evaluations[0][0]["eval/layers"] == 3


def test_compiled():
    options = {"shard": True, "compile": True, "epochs": 1, "eval_loader": None, "drop_last": True}
    end_of(2, "moved", stop_at_step=1, **options)
    assert end_of(1, "moved", **options) == end_of(1, "straight", **options)


def test_a_custom_step_with_uneven_passes():
    class Alternating(Trainer):
        def train_step(self, batches):
            for batch in batches:
                self.backward(F.cross_entropy(self.model(batch[0]), batch[1]), batch)
            self.optimizer_step()

    options = {"kind": Alternating, "model": lambda: Stack(0), "drop_last": True}
    assert end_of(2, "two", shard=True, **options)[0] == make(**options).fit().digest


@pytest.mark.parametrize("name", ["gan", "pretrain_gpt"])
def test_the_recipes_need_no_change(name):
    changed = shortened(name, None)

    def end(*changes):
        own = [*changed, "train.clip_grad_norm=null", "train.batches_per_step=2"]
        trainer = trainer_for(
            name, *own, "loader.drop_last=true", "train.checkpoint_dir=null", *changes
        )
        return trainer.fit().metrics, trainer.state.step

    whole, found = (on(2, partial(end, f"train.shard={shard}"))[0] for shard in (False, True))
    assert found == (pytest.approx(whole[0], rel=1e-4), whole[1])


def test_one_process_may_call_the_model_alone():
    class Sampling(Trainer):
        def on_log(self, values):
            print(self.model(torch.ones(1, 4)).sum())

        def on_epoch_end(self):
            if is_main():
                self.model(torch.ones(1, 4))
            dist.barrier()

    def job():
        (trainer := sharding(kind=Sampling, epochs=1)).fit()
        trainer.model.eval()
        return trainer.model(torch.ones(1, 4)).tolist() if is_main() else None

    found = on(2, job)[0]
    assert found == load_weights(Stack(), "ckpt").eval()(torch.ones(1, 4)).tolist()


def test_evaluating_before_between_and_from_a_checkpoint():
    def job():
        trainer = sharding(stop_at_step=3, eval_loader=SeededLoader(Augmented(4), 3))
        scores = [trainer.evaluate()]
        trainer.fit()
        trainer.config = TrainConfig(**vars(trainer.config) | {"stop_at_step": None})
        scores += [trainer.evaluate(), trainer.fit().metrics]
        return [*scores, trainer.evaluate(checkpoint="ckpt/step_3"), trainer.evaluate()]

    first, middle, last, borrowed, again = on(3, job)[0]
    assert first != middle == borrowed != last == again
    assert (
        last == make(checkpoint_dir=None, eval_loader=SeededLoader(Augmented(4), 3)).fit().metrics
    )


# Memory.


def bytes_in_tensors():
    tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, nn.Parameter)]
    return sum(
        {
            one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors
        }.values()
    )


def test_a_process_holds_its_share_and_one_unit():
    def job():
        trainer, held = sharding(model=partial(Stack, 12, 96), checkpoint_dir=None, max_steps=3), []
        weights = sum(one.nbytes for one in trainer.model.parameters())
        trainer.model.blocks[1].up.weight.register_hook(lambda _: held.append(bytes_in_tensors()))
        trainer.fit()
        return max(held) / (4 * weights)

    assert max(on(3, job)) < 1 / 3 * 1.15 + 1 / 12


def test_autocast_keeps_no_copy_of_the_blocks():
    class Looking(Trainer):
        def compute_loss(self, batch):
            with torch.profiler.profile(profile_memory=True) as profile:
                loss = super().compute_loss(batch)
            self.log(kept=sum(one.self_cpu_memory_usage for one in profile.events()))
            return loss

    options = {"model": partial(Stack, 8, 128), "precision": "bf16", "eval_loader": None}
    end_of(1, "ckpt", shard=True, kind=Looking, max_steps=1, batches_per_step=1, **options)
    assert rows()[0]["kept"] < sum(one.numel() for one in Stack(8, 128).parameters()) * 2 / 4


# Checkpoints.


def test_a_large_state_is_split_alike_by_any_number(monkeypatch, capsys):
    monkeypatch.setattr(format, "PART_BYTES", 700)
    assert end_of(1, "one", shard=True) == end_of(3, "three", shard=True)
    saved = manifest.verify(Path("three/latest"))
    assert all(map(manifest.OWN_FILE.fullmatch, saved["files"]))
    index = json.loads(Path("three/latest/model.safetensors.index.json").read_text())
    assert index["weight_map"]["head.bias"] == "model-00003-of-00003.safetensors"
    assert len(manifest.parts_of(saved, "optimizer.safetensors")) > 4

    assert on(2, lambda: sharding(checkpoint_dir=None).fit().digest)[0] == saved["digest"]
    whole = make(checkpoint_dir="whole")
    assert whole.evaluate(checkpoint="three") == saved["state"]["metrics"]
    whole.fit("three/epoch_0")
    assert main(["export", "three", "out"]) == 0
    torch.testing.assert_close(
        load_file("out/model.safetensors"), dict(whole.model.state_dict()), rtol=0, atol=0
    )
    assert main(["diff", "three/epoch_0", "three", "--all"]) == 1
    assert "optimizer.state.model.head.bias.exp_avg" in capsys.readouterr().out


def test_each_process_writes_its_files_while_training_goes_on(monkeypatch):
    def job():
        trainer, write, written = sharding(epochs=1, save_every_steps=1), files.write, []

        def slowly(path, chunks):
            while "step_1" in str(path) and "safetensors" in path.name and trainer.state.step < 2:
                time.sleep(0.01)
            written.append(path.name)
            write(path, chunks)

        files.write = slowly
        trainer.fit()
        return {name for name in written if "safetensors" in name}

    assert on(2, job) == [{"model.safetensors"}, {"optimizer.safetensors"}]


@pytest.mark.parametrize(("victim", "name"), [(0, "model"), (1, "optimizer"), (0, "manifest")])
def test_a_kill_during_a_save_leaves_it_absent(victim, name):
    def job():
        write = files.write

        def dying(path, chunks):
            write(path, chunks)
            if rank() == victim and "epoch_1" in str(path) and path.name.startswith(name):
                os.kill(os.getpid(), signal.SIGKILL)

        files.write = dying
        sharding().fit()

    assert on(2, job, may_fail=True)[victim] is None
    assert not Path("ckpt/epoch_1").exists() and manifest.verify(Path("ckpt/latest"))
    assert end_of(3, "ckpt", shard=True)[0] == make(checkpoint_dir=None).fit().digest


def test_a_full_disk_on_another_process_is_reported():
    def job():
        if rank():
            files.write = lambda path, chunks: open("/dev/full", "wb", buffering=0).write(b"x")  # noqa: SIM115
        sharding().fit()

    error = on(2, job, may_fail=True)[0]
    assert isinstance(error, SaveError) and "No space left" in str(error)
    assert not list(Path("ckpt").glob("*epoch*"))


# Refusals.


class Editing(Stack):
    def forward(self, x):
        self.head.weight.data.mul_(0.5)
        return super().forward(x)


class Peeking(Stack):
    def forward(self, x):
        return super().forward(x) + F.linear(self.first(x), self.blocks[0].up.weight)[:, :3]


class Penalised(Trainer):
    def compute_loss(self, batch):
        return super().compute_loss(batch) + self.model.blocks[1].up.weight.square().sum()


class Watching(Trainer):
    def on_log(self, values):
        print(self.model.head.weight.norm())


def hooked():
    (model := Stack()).head.bias.register_post_accumulate_grad_hook(print)
    return model


def wrapped(self):
    self.critic = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))


REFUSALS = {
    "model is sharded already": {"model": lambda: dist.fsdp.fully_shard(Stack())},
    "model is in Distr": {"model": lambda: nn.parallel.DistributedDataParallel(Stack())},
    "critic is in Distr": {"kind": subclass(wrapped)},
    "names Blok.*Did you mean Block": {"shard": ["Blok"]},
    "is a Adafactor": {"optimizer": torch.optim.Adafactor},
    "is a LBFGS": {"optimizer": torch.optim.LBFGS},
    "lazy module": {"model": lambda: nn.LazyLinear(3)},
    "model.head.bias has a hook": {"model": hooked},
    "model.head.weight is changed during a forward": {"model": Editing},
    "the shard of model.blocks.0.up.weight": {"model": Peeking, "batches_per_step": 2},
    "the shard of model.blocks.1.up.weight": {"kind": Penalised, "batches_per_step": 2},
    "process 0 needs the whole": {"kind": Watching},
    "a slice or a flat view": {"kind": before_stepping(lambda weight: weight.grad[:2].zero_())},
    "test_shards.py, line .* cannot compute": {"kind": before_stepping(lambda w: w.grad.unique())},
    "cannot be copied": {"kind": subclass(epoch_end=lambda self: copy.deepcopy(self.model))},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(UsageError, match=message):
        on(2, lambda: sharding(**REFUSALS[message]).fit())


def test_units_by_their_classes(capfd):
    def gathered_in_head(**options):
        trainer, found = make(model=Moody, max_steps=1, checkpoint_dir=None, **options), set()
        trainer.model.head.register_forward_hook(
            lambda *_: found.update(
                name.partition(".")[0]
                for name, one in trainer.model.named_parameters()
                if not sharded.is_sharded(one)
            )
        )
        trainer.fit()
        return found

    assert on(1, partial(gathered_in_head, shard=True)) == [{"first", "head", "rare", "never"}]
    assert on(1, partial(gathered_in_head, shard=["Block", "Linear"])) == [{"head"}]
    assert "no list of blocks" not in capfd.readouterr().out
    on(1, lambda: sharding(model=lambda: nn.Linear(4, 3), max_steps=1).fit().step)
    assert "no list of blocks" in capfd.readouterr().out
    with pytest.raises(UsageError, match="a list of class names"):
        TrainConfig(epochs=1, shard="a block")
