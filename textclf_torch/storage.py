"""The saved model: JSON and safetensors, with a format version. docs/model-format.md has it."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from textclf_torch.atomic import replacing
from textclf_torch.errors import InputError
from textclf_torch.features import TextVectorizer
from textclf_torch.fitting import Fitted
from textclf_torch.labels import LabelSet
from textclf_torch.models.decision import LINKS, Decision
from textclf_torch.models.linear import SparseLinear
from textclf_torch.settings import Settings
from textclf_torch.training.trainer import FitResult

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS, FEATURES = "model.json", "weights.safetensors", "features.safetensors"


class Saved(NamedTuple):
    settings: dict[str, Any]
    labels: LabelSet
    fitted: Fitted
    vectorizer: TextVectorizer | None


def save(folder: Path, saved: Saved) -> None:
    folder = folder.expanduser().resolve()
    ours = {DESCRIPTION, WEIGHTS, FEATURES}
    if folder.exists() and not (folder.is_dir() and {p.name for p in folder.iterdir()} <= ours):
        raise InputError(f"{folder} holds something other than a model. Choose another folder.")
    linear, decision, result = saved.fitted
    settings = dict(saved.settings, device=str(saved.settings["device"]))
    if isinstance(settings["class_weight"], Mapping):
        # As pairs, since JSON would turn a label that is a number into text.
        settings["class_weight"] = list(settings["class_weight"].items())
    files = {
        WEIGHTS: {
            name: tensor.cpu().contiguous().numpy() for name, tensor in linear.state_dict().items()
        }
    }
    features = None
    if saved.vectorizer is not None:
        features, files[FEATURES] = saved.vectorizer.state()
    description = {
        "format_version": FORMAT_VERSION,
        "labels": {"classes": saved.labels.classes, "form": saved.labels.form},
        "decision": asdict(decision),
        "features": features,
        "settings": settings,
        "fit": vars(result) | {"curves": {}},
        "crc32": {name: _checksum(arrays) for name, arrays in files.items()},
    }
    text = json.dumps(description, indent=1, default=_plain)
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / DESCRIPTION).write_text(text, encoding="utf-8")
        for name, arrays in files.items():
            try:
                save_file(arrays, draft / name)
            except SafetensorError as error:
                raise OSError(f"Could not write {folder / name}: {error}") from None
            # safetensors makes its files readable by their owner alone.
            (draft / name).chmod((draft / DESCRIPTION).stat().st_mode)


def load(folder: Path, device: torch.device) -> Saved:
    folder = folder.expanduser()
    if (folder / "model").is_dir():
        folder /= "model"
    if not (folder / DESCRIPTION).is_file():
        raise InputError(
            f"There is no model in {folder} (no {DESCRIPTION}). Give a run's folder or its model/."
        )
    try:
        description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
        version = description["format_version"]
        if version <= FORMAT_VERSION:
            return _restore(folder, description, device)
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"The model in {folder} is damaged: {cause}") from None
    raise InputError(
        f"The model in {folder} has format version {version}, and this textclf_torch reads up to "
        f"{FORMAT_VERSION}. Upgrade textclf_torch."
    )


def _restore(folder: Path, description: dict[str, Any], device: torch.device) -> Saved:
    def read(name: str) -> dict[str, np.ndarray]:
        arrays = load_file(folder / name)
        if _checksum(arrays) != description["crc32"][name]:
            raise ValueError(f"{name} is not the file that was saved.")
        return arrays

    arrays = read(WEIGHTS)
    linear = SparseLinear.from_arrays(arrays["weight"], arrays["bias"], device)
    classes, form = description["labels"]["classes"], description["labels"]["form"]
    labels = LabelSet.from_classes(classes, form)
    thresholds = description["decision"]["thresholds"]
    thresholds = None if thresholds is None else np.array(thresholds, dtype=np.float64)
    decision = Decision(**description["decision"] | {"thresholds": thresholds})
    trial = decision.probabilities(arrays["bias"][None])
    if decision.link not in LINKS or trial.shape != (1, len(labels)) or np.isnan(trial).any():
        raise ValueError("its labels, decision and weights do not fit together.")
    decision.decide(trial)
    vectorizer = None
    if description["features"] is not None:
        vectorizer = TextVectorizer.from_state(description["features"], read(FEATURES))
        if vectorizer.n_features_ != linear.in_features:
            raise ValueError("its features and weights do not fit together.")
    settings = description["settings"]
    if isinstance(settings["class_weight"], list):
        settings["class_weight"] = dict(settings["class_weight"])
    fitted = Fitted(linear, decision, FitResult(**description["fit"]))
    return Saved(vars(Settings(**settings)), labels, fitted, vectorizer)


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return checksum


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"Cannot save {value!r}: labels and settings must be text or numbers.")
    return value.tolist()
