"""Each job's settings: their Python names, their defaults, and their places in config.yaml."""

import os
import re
from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from textclf_torch._core.settings import Settings
from textclf_torch.data import ReadOptions
from textclf_torch.errors import InputError
from textclf_torch.features.ngrams.settings import Settings as NgramSettings
from textclf_torch.runs import options, target_config
from textclf_torch.serving.server.settings import ServerSettings
from textclf_torch.training.settings import ENCODER_SETTINGS, BlockSettings

Values = dict[str, Any]


def _names(*records: Any) -> str:
    return " ".join(one.name for record in records for one in fields(record))


_SCORING = {
    "bootstrap": _names(options.Resampling),
    "evaluation": "beta",
    "report": "top_terms mistakes tensorboard",
}
_SAVED = {"trainer": "device", "encoder": "encoder"}
# For each job: the records that hold its defaults, and the names in each section of its config.
# A name that no section lists stands at the top.
_JOBS: dict[str, tuple[tuple[Any, ...], dict[str, str]]] = {
    "train": (
        (
            options.Data,
            ReadOptions,
            NgramSettings,
            Settings,
            BlockSettings,
            options.Process,
            options.Scoring,
            options.Folds,
            options.Ranking,
        ),
        {
            "data": f"{_names(options.Data, ReadOptions)} numeric categorical",
            "features": _names(NgramSettings).removesuffix(" seed"),
            "encoder": " ".join(ENCODER_SETTINGS),
            "model": "model class_weight resample bias variant alpha metric time_budget "
            "max_megabytes",
            "loss": "loss",
            "penalty": "penalty C strength l1_ratio",
            "optimizer": "optimizer lr momentum schedule lazy tolerance",
            "trainer": f"device epochs batch_size patience {_names(options.Process)}",
            "decision": "positive threshold target_precision target_recall "
            "target_accuracy calibrate",
            "cv": _names(options.Folds),
            "sweep": _names(options.Ranking),
            **_SCORING,
        },
    ),
    "evaluate": (
        (options.Data, ReadOptions, options.Scoring, options.SavedModel),
        {"data": _names(options.Data, ReadOptions), **_SAVED, **_SCORING},
    ),
    "predict": (
        (ReadOptions, options.SavedModel, options.Prediction),
        {"data": f"{_names(ReadOptions)} streaming", **_SAVED},
    ),
    "export": ((options.Export,), {}),
    "serve": ((options.SavedModel, ServerSettings), _SAVED),
    "compare": (
        (options.Resampling, options.PairedTests),
        {"bootstrap": _names(options.Resampling), "data": "label_separator encoding group"},
    ),
    "explain": ((options.Question,), {}),
}
_JOBS["audit"] = (
    (*_JOBS["train"][0], options.Audit),
    _JOBS["train"][1] | {"audit": _names(options.Audit).removeprefix("input ")},
)
# A setting has the last part of its key as its name, but for these.
_RENAMED = {"n_folds": "folds", "bootstrap_seed": "seed", "sweep_metric": "metric"}
_RENAMED |= {name: name.partition("_")[2] or "model" for name in ENCODER_SETTINGS}


def defaults(job: str) -> Values:
    found = {one.name: one.default for record in _JOBS[job][0] for one in fields(record)}
    if job in ("train", "audit"):
        # The model decides the weighting, and the job the progress bars.
        found = {name: value for name, value in found.items() if name != "verbose"} | {
            "weighting": None
        }
    return {name: _plain(value) for name, value in found.items()}


@cache
def keys(job: str) -> dict[str, str]:
    """Return each setting's dotted key by its name. The choice of `model` is at `model.name`."""
    placed = {
        name: f"{section}.{_RENAMED.get(name, 'name' if name == section else name)}"
        for section, names in _JOBS[job][1].items()
        for name in names.split()
    }
    return {name: placed.get(name, name) for name in defaults(job)}


def completed(job: str, given: Values) -> Values:
    """Return every setting of a job: those given, with paths as text, and the others' defaults."""
    for name in sorted(given.keys() - keys(job).keys()):
        raise InputError(f"{job} has no setting {name}. docs/configuration.md lists them.")
    return defaults(job) | {name: _plain(value) for name, value in given.items()}


def flatten(job: str, config: Values) -> Values:
    """Return a config's values by their Python names."""
    names, sections = {key: name for name, key in keys(job).items()}, _JOBS[job][1]

    def leaves() -> Iterator[tuple[str, Any]]:
        for name, value in target_config.folded(config).items():
            if name not in sections:
                yield name, value
            elif isinstance(value, dict):
                yield from ((f"{name}.{key}", item) for key, item in value.items())
            else:
                raise InputError(
                    f"{name} holds several settings. Set one of them, as in {name}.KEY=VALUE."
                )

    found = dict(leaves())
    for key in sorted(found.keys() - names.keys()):
        raise InputError(f"There is no setting {key}. --help lists them all.")
    return {names[key]: value for key, value in found.items()}


def to_yaml(job: str, values: Values) -> str:
    """Return a config.yaml that reads back to the same values."""
    config: Values = {}
    for name, key in keys(job).items():
        section, _, last = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[last] = values[name]
    return OmegaConf.to_yaml(_plain(target_config.unfolded(config), literal))


def read(job: str, file: Path) -> Values:
    try:
        return flatten(job, OmegaConf.to_container(OmegaConf.load(file), resolve=True))  # type: ignore[arg-type]
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}") from None


def literal(text: str) -> str:
    """Escape `${`, which OmegaConf would take for an interpolation."""
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + r"\${", text)


def _plain(value: Any, text: Any = str) -> Any:
    """Return a value as YAML would hold it, with `text` applied to each string."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(item, text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, text) for item in value]
    return text(os.fspath(value)) if isinstance(value, str | os.PathLike) else value
