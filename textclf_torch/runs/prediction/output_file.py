"""Write an output of `predict`, with a hidden record of its checksum and of what made it.

The record of out/a.csv is out/.predict/a.csv.d/CHECKSUM.json. It is written before the output
appears, and it counts only for a file with that checksum. So whether a process is killed or two
processes write at once, an output is never described by another output's record.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

from textclf_torch._core.overwriting import file_checksum, require_replaceable
from textclf_torch._core.validation import format_setting
from textclf_torch.data.remote import RemotePath
from textclf_torch.data.shard_folders import walk
from textclf_torch.data.sources import STDIN
from textclf_torch.data.writers.safe_csv import drafting, is_stream
from textclf_torch.errors import InputError
from textclf_torch.runs.run_folder import is_run_output

# Readers of data sets, such as Arrow's and Spark's, skip a folder whose name starts with a dot.
RECORDS = ".predict"
OVERWRITE_ADVICE = "Choose another `output`, or set `overwrite=True`."
_HIDDEN_SUFFIX = ".d"

Record = dict[str, Any]


class OutputFile:
    """The file at `relative` in a folder of outputs, which may be a URL."""

    def __init__(self, folder: Path, relative: PurePath) -> None:
        self.path = folder / relative.as_posix()
        self.hidden = folder / RECORDS / f"{relative.as_posix()}{_HIDDEN_SUFFIX}"

    @classmethod
    def all_in(cls, folder: Path) -> list["OutputFile"]:
        """Return every output that a folder has records of, even if it has been deleted since."""
        records = folder / RECORDS
        places = {PurePath(str(file)).parent.relative_to(str(records)) for file in walk(records)}
        hidden = sorted(place for place in places if place.suffix == _HIDDEN_SUFFIX)
        return [cls(folder, place.with_suffix("")) for place in hidden]

    def records(self) -> dict[Path, Record]:
        """Return the records by their files. There are two while the output is being replaced."""
        records = {}
        for file in walk(self.hidden) if self.hidden.is_dir() else ():
            if file.suffix == ".json":
                with suppress(FileNotFoundError, ValueError):
                    record = json.loads(file.read_bytes())
                    if isinstance(record, dict) and "crc32" in record:
                        records[file] = record
        return records

    def current_record(self) -> Record | None:
        """Return the record of the output, or None if it is absent, edited or the user's own."""
        if not (records := self.records()) or not self.path.is_file():
            return None
        checksum = file_checksum(self.path)
        return next((record for record in records.values() if record["crc32"] == checksum), None)

    @contextmanager
    def writing(
        self, facts: Record, overwrite: bool, scratch: Path | None = None
    ) -> Iterator[Path]:
        """Yield a local path to write. On success it becomes the output, with `facts` recorded.

        The draft lies in the folder `scratch`, or else beside the output.
        """
        self._require_replaceable(overwrite)
        with drafting(self.path, scratch) as draft:
            yield draft
            # Someone may have saved corrections while the rows were being labelled.
            self._require_replaceable(overwrite)
            outdated = self.add_record(facts | {"crc32": file_checksum(draft)})
        for file in outdated:
            file.unlink(missing_ok=True)

    def add_record(self, record: Record) -> set[Path]:
        """Write a record, and return the files of the other records."""
        file = self.hidden / f"{record['crc32']:08x}.json"
        with drafting(file) as draft:
            draft.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
        return self.records().keys() - {file}

    def set_aside(self) -> Path:
        """Move the output to where readers of its folder do not see it, and return that place."""
        self.path.replace(place := self.hidden / "earlier")
        return place

    def _require_replaceable(self, overwrite: bool) -> None:
        if not overwrite:
            recorded = [record["crc32"] for record in self.records().values()]
            require_replaceable(self.path, recorded, OVERWRITE_ADVICE)


@contextmanager
def writing_alone(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield the path to write for an output that is one file. A pipe or device has no record."""
    if is_stream(target):
        if target.is_file() and not overwrite:  # This is /dev/stdout, redirected to a file.
            require_replaceable(target, [], OVERWRITE_ADVICE)
        with drafting(target) as stream:
            yield stream
        return
    if isinstance(target, Path) and target.is_symlink():
        target = target.resolve()
    with OutputFile(target.parent, PurePath(target.name)).writing({}, overwrite) as draft:
        yield draft


def refuse_protected(inputs: list[Path], target: Path) -> None:
    """Refuse the outputs that even `overwrite` does not allow."""
    output = format_setting("output", str(target))
    if target.is_dir():
        raise InputError(f"{output} is a folder. Give a file, such as predictions.csv.")
    if (isinstance(target, RemotePath) and target in inputs) or _is_local_input(inputs, target):
        raise InputError(f"{output} would overwrite the input. Choose another file.")
    if not isinstance(target, RemotePath) and is_run_output(target):
        raise InputError(f"{output} is part of a model or of a run's results. Choose another file.")


def _is_local_input(inputs: list[Path], target: Path) -> bool:
    if isinstance(target, RemotePath) or not target.is_file():
        return False
    stats = [file.stat() for file in inputs if isinstance(file, Path) and file.exists()]
    if STDIN in inputs:
        with suppress(OSError):  # A test or a notebook may have a stream with no descriptor.
            stats.append(os.fstat(sys.stdin.fileno()))
    return any(os.path.samestat(stat, target.stat()) for stat in stats)
