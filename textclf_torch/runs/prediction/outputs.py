"""Write the output files of `predict` safely, and remember what each was made from.

Each output has a hidden JSON record. The record of out/a.csv is out/.predict/a.csv.d/CHECKSUM.json.
It holds the output's checksum, which shows whether someone has edited the file. In a folder of
outputs it also describes the input file (the shard) and the job, which is the model together with
its settings. That lets a second run skip the shards that are done.

A record is written before its output appears, and is valid only for a file with its checksum. So an
output never gets another output's record, even if a process is killed or two write at once.
"""

import json
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from textclf_torch._core.files import discard_drafts, file_checksum, require_replaceable
from textclf_torch._core.formatting import count_of, listing, warn
from textclf_torch._core.validation import format_setting
from textclf_torch.data.open_files import STDIN
from textclf_torch.data.remote import RemotePath, as_path, drafting, is_stream, is_url
from textclf_torch.data.sources import walk
from textclf_torch.data.writers import TableFormat
from textclf_torch.errors import InputError
from textclf_torch.runs.run_folder import is_run_output
from textclf_torch.runs.saved_model import model_digest
from textclf_torch.settings.run_config import RunConfig, defaults, settings_by_name

# Readers of data sets, such as Arrow's and Spark's, skip a folder whose name starts with a dot.
RECORDS = ".predict"
_HIDDEN_SUFFIX = ".d"
_OVERWRITE_ADVICE = "Choose another `output`, or set `overwrite=True`."
# These settings say where things are or run, so changing them does not make an output out of date.
_NOT_IN_JOB = "model", "input", "output", "overwrite", "device", "encoder"
_FINGERPRINT_BYTES = 1 << 16

# A record's JSON. "crc32" is the output's checksum. In a folder of outputs, it also has "model" and
# "settings" from `describe_job`, "input" and "sample" from `_describe_input`, and the input's path
# as "source".
Record = dict[str, Any]


def refuse_protected(inputs: list[Path], target: Path) -> None:
    """Raise InputError if `target` is a folder, an input file, or a file of a model or a run.

    These are refused as outputs even with `overwrite=True`.
    """
    output = format_setting("output", str(target))
    if target.is_dir():
        raise InputError(f"{output} is a folder. Give a file, such as predictions.csv.")
    if _is_input(target, inputs):
        raise InputError(f"{output} would overwrite the input. Choose another file.")
    if not isinstance(target, RemotePath) and is_run_output(target):
        raise InputError(f"{output} is part of a model or of a run's results. Choose another file.")


def _is_input(target: Path, inputs: list[Path]) -> bool:
    """Tell whether `target` is one of the inputs, even through a link or redirected stdin."""
    if isinstance(target, RemotePath):
        return target in inputs
    if not target.is_file():
        return False
    stats = [file.stat() for file in inputs if isinstance(file, Path) and file.exists()]
    if STDIN in inputs:
        with suppress(OSError):  # In a test or a notebook, stdin may have no file descriptor.
            stats.append(os.fstat(sys.stdin.fileno()))
    return any(os.path.samestat(stat, target.stat()) for stat in stats)


class OutputFile:
    """One output file of `predict`, at `folder / relative`, with its hidden JSON records.

    `folder` may be a URL. `hidden` is the folder of this output's records.
    """

    def __init__(self, folder: Path, relative: PurePath) -> None:
        self.path = folder / relative.as_posix()
        self.hidden = folder / RECORDS / f"{relative.as_posix()}{_HIDDEN_SUFFIX}"

    @classmethod
    def all_in(cls, folder: Path) -> list["OutputFile"]:
        """Return every output that a folder has records of, even outputs that were deleted."""
        records = folder / RECORDS
        places = {PurePath(str(file)).parent.relative_to(str(records)) for file in walk(records)}
        hidden = sorted(place for place in places if place.suffix == _HIDDEN_SUFFIX)
        return [cls(folder, place.with_suffix("")) for place in hidden]

    def records(self) -> dict[Path, Record]:
        """Return this output's records by their paths.

        There is usually one. While the output is being replaced, the old and the new both exist.
        """
        records = {}
        for file in walk(self.hidden) if self.hidden.is_dir() else ():
            if file.suffix == ".json":
                with suppress(FileNotFoundError, ValueError):
                    record = json.loads(file.read_bytes())
                    if isinstance(record, dict) and "crc32" in record:
                        records[file] = record
        return records

    def current_record(self) -> Record | None:
        """Return the record that matches the output's present content.

        Return None if the output is missing, has been edited, or was not written by `predict`.
        """
        records = self.records()
        if not records or not self.path.is_file():
            return None
        checksum = file_checksum(self.path)
        return next((record for record in records.values() if record["crc32"] == checksum), None)

    @contextmanager
    def writing(
        self, facts: Record, overwrite: bool, scratch: Path | None = None
    ) -> Iterator[Path]:
        """Yield a temporary local path to write. On success, that file becomes the output.

        The entries of `facts` are saved in the output's record, along with the new checksum. The
        temporary file lies in the folder `scratch`, or else beside the output.
        """
        self._require_replaceable(overwrite)
        with drafting(self.path, scratch) as draft:
            yield draft
            # Someone may have saved corrections to the old output while the rows were labelled.
            self._require_replaceable(overwrite)
            outdated = self.add_record(facts | {"crc32": file_checksum(draft)})
        for file in outdated:
            file.unlink(missing_ok=True)

    def add_record(self, record: Record) -> set[Path]:
        """Save a record, and return the paths of the older records, for the caller to delete."""
        file = self.hidden / f"{record['crc32']:08x}.json"
        with drafting(file) as draft:
            draft.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
        return self.records().keys() - {file}

    def set_aside(self) -> Path:
        """Move the output into its hidden folder, which Arrow and Spark skip. Return its path."""
        place = self.hidden / "earlier"
        self.path.replace(place)
        return place

    def _require_replaceable(self, overwrite: bool) -> None:
        if not overwrite:
            recorded = [record["crc32"] for record in self.records().values()]
            require_replaceable(self.path, recorded, _OVERWRITE_ADVICE)


@contextmanager
def writing_single_output(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yield the path to write when `output` is one file and not a folder.

    An ordinary file is written atomically and gets a record. A pipe or device is written directly.
    """
    if is_stream(target):
        if target.is_file() and not overwrite:  # This is /dev/stdout, redirected to a file.
            require_replaceable(target, [], _OVERWRITE_ADVICE)
        with drafting(target) as stream:
            yield stream
        return
    if isinstance(target, Path) and target.is_symlink():
        target = target.resolve()
    with OutputFile(target.parent, PurePath(target.name)).writing({}, overwrite) as draft:
        yield draft


class InputShard(NamedTuple):
    """One input file, with the output file that its predictions go to and that output's format."""

    file: Path
    output: OutputFile
    format: TableFormat

    @property
    def source(self) -> str:
        """The input's absolute path or URL, as the output's record stores it."""
        return str(self.file.resolve())


class FolderInUseError(InputError):
    """Another run of `predict` is writing to the same output folder."""


def describe_job(config: RunConfig) -> Record:
    """Return the model's digest and the non-default settings that affect the predictions.

    If this description and the input file are both unchanged, an earlier output is up to date.
    """
    default_values = defaults("predict")
    declarations = settings_by_name("predict")
    changed = {}
    for name, value in config.by_name().items():
        if name in _NOT_IN_JOB or "predict" in declarations[name].unused_by:
            continue
        # Even `text="text"` changes the job, since it overrides the model's training column.
        if value != default_values[name] or (name == "text" and name in config.given):
            changed[name] = value
    # The trip through JSON makes the values equal to those that are read back from a record.
    return {"model": model_digest(config.saved.folder), "settings": json.loads(json.dumps(changed))}


class OutputFolder:
    """A folder with an output for each input file. It knows which outputs are already up to date.

    `job` describes this run's model and settings, and comes from `describe_job`.
    """

    def __init__(self, path: Path, job: Record, overwrite: bool) -> None:
        self.path = path
        self.job = job
        self.overwrite = overwrite
        self._job_file = path / RECORDS / "job"
        self._job_bytes = json.dumps(job, sort_keys=True).encode()

    @contextmanager
    def claimed(self, rank: int) -> Iterator[None]:
        """Keep other runs of `predict` out of the folder while this process writes to it.

        On a local disk, a file lock refuses a second run. Remote storage has no locks, so each run
        also writes its `job` to the file .predict/job, and stops if it finds another job there.
        """
        scratch = self.path / RECORDS / f"rank-{rank}"
        with ExitStack() as stack:
            if not isinstance(self.path, RemotePath):
                from filelock import FileLock, Timeout

                scratch.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(scratch / "lock", timeout=0))
                except Timeout:
                    raise FolderInUseError(
                        f"Another run is writing to the folder {self.path}. Wait for that run to "
                        "end, or choose another `output`."
                    ) from None
                discard_drafts(scratch)
            with drafting(self._job_file, scratch) as draft:
                draft.write_bytes(self._job_bytes)
            yield
            self._require_own_job()

    def is_done(self, shard: InputShard) -> bool:
        """Tell whether the shard has an unedited output from the same model, settings and input."""
        records = shard.output.records()
        wanted = self.job | _describe_input(shard.file)
        matching = [record for record in records.values() if wanted.items() <= record.items()]
        if not matching:
            return False
        record = shard.output.current_record()
        if record is None or record not in matching:
            return False
        path_differs = record["source"] != shard.source
        if path_differs and not _has_moved(record, shard):
            return False
        # Save a moved input's new path, and delete any second record that a killed run left.
        if path_differs or len(records) > 1:
            for file in shard.output.add_record(record | {"source": shard.source}):
                file.unlink(missing_ok=True)
        return True

    @contextmanager
    def writing(self, shard: InputShard) -> Iterator[Path]:
        """Yield a temporary local path to write. On success, it becomes the shard's output."""
        output = shard.output
        facts = self.job | _describe_input(shard.file) | {"source": shard.source}
        earlier = output.current_record() or {}
        had_another_input = earlier.get("source", shard.source) != shard.source
        if had_another_input and not self.overwrite and not _has_moved(earlier, shard):
            raise InputError(
                f"{output.path} is the output of {earlier['source']}, which is a different input "
                f"file. {_OVERWRITE_ADVICE}"
            )
        if not isinstance(output.hidden, RemotePath):
            discard_drafts(output.hidden)
        with output.writing(facts, self.overwrite, output.hidden) as draft:
            try:
                yield draft
            except InputError:
                # The shard failed. If an older output stayed, it would be mistaken for this run's.
                self._require_own_job()
                if output.current_record():
                    place = output.set_aside()
                    warn(
                        f"{output.path} is out of date and its input could not be labelled again, "
                        f"so it has been moved to {place}."
                    )
                raise
            self._require_own_job()

    def set_aside_duplicates(self, shards: list[InputShard]) -> None:
        """Hide each earlier output whose rows this run will write again under another name.

        That happens when an input file is renamed, and the folder would then hold its rows twice.
        Any other earlier output stays, because people delete inputs that they have labelled. A
        warning lists the outputs that stay but may be out of date.
        """
        current_outputs = {str(shard.output.path) for shard in shards}
        sources = {shard.source for shard in shards}
        fingerprints = cache(lambda: _fingerprints_of(shards))
        doubtful = []
        for output in OutputFile.all_in(self.path):
            if str(output.path) in current_outputs or not output.path.is_file():
                continue
            record = next(iter(output.records().values()), {})
            if "source" not in record:
                continue
            is_gone = record["source"] not in sources and _is_gone(record["source"], shards[0])
            is_renamed = record["source"] in sources or (
                is_gone and record.get("sample") in fingerprints()
            )
            if is_renamed and output.current_record():
                place = output.set_aside()
                warn(
                    f"This run writes the rows of {output.path} to a file of another name. So that "
                    f"they do not appear twice, the earlier file has been moved to {place}."
                )
            elif is_renamed or is_gone or not self.job.items() <= record.items():
                doubtful.append(str(output.path))
        if doubtful:
            warn(
                f"{self.path} also holds {count_of(len(doubtful), 'earlier output')} that may be "
                f"out of date: {listing(doubtful, 10)}. Each comes from another model, from other "
                "settings, or from an input file that was deleted or renamed. Delete any that you "
                "no longer want."
            )

    def _require_own_job(self) -> None:
        """Raise FolderInUseError if another run has overwritten .predict/job with another job."""
        if self._job_file.read_bytes() != self._job_bytes:
            raise FolderInUseError(
                f"A run with another model or other settings has started to write to {self.path}, "
                "so this run stops. Choose another `output`."
            )


def _describe_input(file: Path) -> Record:
    """Return an input file's size, modification time or ETag, and fingerprint, to detect edits."""
    version: dict[str, Any] = {"bytes": file.stat().st_size}
    if isinstance(file, RemotePath):
        version["tag"] = file.etag() or file_checksum(file)
    else:
        version["modified_ns"] = file.stat().st_mtime_ns
    return {"input": version, "sample": _fingerprint(file)}


def _fingerprint(file: Path) -> str:
    """Return a file's size and a checksum of its start and end, to recognise it after a rename."""
    size = file.stat().st_size
    with file.open("rb", buffering=0) as stream:
        start = stream.read(_FINGERPRINT_BYTES)
        stream.seek(max(size - _FINGERPRINT_BYTES, 0))
        return f"{size}-{zlib.crc32(start + stream.read()):08x}"


def _fingerprints_of(shards: list[InputShard]) -> set[str]:
    fingerprints = set()
    for shard in shards:
        with suppress(OSError):  # An unreadable shard is reported later, when it is labelled.
            fingerprints.add(_fingerprint(shard.file))
    return fingerprints


def _has_moved(record: Record, shard: InputShard) -> bool:
    """Tell whether the input file that a record names has been moved to the path of `shard`."""
    return record.get("sample") == _fingerprint(shard.file) and _is_gone(record["source"], shard)


def _is_gone(source: str, shard: InputShard) -> bool:
    """Tell whether the earlier input at the path or URL `source` has been deleted or moved.

    `source` comes from a saved record, so it may name a server that the user never gave us. A URL
    on a different server from `shard` is therefore not contacted, and is assumed to exist.
    """
    if is_url(source) and source.split("/")[:3] != shard.source.split("/")[:3]:
        return False
    return not as_path(source).exists()
