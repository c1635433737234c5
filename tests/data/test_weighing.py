"""Several batches in an update, or in an evaluation, equal one large batch to rounding."""

import copy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, default_collate

from tests.support import DEVICE, assert_exact, build, rows
from trainloop import Trainer, UsageError
from trainloop.data.batches import count_samples, to_device

SGD = partial(torch.optim.SGD, lr=1.0)
GENERATOR = torch.Generator().manual_seed(0)
IDS = torch.randint(5, 20, (4, 8), generator=GENERATOR)
# The first sample is full, so the batch that is measured shows no padding.
IS_REAL = torch.arange(8) < torch.tensor([[8], [2], [3], [6]])
LABELS = IDS.masked_fill(~IS_REAL, -100)


def with_loss(loss):
    return type("Custom", (Trainer,), {"compute_loss": lambda self, b: loss(self.model, b)})


def assert_equals_one_batch(samples, model, loss=None, collate=default_collate, **options):
    """The update and the evaluation's loss from single samples, against a plain loop's."""
    loader = DataLoader(samples, 1, collate_fn=collate)
    options |= {"epochs": 1, "batches_per_step": len(samples), "checkpoint_dir": None}
    options |= {"model": model, "optimizer": SGD, "loader": loader, "deterministic": False}
    trainer = build(with_loss(loss) if loss else Trainer, **options)
    plain = copy.deepcopy(trainer.model)
    expected = trainer.compute_loss.__func__(
        type("Plain", (), {"model": plain, "loss_fn": trainer.loss_fn}),
        to_device(collate(samples), trainer.device),
    )
    expected.backward()
    assert trainer.evaluate(loader)["loss"] == pytest.approx(expected.item(), rel=1e-4)
    before = [one.detach().clone() for one in trainer.model.parameters()]
    trainer.fit()
    for old, new, one in zip(before, trainer.model.parameters(), plain.parameters(), strict=True):
        gradient = torch.zeros_like(one) if one.grad is None else one.grad
        torch.testing.assert_close(
            old - new, gradient, rtol=1e-3, atol=1e-5 * max(1, expected.item())
        )


def samples_of(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def without_dropout(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.forward = lambda x: x
        for name, value in vars(layer).items():
            if type(value) is float and ("drop" in name or name == "p"):
                setattr(layer, name, 0.0)
    return model


def transformers_case(name):
    t = pytest.importorskip("transformers")
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2}
    llama = t.LlamaConfig(vocab_size=20, **small)
    text = {"input_ids": IDS, "labels": LABELS}
    if name == "Llama":
        return lambda: t.LlamaForCausalLM(llama), text
    if name == "Llama, with a masked prompt":
        labels = LABELS.clone()
        labels[0, :3] = -100
        return lambda: t.LlamaForCausalLM(llama), text | {"labels": labels}
    if name == "T5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = t.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
        return lambda: t.T5ForConditionalGeneration(config), text
    if name.startswith("Bart"):
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
        sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
        return lambda: getattr(t, name)(t.BartConfig(vocab_size=20, d_model=8, **sizes)), text
    images = torch.randn(4, 3, 16, 16, generator=GENERATOR)
    if name == "Llava":
        vision = t.CLIPVisionConfig(image_size=16, patch_size=16, **small)
        config = t.LlavaConfig(vision_config=vision, text_config=llama, image_token_index=1)
        ids = IDS.index_fill(1, torch.tensor(1), 1)
        columns = text | {"input_ids": ids, "pixel_values": images}
        return lambda: t.LlavaForConditionalGeneration(config), columns
    if name == "Segformer":
        sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "patch_sizes": [3]}
        sizes |= {"strides": [4], "num_attention_heads": [1], "mlp_ratios": [1]}
        config = t.SegformerConfig(
            num_encoder_blocks=1, decoder_hidden_size=8, num_labels=20, drop_path_rate=0.0, **sizes
        )
        labels = IDS.masked_fill(~IS_REAL, 255).repeat(1, 32).view(4, 16, 16)
        columns = {"pixel_values": images, "labels": labels}
        return lambda: t.SegformerForSemanticSegmentation(config), columns
    sizes = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "mask_time_prob": 0.0}
    sizes |= {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 1, "layerdrop": 0.0}
    config = t.Wav2Vec2Config(vocab_size=20, ctc_loss_reduction=name.split()[1], **small, **sizes)
    return lambda: t.Wav2Vec2ForCTC(config), {
        "input_values": images[:, 0, :4].flatten(1),
        "labels": LABELS,
    }


@pytest.mark.parametrize(
    "name",
    [
        *("Llama", "Llama, with a masked prompt", "T5", "Llava", "Segformer"),
        *("BartForCausalLM", "BartForConditionalGeneration", "CTC sum", "CTC mean"),
    ],
)
def test_the_models_of_transformers(name):
    model, columns = transformers_case(name)
    assert_equals_one_batch(samples_of(**columns), lambda: without_dropout(model()))


def entropy(model, ids, labels, **options):
    return F.cross_entropy(model(ids).flatten(0, -2), labels.flatten(), **options)


def ignoring_by_the_mask(model, b):
    labels = b["ids"].masked_fill(b["mask"] == 0, -100)
    return entropy(model, b["ids"][:, :-1], labels[:, 1:])


def ignoring_in_place(model, b):
    labels = b["padded"].clone()
    labels[labels == 0] = -100
    return entropy(model, b["ids"], labels)


def by_hand(model, b):
    losses = -model(b["ids"]).log_softmax(-1).gather(2, b["padded"][..., None])[..., 0]
    mask = (b["padded"] != 0).float()
    return (losses * mask).sum() / mask.sum()


def fused(model, b):
    """It calls none of torch's losses, and divides where no probe sees it."""
    labels = b["labels"][:, 1:]
    picked = model(b["input_ids"][:, :-1]).log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])
    return -(picked[..., 0] * (labels >= 0) / (labels >= 0).sum()).sum()


def each(model, b):
    return entropy(model, b["ids"], b["labels"], reduction="none").view(-1, 8)


def decay(model):
    return 0.01 * F.mse_loss(model.weight, torch.zeros_like(model.weight), reduction="sum")


CLASS_WEIGHTS = torch.arange(1.0, 21.0, device=DEVICE)
LOSSES = {
    "another ignore_index": lambda m, b: entropy(m, b["ids"], b["padded"], ignore_index=0),
    "class weights": lambda m, b: entropy(m, b["ids"], b["labels"], weight=CLASS_WEIGHTS),
    "labels from a mask": ignoring_by_the_mask,
    "labels from a pad token": ignoring_in_place,
    "a selection": lambda m, b: entropy(m, *2 * [b["ids"][b["mask"].bool()]]),
    "a masked mean": by_hand,
    "a masked regression": lambda m, b: F.mse_loss(
        m(b["ids"])[b["mask"].bool()][:, 0], b["ids"][b["mask"].bool()].float()
    ),
    "a sum": lambda m, b: entropy(m, b["ids"], b["labels"], reduction="sum"),
    "a sum and a term": lambda m, b: (
        entropy(m, b["ids"], b["labels"], reduction="sum") + m(b["ids"]).square().sum()
    ),
    "a sum by the samples": lambda m, b: (
        entropy(m, b["ids"], b["labels"], reduction="sum") / len(b["ids"])
    ),
    "a sum by the tokens": lambda m, b: (
        entropy(m, b["ids"], b["padded"], ignore_index=0, reduction="sum") / b["mask"].sum().item()
    ),
    "a mean of sums": lambda m, b: (
        entropy(m, b["ids"], b["labels"], reduction="none").view(-1, 8).sum(1).mean()
    ),
    "a target from a comparison": lambda m, b: entropy(m, b["ids"], (b["padded"] == 0).long()),
    "a fused loss": fused,
    "labels where a mask is 1": lambda m, b: entropy(
        m, b["ids"], torch.where(b["mask"] == 1, b["ids"], -100)
    ),
    "labels by their lengths": lambda m, b: entropy(
        m, b["ids"], b["ids"].masked_fill(torch.arange(8).to(DEVICE) >= b["length"][:, None], -100)
    ),
    "time first": lambda m, b: entropy(m, b["ids"].T[:-1], b["labels"].T[1:]),
    "a mean of a selection": lambda m, b: each(m, b)[b["labels"] >= 0].mean(),
    "a masked mean and more": lambda m, b: (
        0.5 * (each(m, b) * b["mask"].type_as(m.weight)).sum() / (b["mask"].sum() + 1e-8) + decay(m)
    ),
    "a sum by the lengths": lambda m, b: each(m, b).sum() / b["length"].sum(),
    "an expanded mask": lambda m, b: (
        (m(b["ids"]).square() * b["mask"][..., None]).sum() / (20 * b["mask"].sum())
    ),
    "a mask from a comparison": lambda m, b: (
        (m(b["ids"]).square().sum(2) * (b["padded"] > 0)).sum() / (b["padded"] > 0).sum()
    ),
    "preferences": lambda m, b: -F.logsigmoid(0.1 * each(m, b).sum(1)).mean(),
    "a mean of means and more": lambda m, b: (each(m, b).sum(1) / b["length"]).mean() + decay(m),
    "a mean and a summed penalty": lambda m, b: each(m, b).sum(1).mean() + decay(m),
    "a part of a sum": lambda m, b: 0.3 * entropy(m, b["ids"], b["labels"], reduction="sum"),
}
TOKENS = samples_of(
    ids=IDS,
    input_ids=IDS,
    labels=LABELS,
    mask=IS_REAL.long(),
    padded=IDS * IS_REAL,
    length=IS_REAL.sum(1),
)
TAGGER = partial(nn.Embedding, 20, 20)


@pytest.mark.parametrize("first", [0, 1], ids=["full", "padded"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_of_ones_own(name, first):
    assert_equals_one_batch(TOKENS[first:] + TOKENS[:first], TAGGER, LOSSES[name])


def test_a_first_batch_without_labels_is_passed_over():
    samples = [TOKENS[0] | {"padded": torch.zeros_like(IDS[0])}, *TOKENS]
    loader, kind = DataLoader(samples, 1), with_loss(LOSSES["another ignore_index"])
    trainer = build(kind, model=TAGGER, loader=loader, batches_per_step=5)
    assert trainer.fit().weighing["labels"]["number"] == 0


@dataclass
class Tokens:
    input_ids: torch.Tensor
    labels: torch.Tensor


def test_labels_in_a_dataclass():
    assert_equals_one_batch(
        list(zip(IDS, LABELS, strict=True)),
        TAGGER,
        lambda model, batch: entropy(model, batch.input_ids, batch.labels),
        collate=lambda samples: Tokens(*default_collate(samples)),
    )


def test_a_summed_loss_fn_is_logged_as_a_sum():
    samples = list(zip(IDS.float(), IDS[:, :2].float(), strict=True))
    options = {"model": partial(nn.Linear, 8, 2), "loss_fn": nn.MSELoss(reduction="sum")}
    assert_equals_one_batch(samples, **options)
    for size in (1, 4):
        loader = DataLoader(samples, size)
        build(loader=loader, batches_per_step=4 // size, checkpoint_dir=f"{size}", **options).fit()
    assert rows("1")[0]["epoch/loss"] == pytest.approx(rows("4")[0]["epoch/loss"])


@pytest.mark.parametrize("task", ["graphs", "classes of nodes", "values of nodes", "some nodes"])
def test_torch_geometric(task):
    geometric = pytest.importorskip("torch_geometric")

    def graph(size):
        edges, x = torch.randint(size, (2, 3), generator=GENERATOR), IDS.flatten()[: 2 * size]
        return geometric.data.Data(
            x.view(-1, 2) / 9, edges, y=x[:size] % 3, score=torch.ones(1), chosen=x[:size] > 9
        )

    def loss(model, batch):
        out = model(batch.x, batch.edge_index)
        if task == "graphs":
            return F.mse_loss(geometric.nn.global_add_pool(out, batch.batch)[:, 0], batch.score)
        if task == "values of nodes":
            return F.mse_loss(out[:, 0], batch.y.float())
        chosen = batch.chosen if task == "some nodes" else slice(None)
        return F.cross_entropy(out[chosen], batch.y[chosen])

    def collate(groups):
        return geometric.data.Batch.from_data_list([one for group in groups for one in group])

    groups = [[graph(3), graph(4)], [graph(9)], [graph(5), graph(4), graph(6)]]
    assert_equals_one_batch(groups, lambda: geometric.nn.GraphConv(2, 3), loss, collate)


def test_a_detection_batch():
    def loss(model, batch):
        images, targets = batch
        guesses = torch.stack([model(image.mean((1, 2))) for image in images])
        return F.l1_loss(guesses, torch.stack([target["boxes"][0] for target in targets]))

    def collate(groups):
        return tuple(zip(*(one for group in groups for one in group), strict=True))

    samples = [(torch.randn(3, 4 + n, 4), {"boxes": torch.randn(3, 4)}) for n in range(6)]
    groups = [samples[:1], samples[1:]]
    assert_equals_one_batch(groups, partial(nn.Linear, 3, 4), loss, collate)


IMAGES = torch.zeros(5, 3, 4, 4)


@pytest.mark.parametrize(
    "batch",
    [
        (tuple(IMAGES), [{"boxes": torch.zeros(3, 4)}] * 5),
        (list(IMAGES), list(IMAGES[:, 0])),
        (list(IMAGES), torch.zeros(5)),
        {"images": list(IMAGES), "labels": [1, 2, 3, 4, 5]},
        ([IMAGES, IMAGES], torch.zeros(5)),
        ([IMAGES, IMAGES], [IMAGES, IMAGES]),
        [IMAGES, IMAGES],
        (pack_sequence(list(IMAGES)), torch.zeros(5)),
        {"text": list("abcde")},
        Tokens(IMAGES, IMAGES),
    ],
)
def test_the_samples_in_a_batch_are_counted(batch):
    assert count_samples(batch) == 5


class Masking(Trainer):
    def compute_loss(self, batch):
        ids = batch["ids"]
        is_hidden = torch.rand(ids.shape, device=ids.device) < 0.5
        return entropy(self.model, ids, ids.masked_fill(~is_hidden, -100))


def test_loss_weight_is_asked_for_only_where_it_is_needed():
    make = partial(build, model=TAGGER, loader=DataLoader(TOKENS, 2), checkpoint_dir=None)
    trainer = make(Masking, batches_per_step=2)
    with pytest.raises(UsageError, match="loss_weight"):
        trainer.fit()
    assert trainer.state.step == 0
    assert make(Masking).fit().finished
    answered = type("Answered", (Masking,), {"loss_weight": lambda self, batch: 1})
    assert make(answered, batches_per_step=2).fit().finished


def test_a_resume_keeps_the_rule_of_the_first_step():
    class Switching(Trainer):
        def compute_loss(self, batch):
            name = "another ignore_index" if self.state.step < 2 else "a sum"
            return LOSSES[name](self.model, batch)

    assert_exact(
        lambda: build(Switching, model=TAGGER, loader=DataLoader(TOKENS), batches_per_step=2)
    )


def test_an_override_builds_on_the_measured_weight_or_is_never_probed():
    class Doubling(with_loss(LOSSES["another ignore_index"])):
        def loss_weight(self, batch):
            return 2 * super().loss_weight(batch)

    class Plain(Trainer):
        def loss_weight(self, batch):
            return 1

        def compute_loss(self, batch):
            return fused(self.model, batch)

    make = partial(build, model=TAGGER, loader=DataLoader(TOKENS), checkpoint_dir=None)
    (trainer := make(Doubling)).fit()
    assert trainer.loss_weight(default_collate(TOKENS[1:2])) == 4
    assert make(Plain).fit().weighing == {"kind": "unmeasured"}


def test_measuring_leaves_no_trace():
    class Counting(Trainer):
        transient = ("seen",)

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.seen, self.calls = [], torch.zeros(())

        def compute_loss(self, batch):
            self.seen.append(self.state.step)
            self.calls += 1
            self.log(calls=self.calls)
            return entropy(self.model, batch.pop("ids"), batch["labels"])

    trainer = build(Counting, model=TAGGER, loader=DataLoader(TOKENS), epochs=1)
    assert trainer.fit().weighing
    assert (trainer.seen, trainer.calls, rows()[0]["calls"]) == ([0, 1, 2, 3], 4, 1.2)


def test_measuring_leaves_weights_gradients_and_iterators_alone():
    class Meddling(Trainer):
        def compute_loss(self, batch):
            first, second = self.model.parameters()
            first.data = first.data * 0.9
            second.data.mul_(0.9)
            with torch.enable_grad():
                super().compute_loss(batch).backward()
            return super().compute_loss(batch)

    class Reading(Trainer):
        transient = ("factors",)

        def compute_loss(self, batch):
            return super().compute_loss(batch) * next(self.factors)

    def digest(kind, **methods):
        options = {"model": partial(nn.Linear, 4, 3), "batches_per_step": 2, "checkpoint_dir": None}
        trainer = build(type("Same", (kind,), methods), **options)
        trainer.factors = map(float, range(1, 99)) if kind is Reading else None
        return trainer.fit().digest

    for kind in (Meddling, Reading):
        assert digest(kind) == digest(kind, loss_weight=lambda self, batch: len(batch[1]))
