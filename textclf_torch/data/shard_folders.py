"""Find the shards of a data set in a folder, and read the columns that their paths hold.

A shard is one file of a data set's rows. A side file, such as a README, a list of checksums or
Spark's _SUCCESS, lies beside the shards and holds no rows.
"""

import codecs
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePath
from urllib.parse import unquote

from textclf_torch._core.formatting import listing, warn
from textclf_torch.data.compression import (
    READ_ERRORS,
    format_suffix,
    open_binary,
    split_compression,
)
from textclf_torch.data.remote import RemotePath
from textclf_torch.errors import InputError

SHARD_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".wet"}
SHARD_SUFFIXES |= {".parquet", ".pq", ".arrow", ".feather", ".xlsx", ".xlsm"}
# Spark and Hadoop write part-00000, and Hive writes 000000_0, often with no suffix.
_SHARD_NAME = re.compile(r"part-([mr]-)?\d{5}.*|\d{6}_\d+(_copy_\d+)?")
# Every Spark job or desktop leaves these behind, so skipping them needs no warning.
_MARKER = re.compile(
    r"_success|_(common_)?metadata|_(started|committed)_.*|.*_\$folder\$|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_SIDE_FILE = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?"
    r"|((md5|sha\d+)sums?|checksums)(\.\w+)?|.*\.(md5|sha\d+|crc)"
    r"|(dataset_infos?|dataset_dict|state|_?manifest|_?metadata|_?schema)\.json",
    re.IGNORECASE,
)
_SIDE_FOLDERS = {"_temporary", "_delta_log", "_spark_metadata", "_logs", "__macosx"}
_SPLITS = {"train", "test", "dev", "val", "valid", "validation", "eval", "holdout"}
_PARTITION = re.compile(r"([^=]+)=([^=]*)")
_MISSING_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# A file with no content may still have a byte-order mark, or the header of its compression.
_MAX_EMPTY_BYTES = 256
_MAX_LINE_BYTES = 1 << 26


def shards_in(folder: Path) -> list[Path] | None:
    """Return a folder's shards, or None if it holds anything else, such as a file for each text."""
    if is_saved_dataset(folder):
        return None
    files = []
    for file in walk(folder):
        if not _is_shard(file) and not is_side_file(_below(folder, file)):
            return None
        files.append(file)
    if all(is_side_file(_below(folder, file)) for file in files):
        return None
    shards = without_side_files(sorted(files, key=str), folder)
    if names_several_splits(str(_below(folder, shard)) for shard in shards):
        raise InputError(
            f"{folder} holds several splits of a data set, such as train and test, which must not "
            f"be mixed. Name the files of one split, such as {shards[0]}, or give a pattern."
        )
    return shards


def walk(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder, apart from hidden ones. A linked folder is entered once."""
    if isinstance(folder, RemotePath):
        yield from folder.files_below()
        return
    pending, entered = deque([folder]), set()
    while pending:
        if (resolved := (current := pending.popleft()).resolve()) in entered:
            continue
        entered.add(resolved)
        try:
            entries = sorted(entry for entry in current.iterdir() if entry.name[0] != ".")
        except OSError as error:
            raise InputError(f"Cannot list {current}: {error.strerror}. Check access.") from None
        for entry in entries:
            if not entry.is_dir():
                yield entry
            elif entry.is_symlink():  # Links come last, so that a folder keeps its real name.
                pending.append(entry)
            else:
                pending.appendleft(entry)


def is_side_file(relative: PurePath) -> bool:
    """Tell whether a path, taken from the data set's folder, names a side file."""
    if _MARKER.fullmatch(relative.name) or _SIDE_FILE.fullmatch(relative.name):
        return True
    return any(part.lower() in _SIDE_FOLDERS for part in relative.parent.parts)


def without_side_files(files: list[Path], folder: Path) -> list[Path]:
    """Drop the side files, and name them in a warning. If there are no others, keep them all."""
    skipped = {file: name for file in files if is_side_file(name := _below(folder, file))}
    if len(skipped) == len(files):
        return files
    if not all(_MARKER.fullmatch(file.name) for file in skipped):
        names = listing([name.as_posix() for name in skipped.values()], 10)
        warn(f"{folder.resolve()}: skipped the side files {names}. To read one, give its path.")
    return [file for file in files if file not in skipped]


def is_empty(file: Path) -> bool:
    """Tell whether a file holds only white space. A compressed file of no bytes is damaged."""
    with suppress(*READ_ERRORS):
        if file.is_file() and (size := file.stat().st_size) <= _MAX_EMPTY_BYTES:
            if not size:
                return not split_compression(file.name)[1]
            with open_binary(file) as stream:
                content = stream.read(_MAX_EMPTY_BYTES).removeprefix(codecs.BOM_UTF8)
                return not content.strip() and not stream.read(1)
    return False


def is_saved_dataset(folder: Path) -> bool:
    """Tell whether Hugging Face's `save_to_disk` wrote a local folder."""
    if isinstance(folder, RemotePath):
        return False
    has_shards = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return has_shards or (folder / "dataset_dict.json").is_file()


def holds_json_lines(file: Path) -> bool:
    """Tell by its first lines whether a file has a JSON object on each line."""
    with suppress(*READ_ERRORS), open_binary(file) as stream:
        lines = filter(bytes.strip, iter(lambda: stream.readline(_MAX_LINE_BYTES), b""))
        if not (first := next(lines, b"")).removeprefix(codecs.BOM_UTF8).startswith(b"{"):
            return False
        # The first line may be cut short, but then the second is a whole object.
        if _json_object(next(lines, b"")):
            return True
        # A lone object without a text is a JSON document, such as {"train": [...]}.
        return any(isinstance(value, str) for value in _json_object(first).values())
    return False


def _json_object(line: bytes) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(line), dict):
            return value
    return {}


def names_several_splits(names: Iterable[str]) -> bool:
    """Tell whether some names belong to different splits, as train.csv and test.csv do."""
    words = (_SPLITS.intersection(re.split(r"[\W_\d]", name.lower())) for name in names)
    return len({frozenset(found) for found in words if found}) > 1


def partition_values(file: Path) -> dict[str, str | None]:
    """Return the columns that a shard's folders name, as in year=2024/label=spam/part-0.parquet."""
    folders = reversed(PurePath(str(file)).parent.parts)
    pairs = [
        match.groups() for match in takewhile(bool, map(_PARTITION.fullmatch, folders)) if match
    ]
    return {
        unquote(name): None if value == _MISSING_PARTITION else unquote(value)
        for name, value in reversed(pairs)
    }


def is_numbered_part(file: Path) -> bool:
    """Tell whether a file is named as Spark, Hadoop and Hive name their shards."""
    return bool(_SHARD_NAME.fullmatch(split_compression(file.name)[0].name))


def _is_shard(file: Path) -> bool:
    if (suffix := format_suffix(file)) in SHARD_SUFFIXES or is_numbered_part(file):
        return True
    return not suffix and file.is_file() and holds_json_lines(file)


def _below(folder: Path, file: Path) -> PurePath:
    return PurePath(str(file)).relative_to(str(folder))
