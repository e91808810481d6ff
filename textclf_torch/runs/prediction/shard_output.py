"""One shard's output, with a hidden record of what made it.

The record is written just before the output appears. So wherever a process is killed, an output is
either absent, or whole and described by its record. A file that has no record is the user's own.
"""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from textclf_torch._core.atomic import discard_drafts
from textclf_torch._core.formatting import warn
from textclf_torch.data.remote import RemotePath
from textclf_torch.data.writers.safe_csv import drafting
from textclf_torch.errors import InputError
from textclf_torch.runs.saved_model import model_digest
from textclf_torch.settings.commands import Values, defaults, settings_by_name

# Readers of data sets, such as Arrow's and Spark's, skip a folder whose name starts with a dot.
RECORDS = ".predict"
_NOT_IN_JOB = "model", "input", "output", "overwrite", "device", "encoder"


def describe_job(values: Values, names_text: bool) -> dict[str, Any]:
    """Return all that decides an output besides its input: the model, and the changed settings."""
    usual, declared = defaults("predict"), settings_by_name("predict")
    changed = {
        name: value
        for name, value in values.items()
        if name not in _NOT_IN_JOB and "predict" not in declared[name].unused_by
        if value != usual[name] or (name == "text" and names_text)
    }
    return {"model": model_digest(values["model"]), "settings": json.loads(json.dumps(changed))}


class ShardOutput:
    """The file at `relative` in a folder of outputs, which may be a URL."""

    def __init__(self, folder: Path, relative: PurePath) -> None:
        self.path = folder / relative.as_posix()
        self._hidden = folder / RECORDS / f"{relative.as_posix()}.d"
        self._record = self._hidden / "record.json"

    def record(self) -> dict[str, Any]:
        """Return the record, or nothing if it is missing or damaged."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            found = json.loads(self._record.read_bytes())
            return found if isinstance(found, dict) else {}
        return {}

    def is_done(self, source: Path, job: dict[str, Any]) -> bool:
        record, wanted = self.record(), job | {"input": _version(source)}
        if any(record.get(key) != value for key, value in wanted.items()):
            return False
        if not self.path.is_file() or self.path.stat().st_size != record.get("bytes"):
            return False
        # The input may have moved. If it is still in its old place too, this is another file.
        earlier = str(record.get("source"))
        return earlier == str(source.resolve()) or not ("://" in earlier or os.path.exists(earlier))

    @contextmanager
    def writing(self, source: Path, job: dict[str, Any], overwrite: bool) -> Iterator[Path]:
        """Yield a local path to write, which becomes the output on success."""
        record = job | {"source": str(source.resolve()), "input": _version(source)}
        if self.path.exists() and not overwrite:
            self._require_own(str(source.resolve()))
        with self._staging() as folder:
            yield (draft := folder / f"draft-{self.path.name}")
            record |= {"bytes": draft.stat().st_size, "crc32": _checksum(draft)}
            if self.path.exists():
                self.path.unlink()
            with drafting(self._record) as record_draft:
                record_draft.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
            if isinstance(self.path, RemotePath):
                self.path.upload(draft)
            else:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(self.path)

    @contextmanager
    def never_stale(self) -> Iterator[None]:
        """On bad input, hide an earlier run's output, which would pass for this run's."""
        try:
            yield
        except InputError:
            if self.path.is_file() and self.record().get("crc32") == _checksum(self.path):
                self.path.replace(place := self._hidden / "earlier")
                warn(f"{self.path} was out of date, and has been moved to {place}.")
            raise

    def _require_own(self, source: str) -> None:
        record, fix = self.record(), "Choose another folder, or set `overwrite=True`."
        if not record or record.get("crc32") != _checksum(self.path):
            raise InputError(f"{self.path} was edited, or is not an output of predict. {fix}")
        if record.get("source") != source:
            raise InputError(f"{self.path} is the output of {record.get('source')}. {fix}")

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        """Yield a folder for the draft, without what a killed run left there."""
        if isinstance(self._hidden, RemotePath):
            with TemporaryDirectory(prefix="textclf-") as folder:
                yield Path(folder)
            return
        discard_drafts(self._hidden)
        try:
            yield self._hidden
        finally:
            with suppress(OSError):
                (self._hidden / f"draft-{self.path.name}").unlink()


def _version(file: Path) -> dict[str, int]:
    stat = file.stat()
    return {"bytes": stat.st_size, "modified_ns": stat.st_mtime_ns}


def _checksum(file: Path) -> int:
    total = 0
    with file.open("rb") as stream:
        for piece in iter(partial(stream.read, 1 << 22), b""):
            total = zlib.crc32(piece, total)
    return total
