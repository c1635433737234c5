"""The recipe for a causal language model, on a tiny Llama whose tokens are bytes."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.parallel.forks import on
from tests.support import DEVICE, ROOT, assert_exact, mock_hub_kernels, rows
from tests.test_recipes import trainer_for
from trainloop import UsageError
from trainloop.checkpoint import format
from trainloop.cli.main import main

LORA, SHARD = (str(ROOT / f"configs/{name}.yaml") for name in ("finetune_lora", "shard"))


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def write_tiny_llama(folder):
    import peft  # noqa: F401
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="\0").save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=128, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def make(tiny_llama, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "recipes")
    if DEVICE == "cuda":
        mock_hub_kernels(monkeypatch.setattr)
    Path("numbers.txt").write_text(" ".join(map(str, range(300))))
    lines = (json.dumps({"text": f"WORD {chr(65 + n % 26) * (n % 7)}"}) for n in range(60))
    Path("words.jsonl").write_text("\n".join(lines))
    small = [f"model.name={tiny_llama}", "data.context=12", "data.sources.main.path=numbers.txt"]
    small += ["data.sources.words={path: words.jsonl, weight: 2}", "optimizer.lr=0.01"]
    small += ["train.max_steps=6", "train.batches_per_step=3", "train.log_every_steps=2"]
    small += ["scheduler.warmup_steps=1", "train.checkpoint_dir=ckpt"]
    return lambda *changes: trainer_for(
        "finetune_lm",
        *(c for c in changes if ".yaml" in c),
        *small,
        *(c for c in changes if "=" in c),
    )


@pytest.mark.parametrize("changes", [[], [LORA, "model.recompute=true", "train.precision=bf16"]])
def test_it_resumes_from_every_step(make, changes):
    assert_exact(partial(make, *changes))


def test_it_learns_sharded_moves_and_opens_in_transformers(make, tiny_llama, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(format, "PART_BYTES", 20_000)
    before = make().evaluate()["loss"]
    end = lambda *changes: make(SHARD, *changes).fit()  # noqa: E731
    straight = on(1, lambda: end("train.checkpoint_dir=straight").digest)
    on(3, lambda: end("train.stop_at_step=3").step)
    assert on(2, lambda: end().digest) == straight * 2 and rows() == rows("straight")
    assert rows()[-1]["eval/loss"] < before - 0.3
    assert json.loads(Path("ckpt/metrics.jsonl").open().readline())["time/tokens_per_second"] > 0  # noqa: SIM115

    assert main(["export", "ckpt", "out"]) == 0
    exported = load_file("out/model.safetensors")
    for folder in ("out", "ckpt/latest"):  # the checkpoint has transformers' own index
        Path(folder, "config.json").write_bytes((tiny_llama / "config.json").read_bytes())
        loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        torch.testing.assert_close(dict(loaded.state_dict()), exported, rtol=0, atol=0)


def sequences_of(trainer, **request):
    """All of the run's so far, since a list that a hook fills is restored too."""
    seen = []

    def note(model, _, batch):
        seen.extend(batch["input_ids"].tolist() if model.training else [])

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.fit(**request)
    return [bytes(one).decode() for one in seen]


def test_another_mix_keeps_the_place_of_each_source(make, capsys):
    longer = partial(make, "train.max_steps=12")
    alone = sequences_of(longer("data.sources.words=null", "train.checkpoint_dir=alone"))
    assert len(set(alone)) == len(alone)
    longer = partial(longer, "data.sources.main.weight=6")
    sequences_of(longer("data.sources.main.weight=1", "train.stop_at_step=6"))
    sequences_of(longer("train.stop_at_step=9"), allow_change=["data"])
    assert "goes on from its saved state" in capsys.readouterr().out
    mixed = sequences_of(longer())
    first, second = ([one for one in half if "W" not in one] for half in (mixed[:18], mixed[18:]))
    assert first + second == alone[: len(first + second)]
    assert 0 < len(first) < 9 < len(second) < 18


def test_a_resume_loads_nothing_again(make, monkeypatch):
    import finetune_lm

    make("train.max_steps=40", "train.stop_at_step=39").fit()
    trainer, loaded, sample = make("train.max_steps=40"), [], finetune_lm.Source.sample
    monkeypatch.setattr(finetune_lm.Source, "sample", lambda *a: (loaded.append(1), sample(*a))[1])
    assert trainer.fit().finished and len(loaded) < 10


def test_files_as_they_are_saved(make):
    clean = make().loader.dataset.fingerprint
    lines = Path("words.jsonl").read_text().split("\n")
    Path("words.jsonl").unlink()
    Path("Words.JSONL").write_text("\ufeff" + "\r\n\r\n".join(lines) + "\r\n", newline="")
    assert make("data.sources.words.path=W*.JSONL").loader.dataset.fingerprint == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.sources.words.field=body", 'words.jsonl, line 1: .* "body"'),
        ("data.sources.words.path=nowhere.txt", "nowhere.txt is no file"),
        ("data.sources.words.weight=-1", "data.sources.words takes"),
        ("data.sources.words.wieght=1", "data.sources.words takes"),
        ("data.context=900", "has 1090 tokens, and needs 1800"),
    ],
)
def test_mistakes(make, change, message):
    with pytest.raises(UsageError, match=message):
        make(change)
