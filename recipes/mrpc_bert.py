"""BERT on MRPC: the model, the batches and the metrics. `mrpc_data.py` reads the corpus."""

from typing import Any

import torch
from torch import Tensor, nn

from trainloop import SeededLoader, Trainer, UsageError

try:
    import mrpc_data
    import transformers
except ModuleNotFoundError as error:
    raise UsageError(
        f'this recipe needs {error.name}. In a trainloop checkout, run: pip install ".[mrpc]"'
    ) from None


def _pretrained(kind: Any, name: str, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()  # a new classifier head is no cause for alarm
    transformers.logging.disable_progress_bar()
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        raise UsageError(f"model.name: cannot load {name}: {str(error).splitlines()[0]}") from None


def classifier(name: str) -> nn.Module:
    # transformers would keep the dtype of the file, and bf16 weights swallow small updates.
    options = {"num_labels": 2, "dtype": torch.float32}
    return _pretrained(transformers.AutoModelForSequenceClassification, name, **options)


class TokenizedPairs:
    def __init__(self, pairs: list[mrpc_data.Pair], tokenizer: Any) -> None:
        first, second, self.labels = zip(*pairs, strict=True)
        self.tokens = dict(tokenizer(list(first), list(second), truncation=True, max_length=512))
        # With this, a resume checks every pair and not just a few.
        self.fingerprint = mrpc_data.fingerprint(self.tokens["input_ids"], self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: rows[index] for key, rows in self.tokens.items()} | {
            "label": self.labels[index]
        }


def loader(
    split: str,
    folder: str | None,
    size: int | None,
    tokenizer: str,
    batch_size: int,
    group_by_length: bool = True,
    pad_to_multiple_of: int | None = None,
    num_workers: int = 0,
) -> SeededLoader:
    pairs = mrpc_data.read(split, folder, size)
    encoder = _pretrained(transformers.AutoTokenizer, tokenizer)
    dataset = TokenizedPairs(pairs, encoder)
    return SeededLoader(
        dataset,
        batch_size,
        shuffle=split == "train",
        lengths=[len(row) for row in dataset.tokens["input_ids"]] if group_by_length else None,
        collate_fn=transformers.DataCollatorWithPadding(
            encoder, pad_to_multiple_of=pad_to_multiple_of
        ),
        num_workers=num_workers,
    )


class ParaphraseTrainer(Trainer):
    def eval_step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        output = self.model(**batch)
        return {"loss": output.loss, "guess": output.logits.argmax(-1), "truth": batch["labels"]}

    def eval_metrics(self, outputs: dict[str, Any]) -> dict[str, Any]:
        guess, truth = outputs["guess"].double(), outputs["truth"].double()
        return {
            "loss": outputs["loss"],
            "accuracy": torch.eq(guess, truth).double().mean(),
            "f1": 2 * (guess * truth).sum() / (guess + truth).sum().clamp(min=1),
        }
