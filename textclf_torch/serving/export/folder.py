"""Write an export's folder atomically, and keep it only if it agrees with the model."""

import json
import shlex
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._core.atomic import has_only_listed_files, replacing
from textclf_torch._core.formatting import warn
from textclf_torch._core.imports import require
from textclf_torch.errors import InputError
from textclf_torch.model.model import Model
from textclf_torch.serving.export.support import require_exportable

DESCRIPTION, GRAPH = "export.json", "model.onnx"
_PRODUCER = "textclf_torch"
_COPIED_FILES = "predict.py", "README.md"


class Exported(NamedTuple):
    """The folder and its size, and how far its probabilities were from the model's in the check."""

    folder: Path
    megabytes: float
    checked_texts: int
    largest_difference: float

    def summary(self) -> str:
        """Return the text that the command prints."""
        return (
            f"Wrote {self.folder} ({self.megabytes:.1f} MB). On {self.checked_texts} sample texts "
            f"its probabilities are within {self.largest_difference:.0e} of the model's. To use it:"
            f"\n  python {shlex.quote(str(self.folder / 'predict.py'))} < texts.txt\n"
            "Its vocabulary holds words of the training texts. Training with features.min_df=2 or "
            "more drops the rare ones."
        )


def write_export(model: Model, folder: Path, overwrite: bool = False) -> Exported:
    require_exportable(model)
    if folder.exists() and not has_only_listed_files(folder, DESCRIPTION, _expected_files):
        raise InputError(f"{folder} holds something other than an export. Choose another `output`.")
    if not overwrite and (folder / DESCRIPTION).exists() and _was_edited(folder):
        raise InputError(
            f"The export in {folder} may have been edited, and the edits would be lost. Choose "
            "another `output`, or set `overwrite=True`."
        )
    # Import predict.py first, because it turns ONNX Runtime's telemetry off before loading it.
    require("textclf_torch.serving.export.predict", "export")
    require("onnx", "export")

    from textclf_torch.serving.export.check import check_export

    with replacing(folder) as draft:
        draft.mkdir()
        _write(model, draft)
        checked = check_export(model, draft)
    megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    if (limit := model.settings.get("max_megabytes")) and megabytes > limit:
        warn(
            f"The export takes {megabytes:.3g} MB, which is past `max_megabytes={limit:g}`: unlike "
            "the model's files, it is not compressed. Zip it, or train to a lower limit."
        )
    return Exported(folder, megabytes, *checked)


def _write(model: Model, folder: Path) -> None:
    from textclf_torch.serving.export.graph import convert
    from textclf_torch.serving.export.terms import TOKENIZER_FILES

    graph, tokenizers = convert(model)
    (folder / GRAPH).write_bytes(graph.SerializeToString())
    inputs = {name: TOKENIZER_FILES[name] for name in tokenizers}
    for name, tokenizer in tokenizers.items():
        (folder / inputs[name]).write_text(json.dumps(tokenizer, ensure_ascii=False), "utf-8")
    for name in _COPIED_FILES:
        shutil.copyfile(Path(__file__).with_name(name), folder / name)
    description = {"producer": _PRODUCER, "inputs": inputs, "labels": model.labels.names}
    with_checksum = {**description, "checksum": _checksum(folder, description)}
    (folder / DESCRIPTION).write_text(json.dumps(with_checksum, indent=1), encoding="utf-8")


def _checksum(folder: Path, description: dict[str, Any]) -> int:
    total = zlib.crc32(json.dumps(description).encode())
    for file in sorted(folder.iterdir()):
        if file.is_file() and file.name != DESCRIPTION:
            total = zlib.crc32(file.read_bytes(), total)
    return total


def _was_edited(folder: Path) -> bool:
    description = json.loads((folder / DESCRIPTION).read_bytes())
    return description.pop("checksum", None) != _checksum(folder, description)


def _expected_files(description: Any) -> set[str]:
    """Return the file names that an export may hold, or none if another program wrote it."""
    files = {DESCRIPTION, GRAPH, *_COPIED_FILES, *description["inputs"].values(), "__pycache__"}
    return files if description["producer"] == _PRODUCER else set()
