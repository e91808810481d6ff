"""Save and load a model as JSON and safetensors. docs/model-format.md describes the format."""

import gzip
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load as from_bytes
from safetensors.numpy import load_file, save_file
from safetensors.numpy import save as to_bytes

from textclf_torch._core.atomic import has_only_listed_files, replacing
from textclf_torch._core.cache_folder import expand_home
from textclf_torch._core.labels import LabelSet
from textclf_torch.errors import InputError
from textclf_torch.features.base import Arrays, Featurizer
from textclf_torch.model.card import card, require_unedited_card, reserved_bytes
from textclf_torch.model.decision import LINKS, Decision
from textclf_torch.model.files import (
    CARD,
    DESCRIPTION,
    ENCODER,
    FEATURES,
    GZIP,
    WEIGHTS,
    find_model,
)
from textclf_torch.model.model import FitResult, Model
from textclf_torch.model.packing import pack, unpack
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.ngrams import OLD_FORMAT_VALUES, check_ngrams

FORMAT_VERSION = 4
# A saved model can name only these classes, by `Featurizer.kind`. Each is imported on first use.
_FEATURIZERS = {
    "ngrams": ("ngrams.featurizer", "NgramFeaturizer"),
    "matrix": ("matrix", "MatrixFeaturizer"),
    "encoder": ("encoder.featurizer", "EncoderFeaturizer"),
    "columns": ("columns", "ColumnFeaturizer"),
}


def save(model: Model, folder: Path) -> None:
    """Write a model to a folder atomically, so that a failed save changes nothing."""
    folder = expand_home(folder).resolve()
    if folder.exists() and not has_only_listed_files(folder, DESCRIPTION, _files_of):
        raise InputError(f"{folder} holds something other than a model. Choose another folder.")
    require_unedited_card(folder / CARD)
    description, files = serialize(model)
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / DESCRIPTION).write_text(description, encoding="utf-8")
        (draft / CARD).write_bytes(card(model))
        for name, arrays in files.items():
            if name.endswith(GZIP):
                (draft / name).write_bytes(_compressed(arrays))
                continue
            try:
                save_file(arrays, draft / name)
            except SafetensorError as error:
                raise OSError(f"Could not write {folder / name}: {error}") from None
            # safetensors makes its files readable by their owner alone.
            (draft / name).chmod((draft / DESCRIPTION).stat().st_mode)
        if model.settings.encoder_copy and model.encoder_block:
            model.encoder_block.copy_to(draft / ENCODER)


def size(model: Model) -> int:
    """Return the total size in bytes of the files that `save` writes."""
    description, files = serialize(model)
    text_bytes = len(description) + (reserved_bytes(model) or len(card(model)))
    return text_bytes + sum(
        len(_compressed(arrays) if name.endswith(GZIP) else to_bytes(arrays))
        for name, arrays in files.items()
    )


def serialize(model: Model) -> tuple[str, dict[str, dict[str, np.ndarray]]]:
    """Return the text of model.json, and the arrays of each other file."""
    packed = pack(model)
    files = {
        WEIGHTS: packed or {"weight": np.ascontiguousarray(model.weights.T), "bias": model.bias}
    }
    blocks = {}
    for featurizer in model.featurizers:
        blocks[featurizer.kind], arrays = featurizer.state()
        if arrays:
            files.setdefault(FEATURES, {}).update(arrays)
    if model.settings.encoder_copy and model.encoder_block:
        blocks["encoder"]["copy"] = model.encoder_block.digest()
    if packed:
        files = {name + GZIP: arrays for name, arrays in files.items()}
    description = {
        "format_version": FORMAT_VERSION,
        "labels": {"classes": model.labels.classes, "form": model.labels.form},
        "decision": asdict(model.decision),
        "features": blocks.pop("ngrams", None),
        "blocks": blocks,
        "columns": model.columns,
        "settings": _settings_as_json(model),
        "fit": vars(model.result) | {"curves": {}},
        "crc32": {name: _checksum(arrays) for name, arrays in files.items()},
    }
    description = json.loads(json.dumps(description, default=_json_value))
    description["checksum"] = _description_checksum(description)
    return json.dumps(description, indent=1), files


def load(folder: Path) -> Model:
    """Read the model in a model's folder or in a run's folder."""
    folder = find_model(folder)
    try:
        description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
        version = description["format_version"]
        if version <= FORMAT_VERSION:
            return _restore(folder, description)
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"The model in {folder} is damaged: {cause}") from None
    raise InputError(
        f"The model in {folder} has format version {version}, and this textclf_torch reads up to "
        f"{FORMAT_VERSION}. Upgrade textclf_torch."
    )


def _restore(folder: Path, description: dict[str, Any]) -> Model:
    checked = description["format_version"] > 1 or "checksum" in description
    if checked and description.pop("checksum") != _description_checksum(description):
        raise ValueError(f"{DESCRIPTION} was changed after it was saved.")
    suffix = GZIP if WEIGHTS + GZIP in description["crc32"] else ""
    files = {
        name: _read(folder / (name + suffix), description["crc32"][name + suffix])
        for name in (WEIGHTS, FEATURES)
        if name + suffix in description["crc32"]
    }
    weight = unpack(files[WEIGHTS]).T if suffix else files[WEIGHTS]["weight"]
    bias = files[WEIGHTS]["bias"]
    if description["format_version"] == 1:
        _migrate_from_1(description, weight.shape[1])
    blocks = {"ngrams": description["features"], **description["blocks"]}
    featurizers = [
        _featurizer(kind, one, files.get(FEATURES, {})) for kind, one in blocks.items() if one
    ]
    labels = LabelSet.from_classes(description["labels"]["classes"], description["labels"]["form"])
    thresholds = description["decision"]["thresholds"]
    thresholds = None if thresholds is None else np.array(thresholds, dtype=np.float64)
    decision = Decision(**description["decision"] | {"thresholds": thresholds})
    trial = decision.probabilities(bias[None])
    if decision.link not in LINKS or trial.shape != (1, len(labels)) or np.isnan(trial).any():
        raise ValueError("its labels, decision and weights do not fit together.")
    decision.decide(trial)
    if weight.shape != (len(bias), sum(one.n_features for one in featurizers)):
        raise ValueError("its features and weights do not fit together.")
    settings = _settings_from_json(description["settings"])
    # NumPy's own copy is on huge pages, where scoring finds a weight sooner.
    weights, result = np.array(weight.T, np.float32, order="C"), FitResult(**description["fit"])
    columns = description["columns"]
    model = Model(featurizers, weights, bias, labels, decision, result, settings, columns)
    if model.encoder_block and (digest := blocks["encoder"].get("copy")):
        model.encoder_block.encoder.copy = folder.resolve() / ENCODER, digest
    model.weight_step = float(files[WEIGHTS]["step"][0]) if suffix else None
    return model


def _settings_as_json(model: Model) -> dict[str, Any]:
    """Return the arguments of the estimator that the model loads as."""
    settings = vars(
        pick(FitSettings, vars(model.settings)) if model.matrix_block else model.settings
    )
    changes: dict[str, Any] = {}
    if model.settings.features:
        changes["features"] = vars(model.settings.features)
    if isinstance(model.settings.class_weight, Mapping):
        # Save pairs, since JSON would turn a label that is a number into text.
        changes["class_weight"] = list(model.settings.class_weight.items())
    return settings | changes


def _settings_from_json(saved: dict[str, Any]) -> TextSettings:
    settings = TextSettings(**saved)
    settings.verbose = False
    if features := saved.get("features"):
        settings.features = check_ngrams(**OLD_FORMAT_VALUES | features)
    if isinstance(saved["class_weight"], list):
        settings.class_weight = dict(saved["class_weight"])
    return settings


def _read(file: Path, checksum: int) -> dict[str, np.ndarray]:
    try:
        compressed = file.suffix == GZIP
        arrays = from_bytes(gzip.decompress(file.read_bytes())) if compressed else load_file(file)
    except (EOFError, zlib.error):
        arrays = {}
    if not arrays or _checksum(arrays) != checksum:
        raise ValueError(f"{file.name} is not the file that was saved.")
    return arrays


def _compressed(arrays: dict[str, np.ndarray]) -> bytes:
    return gzip.compress(to_bytes(arrays), compresslevel=6, mtime=0)


def _migrate_from_1(description: dict[str, Any], n_features: int) -> None:
    settings, features = description["settings"], description["features"]
    description |= {"blocks": {}, "columns": {}}
    if features is None:
        binary = settings["variant"] in ("binarized", "bernoulli")
        description["blocks"]["matrix"] = {"n_features": n_features, "binary": binary}
    else:
        # Format 1 does not say whether a search was given its features.
        settings["features"] = None if settings["model"] == "auto" else features["settings"]


def _featurizer(kind: str, description: Any, arrays: Arrays) -> Featurizer:
    module, name = _FEATURIZERS[kind]
    featurizer_class = getattr(import_module(f"textclf_torch.features.{module}"), name)
    return featurizer_class.from_state(description, arrays)


def _files_of(description: Any) -> set[str]:
    """Return the names in a model's folder, or none if the description is not of a model."""
    copy = [ENCODER] if description["settings"].get("encoder_copy") else []
    names = {DESCRIPTION, CARD, *description["crc32"], *copy}
    return names if "format_version" in description else set()


def _description_checksum(description: dict[str, Any]) -> int:
    # Hash the values and not the text, since version control may change line ends or indents.
    return zlib.crc32(json.dumps(description, sort_keys=True).encode())


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return checksum


def _json_value(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"Cannot save {value!r}: labels and settings must be text or numbers.")
    return value.tolist()
