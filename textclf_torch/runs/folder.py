"""The run folder: claimed by one run, and left clean by a run that fails."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from textclf_torch._core.atomic import replacing
from textclf_torch._core.validation import argument
from textclf_torch.errors import DivergenceError, InputError
from textclf_torch.model.files import DESCRIPTION, MODEL, SUMMARY, WEIGHTS

CONFIG, METRICS, PREDICTIONS = "config.yaml", "metrics.json", "predictions.csv"
REPORT, TENSORBOARD = "report.html", "tensorboard"
CHECKPOINT, COMPARISON = "checkpoint.safetensors", "comparison.json"
SWEEP_CONFIG, CHANGES = "multirun.yaml", "changes.csv"
SETTINGS, LATEX, MARKDOWN = SWEEP_TABLES = "settings.csv", "table.tex", "table.md"
AUDIT, SUSPECTS = "audit.json", "suspects.csv"
DUPLICATES, TO_LABEL = "duplicates.csv", "to_label.csv"
_OURS = (CONFIG, METRICS, PREDICTIONS, MODEL, REPORT, TENSORBOARD, CHECKPOINT, COMPARISON, AUDIT)
_OURS_IN_SWEEP = (SUMMARY, SWEEP_CONFIG)


def chosen(folder: Any, job: str) -> Path:
    """Return the folder that was asked for, or else a new one in outputs/."""
    return Path(folder or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_{job}").expanduser()


def is_run_output(path: Path) -> bool:
    """Tell whether a path, or what it links to, lies in a model's folder or is a run's own file."""
    path = path.resolve()
    marks = METRICS, COMPARISON, SWEEP_CONFIG, AUDIT
    finished = any((path.parent / name).exists() for name in marks)
    ours = (*_OURS, *_OURS_IN_SWEEP, *SWEEP_TABLES, CHANGES)
    in_run = path.name in ours and (finished or path.name == CHECKPOINT)
    return in_run or ((path.parent / DESCRIPTION).exists() and any(path.parent.glob(f"{WEIGHTS}*")))


def refuse_used(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder with `folder=`.")
    if found := [
        name for name in (*_OURS, *_OURS_IN_SWEEP, DESCRIPTION) if (folder / name).exists()
    ]:
        hint = f" To go on with it, use {argument('resume', str(folder))}." * (CHECKPOINT in found)
        raise InputError(
            f"{folder} already holds a run ({found[0]}). "
            f"Choose another folder with `folder=`.{hint}"
        )


@contextmanager
def claiming(
    folder: Path, content: str, *, marker: str = CONFIG, also: Collection[str] = ()
) -> Iterator[None]:
    """Take a folder by writing its config. A failure with nothing to keep gives it back.

    `also` are files that only this job writes, whose names a user's own may well have.
    """
    refuse_used(folder)
    for name in also:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder} already holds {name}. Choose another with `folder=`.")
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # Of two runs that start together, only one can create the file.
        (folder / marker).touch(exist_ok=False)
    except FileExistsError:
        raise InputError(f"Another run has just taken {folder}. Change `folder=`.") from None
    try:
        (folder / marker).write_text(content, encoding="utf-8")
        yield
    except BaseException as error:
        kept = (
            (MODEL, SUMMARY) if isinstance(error, DivergenceError) else (MODEL, SUMMARY, CHECKPOINT)
        )
        if not any((folder / name).exists() for name in kept):
            _give_back(folder, existed, also)
        raise


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False, default=lambda value: value.tolist())
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def _give_back(folder: Path, existed: bool, also: Collection[str]) -> None:
    with suppress(OSError):
        shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
        for name in (*_OURS, *_OURS_IN_SWEEP, *also):
            (folder / name).unlink(missing_ok=True)
        if not existed:
            folder.rmdir()
