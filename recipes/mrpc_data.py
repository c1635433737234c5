"""Reads the Microsoft Research Paraphrase Corpus (Dolan and Brockett, 2005), in GLUE's split."""

import hashlib
import json
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

import huggingface_hub
import pyarrow.parquet

from trainloop import UsageError
from trainloop.text import read_text

Pair = tuple[str, str, int]
HUB_SECONDS = 8
_COLUMNS = ("quality", "#1 id", "#2 id", "#1 string", "#2 string")


def read(split: str, folder: str | None, size: int | None) -> list[Pair]:
    """The first `size` pairs of "train" or "dev"."""
    if size is not None and size < 1:
        raise UsageError(f"data.train_size and data.eval_size must be 1 or more, not {size}")
    return (_from_folder(split, Path(folder).expanduser()) if folder else _from_hub(split))[:size]


def fingerprint(*columns: Any) -> str:
    return hashlib.sha256(json.dumps(columns).encode()).hexdigest()[:16]


def _from_folder(split: str, folder: Path) -> list[Pair]:
    files = {path.name.lower(): path for path in folder.glob("*")}
    if {"train.tsv", "dev.tsv"} <= files.keys():
        return [pair for _, pair in _pairs(files[f"{split}.tsv"])]
    if {"msr_paraphrase_train.txt", "dev_ids.tsv"} <= files.keys():
        pairs = _pairs(files["msr_paraphrase_train.txt"])
        dev_ids = {tuple(cells): number for number, cells in _rows(files["dev_ids.tsv"])}
        known = {ids for ids, _ in pairs}
        for number in (number for ids, number in dev_ids.items() if ids not in known):
            raise UsageError(f"{files['dev_ids.tsv']}, line {number}: no pair has these two ids")
        return [pair for ids, pair in pairs if (ids in dev_ids) == (split == "dev")]
    raise UsageError(
        f"data.dir: {folder} must hold GLUE's train.tsv and dev.tsv, or the original "
        "msr_paraphrase_train.txt with GLUE's dev_ids.tsv"
    )


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    # Not `csv`: the corpus has unbalanced quotes, and csv would silently merge their rows.
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(n, [c.strip() for c in line.strip().split("\t")]) for n, line in lines if line.strip()]


def _pairs(path: Path) -> list[tuple[tuple[str, ...], Pair]]:
    rows = _rows(path)
    if len(rows) < 2 or tuple(cell.lower() for cell in rows[0][1]) != _COLUMNS:
        raise UsageError(
            f"{path}, line {rows[0][0] if rows else 1}: expected the tab-separated header "
            "Quality, #1 ID, #2 ID, #1 String, #2 String, and pairs below it"
        )
    for number, cells in rows[1:]:
        if len(cells) != 5 or cells[0] not in ("0", "1"):
            raise UsageError(
                f"{path}, line {number}: expected a label (0 or 1), two ids and two sentences, "
                "separated by tabs"
            )
    return [((c[1], c[2]), (c[3], c[4], int(c[0]))) for _, c in rows[1:]]


def _from_hub(split: str) -> list[Pair]:
    name = f"mrpc/{'validation' if split == 'dev' else split}-00000-of-00001.parquet"
    try:
        path = huggingface_hub.hf_hub_download(
            "nyu-mll/glue", name, repo_type="dataset", local_files_only=not _hub_answers(name)
        )
    except Exception as error:
        raise UsageError(
            f"cannot download GLUE from the Hugging Face hub ({type(error).__name__}). Set "
            "data.dir or MRPC_DIR to a folder with the corpus, or try the recipe without it by "
            "adding configs/mrpc_smoke.yaml."
        ) from None
    table = pyarrow.parquet.read_table(path).to_pydict()
    return list(zip(table["sentence1"], table["sentence2"], table["label"], strict=True))


def _hub_answers(name: str) -> bool:
    """Asked on a thread, since the hub's client retries for minutes."""
    answer: Future[bool] = Future()

    def ask() -> None:
        try:
            answer.set_result(
                huggingface_hub.file_exists("nyu-mll/glue", name, repo_type="dataset")
            )
        except Exception:
            answer.set_result(False)

    (thread := Thread(target=ask, daemon=True)).start()
    thread.join(HUB_SECONDS)
    return answer.done() and answer.result()
