"""Fine-tunes a causal language model from transformers on text or JSON Lines files."""

import json
import os
import random
from collections.abc import Iterator
from glob import glob
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainloop import SeededLoader, UsageError
from trainloop.text import read_text

# The end of each source is for validation: a twentieth, but at most so many sequences.
MAX_HELD_OUT = 64


def language_model(name: str, lora_rank: int | None, recompute: bool) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    if recompute:
        model.gradient_checkpointing_enable()
    if lora_rank is None:
        return model
    from peft import LoraConfig, get_peft_model

    options = {"r": lora_rank, "lora_alpha": 2 * lora_rank, "target_modules": "all-linear"}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))  # type: ignore[arg-type]


def documents(path: str, field: str) -> Iterator[str]:
    """A text file is one document, and a JSON Lines file has one on each line."""
    if path.lower().endswith((".gz", ".zst", ".zip", ".parquet")):
        raise UsageError(f"{path} is not a text or JSON Lines file. Unpack or convert it first.")
    if not path.lower().endswith((".jsonl", ".ndjson", ".json")):
        yield read_text(path)
        return
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            text = json.loads(line)[field] if line.strip() else ""
            text.encode()  # which only a text allows, and none with half of a surrogate pair
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UsageError(
                f'{path}, line {number}: this is no JSON object with a valid text in "{field}". '
                "Put one object on each line, and name its text in the source's `field`."
            ) from None
        yield text


def tokens_of(paths: list[str], field: str, tokenizer: Any) -> np.ndarray:
    """All documents in a row. They are tokenized once, and then mapped from the cache."""
    key = xxhash.xxh3_128(repr((tokenizer.eos_token_id, field if paths else topics)).encode())
    key.update(tokenizer.backend_tokenizer.to_str().encode())
    for path in paths:
        key.update(xxhash.xxh3_128_digest(Path(path).read_bytes()) + Path(path).suffix.encode())
    cache = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "trainloop", "tokens").expanduser()
    if not (cached := cache / key.hexdigest()).exists():
        texts = (one for path in paths for one in documents(path, field))
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache) as scratch, open(f"{scratch}/tokens", "wb") as out:
            for text in filter(str.strip, texts if paths else topics.values()):
                # In pieces, since a tokenizer needs a hundred times a text's memory.
                for piece in (text[n : n + 2**20] for n in range(0, len(text), 2**20)):
                    ids = tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
                    out.write(np.array(ids, np.uint32).tobytes())
                out.write(np.uint32(tokenizer.eos_token_id).tobytes())
            out.flush()
            os.fsync(out.fileno())
            os.replace(out.name, cached)
    return np.memmap(cached, np.uint32, "r") if cached.stat().st_size else np.empty(0)


class Source:
    """Some files' tokens, cut into sequences. Without a path, Python's own reference text."""

    def __init__(
        self, tokenizer: Any, context: int, path: str | None, weight: float = 1, field: str = "text"
    ) -> None:
        pattern = os.path.expanduser(path or "")
        paths = [pattern] if os.path.exists(pattern) else sorted(glob(pattern, recursive=True))
        if path and not (paths and all(map(os.path.isfile, paths))):
            raise UsageError(f"data.sources: {path} is no file, and no pattern such as 'a/*.txt'")
        tokens = tokens_of(paths, field, tokenizer)
        if (count := len(tokens) // context) < 2:
            raise UsageError(f"{path} has {len(tokens)} tokens, and needs {2 * context}")
        self.sequences = tokens[: count * context].reshape(count, context)
        self.training_count = count - max(1, min(count // 20, MAX_HELD_OUT))
        self.weight = weight
        self.identity = f"{xxhash.xxh3_64_hexdigest(tokens.data)}/{context}"

    def sample(self, index: int) -> dict[str, torch.Tensor]:
        ids = torch.from_numpy(self.sequences[index].astype(np.int64))
        return {"input_ids": ids, "labels": ids}


class Mix(IterableDataset):
    """Draws each sequence's source by weight. Each source goes through shuffled passes of its own.

    Its whole state is one count for each source, so it seeks at once, and under any weights.
    """

    exact_state_dict = True

    def __init__(self, sources: list[Source]) -> None:
        self.sources, self.seed = sources, random.getrandbits(32)
        self.taken: dict[str, int] = {}
        self.fingerprint = ", ".join(f"{one.identity} x {one.weight:g}" for one in sources)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        orders: dict[str, np.ndarray] = {}
        while True:  # trainloop seeds `random` for each batch
            (source,) = random.choices(self.sources, [one.weight for one in self.sources])
            key = source.identity
            passes, place = divmod(self.taken.get(key, 0), source.training_count)
            if place == 0 or key not in orders:
                shuffler = np.random.RandomState([self.seed, passes])
                orders[key] = shuffler.permutation(source.training_count)
            self.taken[key] = self.taken.get(key, 0) + 1
            yield source.sample(orders[key][place])

    def state_dict(self) -> dict[str, int]:
        return dict(sorted(self.taken.items()))

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.taken = dict(state)


def is_source(options: Any) -> bool:
    if not isinstance(options, dict) or options.keys() - {"weight", "field"} != {"path"}:
        return False
    weight = options.get("weight", 1)
    return isinstance(weight, int | float) and 0 <= weight < float("inf")


def loader(
    split: str, sources: dict[str, Any], tokenizer: str, context: int, batch_size: int
) -> SeededLoader:
    encoder = AutoTokenizer.from_pretrained(tokenizer)
    sources = {name: options for name, options in sources.items() if options is not None}
    for name, options in sources.items():
        if not is_source(options):
            raise UsageError(f"data.sources.{name} takes a path, a weight of 0 or more and a field")
    found = [Source(encoder, context, **options) for options in sources.values()]
    if not any(one.weight for one in found):
        raise UsageError("data.sources needs a source with a weight above 0")
    if split == "train":
        return SeededLoader(Mix(found), batch_size)
    held_out = [
        one.sample(n) for one in found for n in range(one.training_count, len(one.sequences))
    ]
    return SeededLoader(held_out, batch_size, shuffle=False)
