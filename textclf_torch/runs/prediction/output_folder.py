"""Keep a folder of outputs true to its inputs: one run at a time, and one output for each shard."""

import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._core.atomic import discard_drafts
from textclf_torch._core.formatting import count_of, listing, warn
from textclf_torch._core.overwriting import file_checksum
from textclf_torch.data.remote import RemotePath, as_path, is_url
from textclf_torch.data.writers import TableFormat
from textclf_torch.data.writers.safe_csv import drafting
from textclf_torch.errors import InputError
from textclf_torch.runs.prediction.output_file import OVERWRITE_ADVICE, RECORDS, OutputFile, Record
from textclf_torch.runs.saved_model import model_digest
from textclf_torch.settings.run_config import RunConfig, defaults, settings_by_name

_NOT_IN_JOB = "model", "input", "output", "overwrite", "device", "encoder"
_SAMPLE_BYTES = 1 << 16


class InputShard(NamedTuple):
    """An input file, and the output that it gets."""

    file: Path
    output: OutputFile
    format: TableFormat

    @property
    def source(self) -> str:
        return str(self.file.resolve())


class FolderInUseError(InputError):
    """Another run is writing to the same folder."""


def describe_job(config: RunConfig) -> Record:
    """Return all that decides an output besides its input: the model, and the changed settings."""
    usual, declared = defaults("predict"), settings_by_name("predict")
    changed = {
        name: value
        for name, value in config.by_name().items()
        if name not in _NOT_IN_JOB and "predict" not in declared[name].unused_by
        if value != usual[name] or (name == "text" and name in config.given)
    }
    return {"model": model_digest(config.saved.folder), "settings": json.loads(json.dumps(changed))}


class OutputFolder:
    """The folder that a job writes to. `job` comes from `describe_job`."""

    def __init__(self, path: Path, job: Record, overwrite: bool) -> None:
        self.path, self.job, self.overwrite = path, job, overwrite
        self._job_file = path / RECORDS / "job"
        self._job_bytes = json.dumps(job, sort_keys=True).encode()

    @contextmanager
    def claimed(self, rank: int) -> Iterator[None]:
        """Keep other runs out while this rank writes.

        On a disk, a lock refuses a second run. A URL has no locks, so each run also writes its job
        into the folder, and stops once it finds another job there.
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
                        f"Another run is writing to {self.path}. Wait for it to end, or choose "
                        "another `output`."
                    ) from None
                discard_drafts(scratch)
            with drafting(self._job_file, scratch) as draft:
                draft.write_bytes(self._job_bytes)
            yield
            self._require_own_job()

    def is_done(self, shard: InputShard) -> bool:
        """Tell whether the shard's output was made by this job, from the input as it is now."""
        records, wanted = shard.output.records(), self.job | _describe_input(shard.file)
        matching = [record for record in records.values() if wanted.items() <= record.items()]
        if not matching or (record := shard.output.current_record()) not in matching:
            return False
        if record["source"] != shard.source and not _has_moved(record, shard):
            return False
        # The input may have moved, or a killed run may have left a second record.
        if record["source"] != shard.source or len(records) > 1:
            for file in shard.output.add_record(record | {"source": shard.source}):
                file.unlink(missing_ok=True)
        return True

    @contextmanager
    def writing(self, shard: InputShard) -> Iterator[Path]:
        """Yield a local path to write, which becomes the shard's output on success."""
        output = shard.output
        facts = self.job | _describe_input(shard.file) | {"source": shard.source}
        earlier = output.current_record()
        is_another = earlier and earlier.get("source", shard.source) != shard.source
        if earlier and is_another and not (self.overwrite or _has_moved(earlier, shard)):
            raise InputError(
                f"{output.path} is the output of {earlier['source']}. {OVERWRITE_ADVICE}"
            )
        if not isinstance(output.hidden, RemotePath):
            discard_drafts(output.hidden)
        with output.writing(facts, self.overwrite, output.hidden) as draft:
            try:
                yield draft
            except InputError:
                # An earlier run's output would pass for this run's.
                self._require_own_job()
                if output.current_record():
                    place = output.set_aside()
                    warn(f"{output.path} was out of date, and has been moved to {place}.")
                raise
            self._require_own_job()

    def tidy(self, shards: list[InputShard]) -> None:
        """Set aside each earlier output whose rows one of these shards now writes under a new name.

        Other earlier outputs stay, since people delete shards that they have labelled. A warning
        names those that may be out of date.
        """
        current = {str(shard.output.path) for shard in shards}
        sources = {shard.source for shard in shards}
        samples = cache(lambda: _samples_of(shards))
        doubtful = []
        for output in OutputFile.all_in(self.path):
            if str(output.path) in current or not output.path.is_file():
                continue
            record = next(iter(output.records().values()), {})
            if "source" not in record:
                continue
            is_gone = record["source"] not in sources and _is_gone(record["source"], shards[0])
            is_renamed = record["source"] in sources or (
                is_gone and record.get("sample") in samples()
            )
            if is_renamed and output.current_record():
                warn(
                    f"The rows of {output.path} now go to an output of another name, so it has "
                    f"been moved to {output.set_aside()}."
                )
            elif is_renamed or is_gone or not self.job.items() <= record.items():
                doubtful.append(str(output.path))
        if doubtful:
            warn(
                f"{self.path} also holds {count_of(len(doubtful), 'earlier output')} whose input "
                f"is gone or renamed, or that another model or other settings made: "
                f"{listing(doubtful, 10)}. Delete any that you no longer want."
            )

    def _require_own_job(self) -> None:
        if self._job_file.read_bytes() != self._job_bytes:
            raise FolderInUseError(
                f"A run with another model or other settings has started to write to {self.path}, "
                "so this run stops. Choose another `output`."
            )


def _describe_input(file: Path) -> Record:
    """Return facts that change whenever the file's content does."""
    version: dict[str, Any] = {"bytes": file.stat().st_size}
    if isinstance(file, RemotePath):
        version["tag"] = file.etag() or file_checksum(file)
    else:
        version["modified_ns"] = file.stat().st_mtime_ns
    return {"input": version, "sample": _sample(file)}


def _sample(file: Path) -> str:
    """Recognise a file under another name, by its size and a checksum of its start and end."""
    size = file.stat().st_size
    with file.open("rb", buffering=0) as stream:
        start = stream.read(_SAMPLE_BYTES)
        stream.seek(max(size - _SAMPLE_BYTES, 0))
        return f"{size}-{zlib.crc32(start + stream.read()):08x}"


def _samples_of(shards: list[InputShard]) -> set[str]:
    samples = set()
    for shard in shards:
        with suppress(OSError):  # Labelling reports a shard that cannot be read.
            samples.add(_sample(shard.file))
    return samples


def _has_moved(record: Record, shard: InputShard) -> bool:
    """Tell whether a record's input has left its place, and is now this shard's file."""
    return record.get("sample") == _sample(shard.file) and _is_gone(record["source"], shard)


def _is_gone(source: str, shard: InputShard) -> bool:
    """Tell whether an earlier input no longer exists. Only the shard's own server is asked."""
    if is_url(source) and source.split("/")[:3] != shard.source.split("/")[:3]:
        return False
    return not as_path(source).exists()
