"""The output folder of a run: the names of its files, its config.yaml, and reserving the folder.

A run never replaces anything in its folder. It refuses a folder that already has a run's files, and
it deletes its own files again if it fails.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from textclf_torch._core.files import expand_home, replacing
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import DivergenceError, InputError
from textclf_torch.model.files import DESCRIPTION, MODEL, SUMMARY, WEIGHTS
from textclf_torch.settings.run_config import RunConfig, from_config, plain, to_config

CONFIG = "config.yaml"
METRICS = "metrics.json"
PREDICTIONS = "predictions.csv"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
CHECKPOINT = "checkpoint.safetensors"

# The compare command writes these files.
COMPARISON = "comparison.json"
CHANGES = "changes.csv"

# The update command writes this file, besides those of a training run.
HISTORY = "history.json"

# The shares command writes these files.
SHARES = "shares.json"
SHARES_TABLE = "shares.csv"
SHARES_SAMPLE = "sample.csv"

# A sweep writes these files.
SWEEP_CONFIG = "multirun.yaml"
SETTINGS = "settings.csv"
LATEX = "table.tex"
MARKDOWN = "table.md"
SWEEP_TABLES = (SETTINGS, LATEX, MARKDOWN)

# The audit writes these files. An update, or training with unlabelled texts, writes the last two as
# well.
AUDIT = "audit.json"
SUSPECTS = "suspects.csv"
DUPLICATES = "duplicates.csv"
TO_LABEL = "to_label.csv"
SAMPLE = "random_sample.csv"

_RUN_FILES = (CONFIG, METRICS, PREDICTIONS, MODEL, REPORT, TENSORBOARD, CHECKPOINT)
# A folder that has any of these names already belongs to a run of some command.
_OUTPUTS = (*_RUN_FILES, HISTORY, COMPARISON, AUDIT, SHARES, SUMMARY, SWEEP_CONFIG)


def choose(folder: str | os.PathLike[str] | None, command: str) -> Path:
    """Return the run's folder: `folder` if it is given, and else outputs/DATE_TIME_COMMAND."""
    return expand_home(folder or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_{command}")


def to_yaml(config: RunConfig) -> str:
    """Return the text of a run's config.yaml. Its paths are absolute, so it works from anywhere."""
    nested = to_config(config.command, config.with_absolute_paths().by_name())
    return OmegaConf.to_yaml(plain(nested, literal))


def literal(text: str) -> str:
    """Escape `${`, which OmegaConf would read as an interpolation."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


def read_settings(command: str, file: Path) -> dict[str, Any]:
    """Return the settings in a run's config.yaml by their Python names, for `RunConfig.of`."""
    try:
        nested: Any = OmegaConf.to_container(OmegaConf.load(file), resolve=True)
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}") from None
    if not isinstance(nested, dict):
        raise InputError(f"Cannot read {file}: it does not hold a mapping of settings.")
    return from_config(command, nested)


def config_of(folder: Path, command: str = "train") -> RunConfig | None:
    """Return the config that a run saved, or None if the folder has no readable one."""
    with suppress(InputError, OSError):
        return RunConfig.of(command, read_settings(command, folder / CONFIG))
    return None


def is_run_output(path: Path) -> bool:
    """Tell whether a path is one of a run's result files, or lies in a saved model's folder.

    Other commands must never write to such a path. Symbolic links are followed.
    """
    path = path.resolve()
    markers = METRICS, COMPARISON, SWEEP_CONFIG, AUDIT, SHARES
    finished = any((path.parent / name).exists() for name in markers)
    if path.name == CHECKPOINT or (finished and path.name in (*_OUTPUTS, *SWEEP_TABLES, CHANGES)):
        return True
    return (path.parent / DESCRIPTION).exists() and any(path.parent.glob(f"{WEIGHTS}*"))


def refuse_used(folder: Path, also: Collection[str] = ()) -> None:
    """Raise InputError if `folder` is a file, or holds a run's files or any name in `also`."""
    advice = "Choose another folder with `folder=`."
    if folder.exists() and not folder.is_dir():
        raise InputError(f"The output folder {folder} is a file. {advice}")
    run_files = [name for name in (*_OUTPUTS, DESCRIPTION) if (folder / name).exists()]
    if run_files:
        if CHECKPOINT in run_files:
            advice += f" To continue that run, use {format_setting('resume', str(folder))}."
        raise InputError(f"{folder} already holds a run (it has {run_files[0]}). {advice}")
    for name in also:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder} already holds {name}, which would be replaced. {advice}")


@contextmanager
def claiming(
    folder: Path, content: str, *, marker: str = CONFIG, also: Collection[str] = ()
) -> Iterator[None]:
    """Reserve an unused folder for a run, by creating the file `marker` with the text `content`.

    If the block fails, the run's files are deleted, unless it left a model, a sweep's summary or a
    checkpoint that can be resumed. `also` names further files that this command writes. They must
    not exist yet, and they too are deleted on failure.
    """
    refuse_used(folder, also)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # Of two runs that start together, only one can create the file.
        (folder / marker).touch(exist_ok=False)
    except FileExistsError:
        raise InputError(
            f"Another run has just claimed {folder} for its output. Choose another folder with "
            "`folder=`."
        ) from None
    try:
        (folder / marker).write_text(content, encoding="utf-8")
        yield
    except BaseException as error:
        resumable = (folder / CHECKPOINT).exists() and not isinstance(error, DivergenceError)
        if not (resumable or (folder / MODEL).exists() or (folder / SUMMARY).exists()):
            with suppress(OSError):
                shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
                for name in (*_OUTPUTS, *also):
                    (folder / name).unlink(missing_ok=True)
                if not existed:
                    folder.rmdir()
        raise


def write_json(path: Path, content: Any) -> None:
    """Write a JSON file atomically. NumPy arrays and numbers are converted."""
    text = json.dumps(content, indent=1, ensure_ascii=False, default=lambda value: value.tolist())
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
