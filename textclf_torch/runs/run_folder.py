"""Name the files of a run's folder, claim the folder, and clean it up if the run fails."""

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

from textclf_torch._core.atomic import replacing
from textclf_torch._core.cache_folder import expand_home
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import DivergenceError, InputError
from textclf_torch.model.files import DESCRIPTION, MODEL, SUMMARY, WEIGHTS
from textclf_torch.settings.run_config import RunConfig, from_config, plain, to_config

CONFIG, METRICS, PREDICTIONS = "config.yaml", "metrics.json", "predictions.csv"
REPORT, TENSORBOARD = "report.html", "tensorboard"
CHECKPOINT, COMPARISON = "checkpoint.safetensors", "comparison.json"
SWEEP_CONFIG, CHANGES = "multirun.yaml", "changes.csv"
SETTINGS, LATEX, MARKDOWN = SWEEP_TABLES = "settings.csv", "table.tex", "table.md"
AUDIT, SUSPECTS = "audit.json", "suspects.csv"
DUPLICATES, TO_LABEL, SAMPLE = "duplicates.csv", "to_label.csv", "random_sample.csv"
_RUN_FILES = (CONFIG, METRICS, PREDICTIONS, MODEL, REPORT, TENSORBOARD, CHECKPOINT)
_OUTPUTS = (*_RUN_FILES, COMPARISON, AUDIT, SUMMARY, SWEEP_CONFIG)


def choose(folder: Any, command: str) -> Path:
    """Return the folder that was asked for, or else a new one in outputs/."""
    return expand_home(folder or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_{command}")


def to_yaml(config: RunConfig) -> str:
    """Return the text of a run's config.yaml, with which it can be repeated from any folder."""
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
    """Tell whether a path, after following links, is in a model's folder or is a run's output."""
    path = path.resolve()
    markers = METRICS, COMPARISON, SWEEP_CONFIG, AUDIT
    finished = any((path.parent / name).exists() for name in markers)
    if path.name == CHECKPOINT or (finished and path.name in (*_OUTPUTS, *SWEEP_TABLES, CHANGES)):
        return True
    return (path.parent / DESCRIPTION).exists() and any(path.parent.glob(f"{WEIGHTS}*"))


def refuse_used(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder with `folder=`.")
    if found := [name for name in (*_OUTPUTS, DESCRIPTION) if (folder / name).exists()]:
        fix = "Choose another folder with `folder=`."
        if CHECKPOINT in found:
            fix += f" To continue that run, use {format_setting('resume', str(folder))}."
        raise InputError(f"{folder} already holds a run ({found[0]}). {fix}")


@contextmanager
def claiming(
    folder: Path, content: str, *, marker: str = CONFIG, also: Collection[str] = ()
) -> Iterator[None]:
    """Claim a folder by writing `marker`. Undo that if the run fails with nothing worth keeping.

    `also` lists this command's further outputs, whose names a user's own files may well have.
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
        raise InputError(f"Another run has just claimed {folder}. Change `folder=`.") from None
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
    text = json.dumps(content, indent=1, ensure_ascii=False, default=lambda value: value.tolist())
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
