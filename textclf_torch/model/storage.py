"""Save and load a model as JSON and safetensors. docs/model-format.md describes the format.

In this module, a model's "description" is the parsed content of its model.json. Models that earlier
releases saved are converted by `_upgrade`, so no other code needs to know their formats.
"""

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

from textclf_torch._core.files import expand_home, has_only_listed_files, replacing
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
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.ngrams import restore_ngram_settings

FORMAT_VERSION = 4
# A pruned model's n-gram weights are whole numbers from -LEVELS to LEVELS, times `weight_step`.
LEVELS = 127
# The module and class for each `Featurizer.kind`. A saved model cannot name any other class. Each
# is imported only when a model needs it.
_FEATURIZERS = {
    "ngrams": ("ngrams.featurizer", "NgramFeaturizer"),
    "matrix": ("matrix", "MatrixFeaturizer"),
    "encoder": ("encoder.featurizer", "EncoderFeaturizer"),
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
    """Return the total size in bytes of the files that `save` would write, without writing them."""
    description, files = serialize(model)
    total = len(description) + (reserved_bytes(model) or len(card(model)))
    for name, arrays in files.items():
        total += len(_compressed(arrays) if name.endswith(GZIP) else to_bytes(arrays))
    return total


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


def _compressed(arrays: dict[str, np.ndarray]) -> bytes:
    return gzip.compress(to_bytes(arrays), compresslevel=6, mtime=0)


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
    is_packed = WEIGHTS + GZIP in checksums
    suffix = GZIP if is_packed else ""
    files = {
        name: _read_arrays(folder / (name + suffix), checksums[name + suffix])
        for name in (WEIGHTS, FEATURES)
        if name + suffix in checksums
    }
    weights = unpack(files[WEIGHTS]) if is_packed else files[WEIGHTS]["weight"].T
    _upgrade(description, n_features=len(weights))

    blocks = {"ngrams": description["features"], **description["blocks"]}
    labels = description["labels"]
    model = Model(
        featurizers=[
            _restore_featurizer(kind, state, files.get(FEATURES, {}))
            for kind, state in blocks.items()
            if state
        ],
        # NumPy puts its own copy on huge memory pages, which makes looking up a weight faster.
        weights=np.array(weights, np.float32, order="C"),
        bias=files[WEIGHTS]["bias"],
        labels=LabelSet.from_classes(labels["classes"], labels["form"]),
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
    """Read a safetensors file, which may be gzipped, and check its arrays against `checksum`."""
    try:
        compressed = file.suffix == GZIP
        arrays = from_bytes(gzip.decompress(file.read_bytes())) if compressed else load_file(file)
    except (EOFError, zlib.error):
        arrays = {}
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


# The compact weights of a pruned model


def pack(model: Model) -> dict[str, np.ndarray] | None:
    """Return a pruned model's weights as arrays to save, with the n-gram weights as sparse int8.

    The result is None if the model was not pruned, or if its weights were changed afterwards, so
    that int8 cannot hold them exactly.

    In the result, "counts" has each term's number of non-zero weights. Those weights, term by term,
    are "values" times "step". "gaps" has their output indices, as differences that compress well: a
    term with weights for outputs 3, 4 and 9 has the gaps 3, 1 and 5. "dense" has the float32
    weights of the features that are not n-grams.
    """
    if model.weight_step is None:
        return None
    step = np.float32(model.weight_step)
    n_terms = model.featurizers[0].n_features
    weights = model.weights[:n_terms]
    terms, outputs = np.divmod(np.flatnonzero(weights != 0), weights.shape[1])
    values = np.rint(weights[terms, outputs] / step).clip(-LEVELS, LEVELS).astype(np.int8)
    if not np.array_equal(values * step, weights[terms, outputs]):
        return None
    gaps = np.where(np.diff(terms, prepend=-1), outputs, np.diff(outputs, prepend=0))
    index_type = np.min_scalar_type(weights.shape[1])
    return {
        "counts": np.bincount(terms, minlength=n_terms).astype(index_type),
        "gaps": gaps.astype(index_type),
        "values": values,
        "step": np.array([step]),
        "dense": np.ascontiguousarray(model.weights[n_terms:]),
        "bias": model.bias,
    }


def unpack(arrays: Arrays) -> np.ndarray:
    """Turn the arrays from `pack` back into float32 weights of shape (features, outputs)."""
    counts = arrays["counts"].astype(np.int64)
    dense = arrays["dense"]
    totals = np.concatenate([[0], arrays["gaps"].cumsum(dtype=np.int64)])
    outputs = totals[1:] - totals[counts.cumsum() - counts].repeat(counts)
    weights = np.zeros((len(counts) + len(dense), dense.shape[1]), np.float32)
    weights[np.arange(len(counts)).repeat(counts), outputs] = arrays["values"] * arrays["step"]
    weights[len(counts) :] = dense
    return weights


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
