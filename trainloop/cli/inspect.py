"""`trainloop inspect`: shows a checkpoint or a run's folder. Needs no torch."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainloop.checkpoint import manifest, places
from trainloop.checkpoint.fetched_folder import ENTRY_FILE, FetchedFolder
from trainloop.checkpoint.folder import RunFolder
from trainloop.checkpoint.history import EVENTS_FILE, STATUS_FILE
from trainloop.checkpoint.lock import LOCK_FILE, is_locked
from trainloop.errors import DamagedCheckpoint, ResumeError

# Epoch and step checkpoints each. A folder may hold thousands, and the answer should come at once.
_CHECKPOINTS_READ = 20
_EVENTS_SHOWN = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint or a run, by its path or URL")
    parser.add_argument("--json", action="store_true", help="everything, for a program to read")


def run(options: Namespace) -> int:
    with places.viewing(options.path) as (folder, path):
        is_run = (path / LOCK_FILE).exists() or (path / "latest").is_symlink()
        if not (is_run or (path.is_dir() and RunFolder(path).names())):
            return _show_checkpoint(folder, path, options.json)
        report = _run_report(folder)
    print(_as_json(report) if options.json else "\n".join(_run_lines(report)))
    return 0


def _show_checkpoint(folder: RunFolder, path: Path, as_json: bool) -> int:
    path = folder.find(path)
    own_files = (manifest.MANIFEST, manifest.STATE_FILE, ENTRY_FILE)
    if not any((path / name).exists() for name in own_files):
        raise ResumeError(f"{path} is neither a checkpoint nor a run's folder")
    report = {"path": folder.label_of(path), "integrity": "intact"}
    try:
        report |= folder.read(path).manifest
        if not as_json:  # first, since a large checkpoint takes a while to read
            print("\n".join(_checkpoint_lines(report)), end="\n\n", flush=True)
        folder.verify(path)
    except DamagedCheckpoint as error:
        report["integrity"] = str(error)
    print(_as_json(report) if as_json else f"{report['path']}: {report['integrity']}")
    return int(report["integrity"] != "intact")


def _as_json(report: dict[str, Any]) -> str:
    return json.dumps(report, indent=1, ensure_ascii=False)


def _checkpoint_lines(report: dict[str, Any]) -> Iterator[str]:
    state = report["state"]
    position = f"step {state['step']}, epoch {state['epoch']}, batch {state['batch']}"
    yield f"{position}, finished" if state["finished"] else position
    yield f"digest {report['digest']}, format {report['format']}"
    if report["lacks"]:
        yield f"lacks {', '.join(report['lacks'])}"
    # The layers' own settings run to thousands.
    shown = {k: v for k, v in report["settings"].items() if not k.startswith("model.")}
    shown = {k: v for k, v in shown.items() if k.count(".") < 2}
    hidden = len(report["settings"]) - len(shown)
    sizes = {
        name: _size(entry["size"])
        + (f", {len(entry['tensors'])} tensors" if "tensors" in entry else "")
        for name, entry in report["files"].items()
    }
    for title, values in (
        ("metrics", state["metrics"]),
        ("best", state["best"]),
        (f"settings ({hidden} more with --json)", shown),
        ("environment", report["environment"]),
        ("files", sizes),
    ):
        if values:
            yield f"\n{title}"
            width = max(map(len, values))
            yield from (f"  {name:<{width}}  {value}" for name, value in values.items())


def _run_report(folder: RunFolder) -> dict[str, Any]:
    kinds = folder.names_by_kind()
    shown = [name for kind in kinds for name in kind[-_CHECKPOINTS_READ:]]
    urls = {}
    if isinstance(folder, FetchedFolder):
        folder.fetch([folder.path / name for name in shown], only=[manifest.MANIFEST])
        folder.fetch_logs(folder.path, only=(EVENTS_FILE, STATUS_FILE))
        urls = {"urls": folder.urls()}
    names, status, newest = folder.names(), folder.history.status, folder.in_order(shown)
    if status == "running" and not urls and not is_locked(folder.path):  # a store has no lock
        status = "killed"
    return {
        "path": folder.label,
        "status": status or "unknown",
        **{name: os.readlink(folder.path / name) for name in folder.pointers()},
        "names": names,
        "checkpoints": [_summary(folder, name) for name in newest],
        **urls,
        "history": folder.history.events(),
    }


def _summary(folder: RunFolder, name: str) -> dict[str, Any]:
    try:
        saved = folder.read(folder.path / name).manifest
    except ResumeError as error:
        return {"name": name, "problem": str(error)}
    position = {key: saved["state"][key] for key in ("step", "epoch", "batch", "metrics")}
    size = sum(entry["size"] for entry in saved["files"].values())
    return {"name": name, **position, "bytes": size, "digest": saved["digest"]}


def _run_lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['path']}: {report['status']}"
    shown, count = len(report["checkpoints"]), len(report["names"])
    yield f"\ncheckpoints ({count}{f', the newest {shown} shown' if shown < count else ''})"
    for entry in report["checkpoints"]:
        details = entry.get("problem") or "step {step:<8} {size:>9}  {digest}".format(
            **entry, size=_size(entry["bytes"])
        )
        pointers = [name for name in ("latest", "best") if report.get(name) == entry["name"]]
        yield f"  {entry['name']:<14} {details}  {', '.join(pointers)}".rstrip()
    if "urls" in report:
        yield "\nas plain folders"
        names = [entry["name"] for entry in report["checkpoints"]]
        names += [name for name in report["urls"] if name.startswith("aside/")][-_CHECKPOINTS_READ:]
        yield from (f"  {name:<14} {report['urls'][name]}" for name in names)
    yield "\nhistory"
    for event in report["history"][-_EVENTS_SHOWN:]:
        what = event["status"]
        if "not_reproduced" in event:
            what = f"differed from its earlier log ({event['not_reproduced']})"
        elif what == "running":
            what = f"continued from {event['from']}" if event.get("from") else "started"
        notes = [f"{key} {old} -> {new}" for key, (old, new) in event.get("changes", {}).items()]
        if "error" in event:
            notes.append(event["error"][:200])
        yield f"  {event['time']}  {what} at step {event['step']}  {'; '.join(notes)}".rstrip()


def _size(count: int) -> str:
    power = min(3, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB')[power]}"
