"""Write an export's folder atomically, and keep it only if it agrees with the model."""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from textclf_torch._core.atomic import has_only_listed_files, replacing
from textclf_torch._core.formatting import warn
from textclf_torch._core.imports import require
from textclf_torch._core.overwriting import require_replaceable
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.serving.export.result import Agreement, Exported
from textclf_torch.serving.export.support import MAX_ENCODER_WEIGHTS, require_exportable

if TYPE_CHECKING:
    from textclf_torch.features.encoder.tracing import TracedEncoder

DESCRIPTION, GRAPH = "export.json", "model.onnx"
_PRODUCER = "textclf_torch"
_COPIED_FILES = "predict.py", "README.md"
# The graph's inputs that a tokenizer fills from the text, and that tokenizer's file.
_TEXT_TOKENIZERS = {
    "input_ids": "tokenizer.json",
    "character_ids": "characters.json",
    "nonblank_ids": "nonblank.json",
}
_ENCODER, _ENCODER_TOKENIZER = "encoder.onnx", "encoder_tokenizer.json"
_CATEGORIES = "categories.json"


class RealRows(NamedTuple):
    """Rows to measure an int8 export's agreement on, and the name of their file."""

    inputs: Inputs
    source: str


def write_export(
    model: Model,
    folder: Path,
    overwrite: bool = False,
    precision: str = "float32",
    real_rows: RealRows | None = None,
) -> Exported:
    require_exportable(model, precision)
    if folder.exists() and not has_only_listed_files(folder, DESCRIPTION, _expected_files):
        raise InputError(f"{folder} holds something other than an export. Choose another `output`.")
    if not overwrite and (folder / DESCRIPTION).exists():
        _require_unedited(folder)
    # Import predict.py first, because it turns ONNX Runtime's telemetry off before loading it.
    require("textclf_torch.serving.export.predict", "export")
    require("onnx", "export")

    from textclf_torch.serving.export.check import check_export, measure_agreement
    from textclf_torch.serving.export.samples import sample_rows

    model, agreement = _in_float32(model), None
    traced, samples = _trace_encoder(model), sample_rows(model)
    with replacing(folder) as draft:
        draft.mkdir()
        description = _write(model, traced, precision, draft)
        _describe(draft, description)
        difference = check_export(model, draft, samples)
        if traced and precision == "int8":
            from textclf_torch.serving.export.quantization import quantize

            _write_encoder(model, traced._replace(graph=quantize(traced.graph)), draft)
            rows, source = real_rows or (samples, None)
            agreement = Agreement(*measure_agreement(model, draft, rows), len(rows), source)
            _describe(draft, description)
    megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    if (limit := model.settings.max_megabytes) and megabytes > limit:
        warn(
            f"The export takes {megabytes:.3g} MB, which is past `max_megabytes={limit:g}`: unlike "
            "the model's files, it is not compressed. Zip it, or train to a lower limit."
        )
    reads_columns = bool(samples.columns)
    return Exported(folder, megabytes, len(samples), difference, agreement, reads_columns)


def _in_float32(model: Model) -> Model:
    """Return the model with its encoder in float32 on the CPU, and with no cache to fill."""
    block: Any = model.encoder_block
    if block is None:
        return model
    exact = replace(block.encoder, precision="float32", device="cpu", cached=False, verbose=False)
    changed = replace(block, encoder=exact)
    blocks = [changed if one is block else one for one in model.featurizers]
    return replace(model, featurizers=blocks, layer=None)


def _trace_encoder(model: Model) -> "TracedEncoder | None":
    if not (block := model.encoder_block):
        return None
    require("onnxscript", "export")

    from textclf_torch.serving.export.builder import OPSET
    from textclf_torch.serving.export.encoder import require_separable_prefix

    # Only this step needs PyTorch, so a model with no encoder never loads it.
    tracing = require("textclf_torch.features.encoder.tracing", "encoders")
    traced = tracing.trace(block.encoder, OPSET, MAX_ENCODER_WEIGHTS)
    require_separable_prefix(traced.tokenizer)
    return traced


def _write(
    model: Model, traced: "TracedEncoder | None", precision: str, folder: Path
) -> dict[str, Any]:
    """Write every file but the description, and return that."""
    from textclf_torch.serving.export.encoder import describe_input, plain_tokenizer
    from textclf_torch.serving.export.graph import convert

    graph, tokenizers = convert(model)
    (folder / GRAPH).write_bytes(graph.SerializeToString())
    inputs = {name: file for name, file in _TEXT_TOKENIZERS.items() if name in tokenizers}
    files = {inputs.get(name, _CATEGORIES): one for name, one in tokenizers.items()}
    encoder = None
    if traced and model.encoder_block:
        _write_encoder(model, traced, folder)
        files[_ENCODER_TOKENIZER] = plain_tokenizer(traced.tokenizer)
        pin = model.encoder_block.encoder.pin
        encoder = describe_input(traced.tokenizer, pin.max_tokens) | {"precision": precision}
    for file, tokenizer in files.items():
        (folder / file).write_text(json.dumps(tokenizer, ensure_ascii=False), "utf-8")
    for name in _COPIED_FILES:
        shutil.copyfile(Path(__file__).with_name(name), folder / name)
    columns = model.column_block
    return {
        "producer": _PRODUCER,
        "inputs": inputs,
        "labels": model.labels.names,
        "thresholds": model.thresholds,
        "min_confidence": model.decision.min_confidence,
        "encoder": encoder,
        "text": model.columns.get("text") or ["text"],
        "numeric": list(columns.numeric) if columns else [],
        "decimals": model.decimals,
        "categorical": list(columns.categorical) if columns else [],
    }


def _write_encoder(model: Model, traced: "TracedEncoder", folder: Path) -> None:
    from textclf_torch.serving.export.encoder import convert_encoder

    graph = convert_encoder(traced.graph, traced.tokenizer, model.encoder_block)
    (folder / _ENCODER).write_bytes(graph.SerializeToString())


def _describe(folder: Path, description: dict[str, Any]) -> None:
    with_checksum = {**description, "checksum": _checksum(folder, description)}
    (folder / DESCRIPTION).write_text(json.dumps(with_checksum, indent=1), encoding="utf-8")


def _checksum(folder: Path, description: dict[str, Any]) -> int:
    total = zlib.crc32(json.dumps(description).encode())
    for file in sorted(folder.iterdir()):
        if file.is_file() and file.name != DESCRIPTION:
            total = zlib.crc32(file.read_bytes(), total)
    return total


def _require_unedited(folder: Path) -> None:
    description = json.loads((folder / DESCRIPTION).read_bytes())
    recorded = [description.pop("checksum")] if "checksum" in description else []
    advice = "Choose another `output`, or set `overwrite=True`."
    require_replaceable(folder, recorded, advice, lambda path: _checksum(path, description))


def _expected_files(description: Any) -> set[str]:
    """Return the file names that an export may hold, or none if another program wrote it."""
    files = {DESCRIPTION, GRAPH, *_COPIED_FILES, *description["inputs"].values(), "__pycache__"}
    if description.get("encoder"):
        files |= {_ENCODER, _ENCODER_TOKENIZER}
    if description.get("categorical"):
        files.add(_CATEGORIES)
    return files if description["producer"] == _PRODUCER else set()
