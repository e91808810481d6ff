"""Save and load a model as JSON and safetensors, as docs/reference/model-format.md describes.

In this module, a model's "description" is the parsed content of its model.json. Models that earlier
releases saved are converted by `_upgrade`, so no other code needs to know their formats.
"""

import gzip
import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load as from_bytes
from safetensors.numpy import load_file, save_file
from safetensors.numpy import save as to_bytes

from textclf_torch._core.files import expand_home, has_only_listed_files, replacing
from textclf_torch._core.imports import zstandard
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
    ZSTD,
    find_model,
)
from textclf_torch.model.model import FitResult, Model
from textclf_torch.model.packing import pack, unpack
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.ngrams import restore_ngram_settings

FORMAT_VERSION = 4
# The module and class for each `Featurizer.kind`. A saved model cannot name any other class. Each
# is imported only when a model needs it.
_FEATURIZERS = {
    "ngrams": ("ngrams.featurizer", "NgramFeaturizer"),
    "matrix": ("matrix", "MatrixFeaturizer"),
    "encoder": ("encoder.featurizer", "EncoderFeaturizer"),
    "pairs": ("pairs", "PairFeaturizer"),
    "columns": ("columns", "ColumnFeaturizer"),
}


# Saving


def save(model: Model, folder: Path) -> None:
    """Write a model to a folder. The write is atomic, so a failed save changes nothing."""
    folder = expand_home(folder).resolve()
    if folder.exists() and not has_only_listed_files(folder, DESCRIPTION, _files_of):
        raise InputError(
            f"{folder} holds something other than a saved model, and saving there would delete "
            "it. Choose another folder."
        )
    require_unedited_card(folder / CARD)
    description, files = serialize(model)
    with replacing(folder) as draft:
        draft.mkdir()
        # Windows' line ends would make the file larger than `max_megabytes` allowed for.
        (draft / DESCRIPTION).write_text(description, encoding="utf-8", newline="\n")
        (draft / CARD).write_bytes(card(model))
        for name, arrays in files.items():
            if name.endswith((GZIP, ZSTD)):
                (draft / name).write_bytes(_file_content(name, arrays))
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
    """Return the total size in bytes of the files that `save` would write, without writing them."""
    description, files = serialize(model)
    total = len(description) + (reserved_bytes(model) or len(card(model)))
    return total + sum(len(_file_content(name, arrays)) for name, arrays in files.items())


def serialize(model: Model) -> tuple[str, dict[str, dict[str, np.ndarray]]]:
    """Return the text of model.json, and the arrays of each safetensors file by file name."""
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
        suffix = ZSTD if model.settings.max_megabytes is None else GZIP
        files = {name + suffix: arrays for name, arrays in files.items()}
    description = {
        "format_version": FORMAT_VERSION,
        "labels": {
            "classes": model.labels.classes,
            "form": model.labels.form,
            "ordered": model.labels.ordered,
        },
        "decision": asdict(model.decision),
        "features": blocks.pop("ngrams", None),
        "blocks": blocks,
        "columns": model.columns,
        "settings": _settings_as_json(model),
        "fit": vars(model.result) | {"curves": {}},
        "crc32": {name: _arrays_checksum(arrays) for name, arrays in files.items()},
    }
    # Go through JSON first, so that the checksum is of the values that `load` will read.
    description = json.loads(json.dumps(description, default=_json_value))
    description["checksum"] = _description_checksum(description)
    return json.dumps(description, indent=1), files


def _settings_as_json(model: Model) -> dict[str, Any]:
    """Return the settings to save. `textclf_torch.load` makes them the estimator's parameters."""
    settings = model.settings
    # A `LinearClassifier` has none of the settings that concern text.
    saved = dict(vars(pick(FitSettings, vars(settings)) if model.matrix_block else settings))
    if settings.features:
        saved["features"] = vars(settings.features)
    if isinstance(settings.class_weight, Mapping):
        # Save (label, weight) pairs, since JSON would turn a numeric key into a string.
        saved["class_weight"] = list(settings.class_weight.items())
    return saved


def _json_value(value: Any) -> Any:
    """Convert a NumPy value for `json.dumps`, and refuse anything else that JSON cannot hold."""
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(
            f"The model cannot be saved, because a label or a setting has the value {value!r}. "
            "Use only strings and numbers there."
        )
    return value.tolist()


def _file_content(name: str, arrays: dict[str, np.ndarray]) -> bytes:
    """Return the arrays as a safetensors file, compressed as the suffix of its `name` says."""
    content = to_bytes(arrays)
    if name.endswith(GZIP):
        return gzip.compress(content, compresslevel=6, mtime=0)
    return zstandard().compress(content, level=1) if name.endswith(ZSTD) else content


def _files_of(description: Any) -> set[str]:
    """Return the file names that belong to a saved model, given its parsed model.json.

    The set is empty if the model.json was written by another program.
    """
    if "format_version" not in description:
        return set()
    names = {DESCRIPTION, CARD, *description["crc32"]}
    if description["settings"].get("encoder_copy"):
        names.add(ENCODER)
    return names


# Loading


def load(folder: Path) -> Model:
    """Read a saved model, given its own folder or the folder of its training run."""
    folder = find_model(folder)
    try:
        description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
        version = description["format_version"]
        if version <= FORMAT_VERSION:
            return _restore(folder, description)
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks the entry {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"The model in {folder} is damaged: {cause.rstrip('.')}. Copy the model again, or "
            "train it again."
        ) from None
    raise InputError(
        f"The model in {folder} has format version {version}, and this release of textclf_torch "
        f"reads only versions up to {FORMAT_VERSION}. Upgrade textclf_torch."
    )


def _restore(folder: Path, description: dict[str, Any]) -> Model:
    """Check a saved model's files and build the `Model`. `load` reports any error as damage."""
    if _has_checksum(description):
        recorded = description.pop("checksum")
        if recorded != _description_checksum(description):
            raise ValueError(f"{DESCRIPTION} was changed after it was saved.")
    checksums = description["crc32"]
    suffix = next((suffix for suffix in (GZIP, ZSTD) if WEIGHTS + suffix in checksums), "")
    is_packed = bool(suffix)
    files = {
        name: _read_arrays(folder / (name + suffix), checksums[name + suffix])
        for name in (WEIGHTS, FEATURES)
        if name + suffix in checksums
    }
    if is_packed:
        weights = unpack(files[WEIGHTS])
    else:
        # NumPy puts its own copy on huge memory pages, which makes looking up a weight faster.
        weights = np.array(files[WEIGHTS]["weight"].T, np.float32, order="C")
    _upgrade(description, n_features=len(weights))

    blocks = {"ngrams": description["features"], **description["blocks"]}
    labels = description["labels"]
    model = Model(
        featurizers=[
            _restore_featurizer(kind, state, files.get(FEATURES, {}))
            for kind, state in blocks.items()
            if state
        ],
        weights=weights,
        bias=files[WEIGHTS]["bias"],
        labels=replace(
            LabelSet.from_classes(labels["classes"], labels["form"]),
            ordered=labels.get("ordered", False),
        ),
        decision=_decision_from_json(description["decision"]),
        result=FitResult(**description["fit"]),
        settings=_settings_from_json(description["settings"]),
        columns=description["columns"],
        weight_step=float(files[WEIGHTS]["step"][0]) if is_packed else None,
    )
    _require_consistent(model)
    if model.encoder_block and (digest := blocks["encoder"].get("copy")):
        model.encoder_block.encoder.copy = folder.resolve() / ENCODER, digest
    return model


def _read_arrays(file: Path, checksum: int) -> dict[str, np.ndarray]:
    """Read a safetensors file, which may be compressed, and check it against `checksum`."""
    arrays = {}
    if file.suffix == GZIP:
        with suppress(EOFError, zlib.error):
            arrays = from_bytes(gzip.decompress(file.read_bytes()))
    elif file.suffix == ZSTD:
        with suppress(zstandard().ZstdError):
            arrays = from_bytes(zstandard().decompress(file.read_bytes()))
    else:
        arrays = load_file(file)
    if not arrays or _arrays_checksum(arrays) != checksum:
        raise ValueError(f"{file.name} does not match the checksum that was saved with it.")
    return arrays


def _restore_featurizer(kind: str, state: Mapping[str, Any], arrays: Arrays) -> Featurizer:
    module, name = _FEATURIZERS[kind]
    featurizer_class = getattr(import_module(f"textclf_torch.features.{module}"), name)
    return featurizer_class.from_state(state, arrays)


def _decision_from_json(saved: dict[str, Any]) -> Decision:
    thresholds = saved["thresholds"]
    if thresholds is not None:
        thresholds = np.array(thresholds, dtype=np.float64)
    return Decision(**saved | {"thresholds": thresholds})


def _settings_from_json(saved: dict[str, Any]) -> TextSettings:
    settings = TextSettings(**saved)
    settings.verbose = False
    if features := saved.get("features"):
        settings.features = restore_ngram_settings(features)
    if isinstance(saved["class_weight"], list):
        settings.class_weight = dict(saved["class_weight"])
    return settings


def _require_consistent(model: Model) -> None:
    """Raise an error unless a loaded model's labels, decision, features and weights match."""
    # Run the decision rule on one row of scores, so that a bad rule fails while loading.
    decision = model.decision
    trial = decision.probabilities(model.bias[None])
    if decision.link not in LINKS or trial.shape != (1, len(model.labels)) or np.isnan(trial).any():
        raise ValueError("its decision rule does not give one probability for each of its labels.")
    decision.decide(trial)
    n_features = sum(featurizer.n_features for featurizer in model.featurizers)
    if model.weights.shape != (n_features, len(model.bias)):
        raise ValueError("the shape of its weights does not match its features and labels.")


# Checksums


def _description_checksum(description: dict[str, Any]) -> int:
    # Hash the values and not the file, since version control may change line ends or indents.
    return zlib.crc32(json.dumps(description, sort_keys=True).encode())


def _arrays_checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return checksum


# Older formats. When the format changes, add the step that upgrades older models to `_upgrade`.


def _has_checksum(description: dict[str, Any]) -> bool:
    """Return whether model.json should have a checksum of itself. Format 1 had none."""
    return description["format_version"] > 1 or "checksum" in description


def _upgrade(description: dict[str, Any], n_features: int) -> None:
    """Rewrite, in place, the parsed model.json of an earlier release into the current format.

    Each entry that the old file lacks gets the value that describes how that release behaved, and
    not the current default, so the model keeps giving the same answers.
    """
    settings = description["settings"]
    ngrams = description["features"]
    if description["format_version"] == 1:
        description["blocks"] = {}
        description["columns"] = {}
        if ngrams is None:
            binary = settings["variant"] in ("binarized", "bernoulli")
            description["blocks"]["matrix"] = {"n_features": n_features, "binary": binary}
        else:
            # Format 1 does not say whether the user or model="auto" chose the n-gram settings.
            settings["features"] = None if settings["model"] == "auto" else ngrams["settings"]
    if encoder := description["blocks"].get("encoder"):
        encoder.setdefault("rules", 1)
    if columns := description["blocks"].get("columns"):
        columns.setdefault("folded", False)
        columns.setdefault("decimals", {})
