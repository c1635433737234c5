"""A character-level GPT, trained by steps over several epochs."""

import hashlib
import random
import textwrap
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainloop import Trainer, UsageError
from trainloop.text import read_text


class Corpus:
    def __init__(self, path: str | None, context: int) -> None:
        text = read_text(path) if path else "\n".join(topics.values())
        if len(text) < (needed := 20 + 3 * context):
            raise UsageError(f"data.path: {path} has {len(text)} characters, and needs {needed}")
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        used = np.bincount(codes) > 0
        self.alphabet = "".join(map(chr, np.flatnonzero(used)))
        self.tokens = torch.from_numpy((used.cumsum() - 1)[codes])
        self.context, self.fingerprint = context, hashlib.sha256(codes.data).hexdigest()[:16]


class Passages:
    """The first 90% of the text is for training, where each passage starts at a random offset."""

    def __init__(self, corpus: Corpus, split: str) -> None:
        cut = int(0.9 * len(corpus.tokens))
        self.is_training = split == "train"
        self.tokens = corpus.tokens[:cut] if self.is_training else corpus.tokens[cut:]
        self.context, self.fingerprint = corpus.context, f"{corpus.fingerprint}/{corpus.context}"

    def __len__(self) -> int:
        full, rest = divmod(len(self.tokens) - 1, self.context)
        return full - 1 if self.is_training else full + (rest > 0)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = index * self.context + (random.randrange(self.context) if self.is_training else 0)
        passage = self.tokens[start : start + self.context + 1]
        if missing := self.context + 1 - len(passage):  # the Trainer gives -100 no weight
            return F.pad(passage[:-1], (0, missing)), F.pad(passage[1:], (0, missing), value=-100)
        return passage[:-1], passage[1:]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.to_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_attention = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            self.to_attention(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_attention(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, corpus: Corpus, layers: int, heads: int, width: int, dropout: float) -> None:
        super().__init__()
        self.alphabet, self.context = corpus.alphabet, corpus.context
        self.embedding = nn.Embedding(len(self.alphabet), width)
        self.positions = nn.Parameter(0.02 * torch.randn(self.context, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(self.alphabet), bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    def write(self, length: int) -> str:
        tokens = torch.zeros(1, 1, dtype=torch.int64, device=self.positions.device)
        for _ in range(length):
            # Past `compile`, which would build a kernel for every length.
            logits = self.forward(tokens[:, -self.context :])[:, -1]
            tokens = torch.cat(
                [tokens, torch.multinomial(logits.softmax(-1).cpu(), 1).to(tokens)], 1
            )
        return "".join(self.alphabet[token] for token in tokens[0, 1:].tolist())


def adamw(model: nn.Module, lr: float, betas: Any, weight_decay: float) -> torch.optim.AdamW:
    """Decays the matrices, and leaves biases and norms alone."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=tuple(betas), fused=True)


class SamplingTrainer(Trainer):
    model: GPT

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        return F.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())

    def eval_metrics(self, outputs: dict[str, Any]) -> dict[str, Any]:
        # Indented, or TensorBoard would render it as Markdown.
        self.writer.add_text("sample", textwrap.indent(self.model.write(200), "    "))
        return outputs
