"""Write a model's ONNX export to a folder, and keep it only if it gives the model's answers.

The modules that need the `export` extra are imported late. A model that cannot be exported is then
refused before they load, and a missing extra gets a message that says how to install it.
"""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from textclf_torch._core.files import has_only_listed_files, replacing, require_replaceable
from textclf_torch._core.formatting import shell_join, warn
from textclf_torch._core.imports import require
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.weighting import scheme_of
from textclf_torch.model.model import Model

if TYPE_CHECKING:
    from textclf_torch.features.encoder.tracing import TracedEncoder

# The files of an export. Its README.md says what each holds.
_DESCRIPTION = "export.json"
_GRAPH = "model.onnx"
_ENCODER = "encoder.onnx"
_ENCODER_TOKENIZER = "encoder_tokenizer.json"
_CATEGORIES = "categories.json"
_COPIED_FILES = "predict.py", "README.md"
# The tokenizer file for each input of model.onnx that is computed from the text.
_TEXT_TOKENIZERS = {
    "input_ids": "tokenizer.json",
    "character_ids": "characters.json",
    "nonblank_ids": "nonblank.json",
    "first_input_ids": "pair_words.json",
    "second_input_ids": "pair_words.json",
    "first_character_ids": "pair_characters.json",
    "second_character_ids": "pair_characters.json",
}
_PRODUCER = "textclf_torch"

# An ONNX file holds at most 2 GiB. model.onnx must fit the tables of terms beside its weights,
# while encoder.onnx holds only the network.
MAX_WEIGHTS = 400_000_000
MAX_ENCODER_WEIGHTS = 530_000_000
_EXPORTABLE_FEATURIZERS = "ngrams", "encoder", "pairs", "columns"


class RealRows(NamedTuple):
    """Rows from a user's file, on which an int8 export is compared with the float32 model.

    `source` is the name of that file, for the summary.
    """

    inputs: Inputs
    source: str


class Agreement(NamedTuple):
    """How closely an export with an int8 encoder follows the float32 model, on `n_texts` texts.

    `same_labels` is the share of the texts that got the same labels from both, and
    `largest_difference` is the largest change in any probability. `source` names the file that the
    texts came from. It is None if they were made up from the model's terms.
    """

    same_labels: float
    largest_difference: float
    n_texts: int
    source: str | None

    def summary(self) -> str:
        """Return the sentences that the export command prints about the int8 encoder."""
        texts = f"texts of {self.source}" if self.source else "made-up texts"
        summary = (
            f"With its int8 encoder, the export gives the float32 model's labels for "
            f"{self.same_labels:.1%} of {self.n_texts:,} {texts}, and no probability changes by "
            f"more than {self.largest_difference:.2g}."
        )
        if not self.source:
            summary += (
                " Those texts are random strings of the model's terms, so the share may be higher "
                "or lower on real texts. To measure it on your own texts, add input=FILE."
            )
        return summary


class Exported(NamedTuple):
    """The result of an export: its folder and size, and the outcome of its check.

    The export was compared with the model on `checked_texts` made-up texts, and no probability
    differed by more than `largest_difference`. That check runs before an encoder is quantized to
    int8. `agreement` gives the effect of quantizing, and is None for a float32 export.
    `reads_columns` is true if the model needs other columns besides the text.
    """

    folder: Path
    megabytes: float
    checked_texts: int
    largest_difference: float
    agreement: Agreement | None = None
    reads_columns: bool = False

    def summary(self) -> str:
        """Return what the export command prints: what was written, and how to run it."""
        check = (
            f"{self.checked_texts} sample texts, the export's probabilities are within "
            f"{self.largest_difference:.0e} of the model's."
        )
        if self.agreement:
            check = f"In float32, on {check}\n{self.agreement.summary()}"
        else:
            check = f"On {check}"
        script = shell_join(str(self.folder / "predict.py"))
        return (
            f"Wrote {self.folder} ({self.megabytes:.1f} MB). {check} To run the export:\n"
            f"  python {script} < {'rows.jsonl' if self.reads_columns else 'texts.txt'}\n"
            "Before you share it, note that its vocabulary holds words of the training texts. To "
            "leave out the rare words, train with features.min_df=2 or more."
        )


def write_export(
    model: Model,
    folder: Path,
    overwrite: bool = False,
    precision: str = "float32",
    real_rows: RealRows | None = None,
) -> Exported:
    """Write and check an export in a temporary folder, and then move it to `folder`.

    With `precision="int8"`, the encoder is quantized after the float32 export has passed its check.
    The effect of that is measured on `real_rows`, or else on made-up rows.
    """
    require_exportable(model, precision)
    _require_replaceable_folder(folder, overwrite)
    # Import predict.py first, because it turns ONNX Runtime's telemetry off before loading it.
    require("textclf_torch.serving.export.predict", "export")
    require("onnx", "export")

    from textclf_torch.serving.export.check import check_export, measure_agreement, sample_rows
    from textclf_torch.serving.export.encoder import quantize

    model = _with_float32_encoder(model)
    traced = _trace_encoder(model)
    samples = sample_rows(model)
    agreement = None
    with replacing(folder) as draft:
        draft.mkdir()
        description = _write_files(model, traced, precision, draft)
        _write_description(draft, description)
        difference = check_export(model, draft, samples)
        if traced and precision == "int8":
            _write_encoder(model, traced._replace(graph=quantize(traced.graph)), draft)
            rows = real_rows.inputs if real_rows else samples
            source = real_rows.source if real_rows else None
            same_labels, int8_difference = measure_agreement(model, draft, rows)
            agreement = Agreement(same_labels, int8_difference, len(rows), source)
            # encoder.onnx has changed, so the description needs a new checksum.
            _write_description(draft, description)
    megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    if (limit := model.settings.max_megabytes) and megabytes > limit:
        warn(
            f"The export takes {megabytes:.3g} MB, although the model was trained with "
            f"`max_megabytes={limit:g}`. That limit applies to the saved model, which is "
            "compressed, and an export is not. Zip the folder, or train with a lower limit."
        )
    return Exported(
        folder,
        megabytes,
        checked_texts=len(samples),
        largest_difference=difference,
        agreement=agreement,
        reads_columns=bool(samples.columns),
    )


def require_exportable(model: Model, precision: str) -> None:
    """Raise InputError, with every reason, if ONNX cannot reproduce the model at this precision."""
    if precision == "int8" and not model.encoder_block:
        raise InputError(
            f"{format_setting('precision', precision)} shrinks an encoder, and this model has no "
            "encoder. Leave `precision` out. To make an n-gram model smaller, train it with "
            "`max_megabytes`."
        )
    reasons = [
        f"ONNX cannot compute its {featurizer.kind} features"
        for featurizer in model.featurizers
        if featurizer.kind not in _EXPORTABLE_FEATURIZERS
    ]
    if ngrams := model.ngram_block:
        settings = ngrams.settings
        scheme = scheme_of(settings)
        if settings.n_buckets:
            reasons.append("hashed features (`n_buckets`) need a hash function that ONNX lacks")
        if settings.token_pattern:
            reasons.append("`token_pattern` needs Python's regular expressions")
        if settings.patterns:
            reasons.append("`patterns` need Python's regular expressions")
        if settings.char_ngrams and scheme.per_length and not scheme.unit_norm:
            reasons.append(
                f"`char_ngrams` with {format_setting('idf', 'textbook')} and no `norm` need the "
                "number of unknown n-grams in a text, which the export cannot count"
            )
        if (n_weights := len(ngrams.idf) * len(model.bias)) > MAX_WEIGHTS:
            reasons.append(
                f"its {n_weights:,} weights are past the limit of {MAX_WEIGHTS:,} for an ONNX file"
            )
    if reasons:
        raise InputError(
            f"This model cannot be exported exactly: {'; '.join(reasons)}. "
            "Train it without those features, or use the serve command, which takes any model."
        )


# Replacing an earlier export


def _require_replaceable_folder(folder: Path, overwrite: bool) -> None:
    """Refuse an output folder whose contents would be lost, by the rule of `require_replaceable`.

    With `overwrite`, an earlier export is replaced even if it was edited. A folder that holds any
    other file is always refused.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but an export is a folder. Choose another `output`.")
    is_export = (folder / _DESCRIPTION).exists() and has_only_listed_files(
        folder, _DESCRIPTION, _files_of
    )
    if not is_export:
        advice = "Choose another `output`: a new folder, or one that holds only an earlier export."
        require_replaceable(folder, [], advice)
    elif not overwrite:
        description = json.loads((folder / _DESCRIPTION).read_bytes())
        recorded = [description.pop("checksum")] if "checksum" in description else []
        advice = "Choose another `output`, or set `overwrite=True`."
        require_replaceable(folder, recorded, advice, lambda path: _checksum(path, description))


def _files_of(description: Any) -> set[str]:
    """Return the file names that belong to an export, given its parsed export.json.

    The set is empty if the export.json was written by another program.
    """
    if description["producer"] != _PRODUCER:
        return set()
    files = {_DESCRIPTION, _GRAPH, *_COPIED_FILES, *description["inputs"].values(), "__pycache__"}
    if description.get("encoder"):
        files |= {_ENCODER, _ENCODER_TOKENIZER}
    if description.get("categorical"):
        files.add(_CATEGORIES)
    return files


def _checksum(folder: Path, description: dict[str, Any]) -> int:
    """Return one CRC-32 of the whole export. `description` is export.json without its checksum."""
    total = zlib.crc32(json.dumps(description).encode())
    for file in sorted(folder.iterdir()):
        if file.is_file() and file.name != _DESCRIPTION:
            total = zlib.crc32(file.read_bytes(), total)
    return total


# Writing the files


def _with_float32_encoder(model: Model) -> Model:
    """Return a copy of the model whose encoder runs in float32 on the CPU, with no disk cache.

    That copy is what the export must match, even if the model usually predicts in bfloat16.
    """
    block = model.encoder_block
    if block is None:
        return model
    if block.encoder.precision == "int8":
        warn(
            'This model predicts with `encoder_precision="int8"`, whose rounding ONNX Runtime does '
            "not repeat. The export matches the same model in float32, so a text near a decision "
            'boundary may get another label. For equal answers, train in "float32".'
        )
    exact = replace(block.encoder, precision="float32", device="cpu", cached=False, verbose=False)
    featurizers = list(model.featurizers)
    featurizers[featurizers.index(block)] = replace(block, encoder=exact)
    return replace(model, featurizers=featurizers, layer=None)


def _trace_encoder(model: Model) -> "TracedEncoder | None":
    """Convert the model's pretrained encoder from PyTorch to ONNX. Return None if it has none."""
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


def _write_files(
    model: Model, traced: "TracedEncoder | None", precision: str, folder: Path
) -> dict[str, Any]:
    """Write the graphs, tokenizers, script and README. Return the content for export.json."""
    from textclf_torch.serving.export.encoder import describe_input, plain_tokenizer
    from textclf_torch.serving.export.graph import CATEGORIES, convert

    graph, tokenizers = convert(model)
    (folder / _GRAPH).write_bytes(graph.SerializeToString())
    file_of_input = {**_TEXT_TOKENIZERS, CATEGORIES: _CATEGORIES}
    tokenizer_files = {file_of_input[name]: tokenizer for name, tokenizer in tokenizers.items()}
    encoder = None
    if traced and model.encoder_block:
        _write_encoder(model, traced, folder)
        tokenizer_files[_ENCODER_TOKENIZER] = plain_tokenizer(traced.tokenizer)
        max_tokens = model.encoder_block.encoder.pin.max_tokens
        encoder = describe_input(traced.tokenizer, max_tokens) | {"precision": precision}
    for file, tokenizer in tokenizer_files.items():
        (folder / file).write_text(json.dumps(tokenizer, ensure_ascii=False), "utf-8")
    for name in _COPIED_FILES:
        shutil.copyfile(Path(__file__).with_name(name), folder / name)
    columns = model.column_block
    return {
        "producer": _PRODUCER,
        "inputs": {name: file for name, file in _TEXT_TOKENIZERS.items() if name in tokenizers},
        "labels": model.labels.names,
        "thresholds": model.thresholds,
        "min_confidence": model.decision.min_confidence,
        "values": model.labels.values.tolist() if model.labels.ordered else None,
        "parents": _parents(model),
        "encoder": encoder,
        "text": model.columns.get("text") or ["text"],
        "text_pair": model.pair_block.column if model.pair_block else None,
        "numeric": list(columns.numeric) if columns else [],
        "decimals": model.decimals,
        "categorical": list(columns.categorical) if columns else [],
    }


def _parents(model: Model) -> list[dict[str, Any]]:
    """Describe each level whose names can be answers, from the top down, for export.json."""
    if (parents := model.parents()) is None:
        return []
    return [
        {"names": level.names, "nodes": level.nodes.tolist(), "min_confidence": least}
        for level, least in zip(*parents, strict=True)
    ]


def _write_encoder(model: Model, traced: "TracedEncoder", folder: Path) -> None:
    from textclf_torch.serving.export.encoder import convert_encoder

    assert model.encoder_block
    graph = convert_encoder(traced.graph, traced.tokenizer, model.encoder_block)
    (folder / _ENCODER).write_bytes(graph.SerializeToString())


def _write_description(folder: Path, description: dict[str, Any]) -> None:
    """Write export.json, with a checksum that will show whether anyone has edited the export."""
    with_checksum = {**description, "checksum": _checksum(folder, description)}
    (folder / _DESCRIPTION).write_text(json.dumps(with_checksum, indent=1), encoding="utf-8")
