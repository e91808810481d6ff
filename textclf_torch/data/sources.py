"""Find the files that a path, folder, glob pattern or URL stands for.

A shard is one of several files that together hold a data set's rows. A side file lies beside the
shards and holds no rows, as a README, a list of checksums or Spark's _SUCCESS marker does.
"""

import codecs
import glob
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, cast
from urllib.parse import unquote

from textclf_torch._core.formatting import listing, warn
from textclf_torch.data.open_files import (
    READ_ERRORS,
    STDIN,
    format_suffix,
    open_binary,
    split_compression,
)
from textclf_torch.data.readers.arrow import TableInMemory
from textclf_torch.data.readers.formats import is_table_suffix
from textclf_torch.data.remote import RemotePath, as_path, fixed_part, is_url
from textclf_torch.errors import InputError
from textclf_torch.settings.declaration import is_in_memory

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

#: A CSV of 1,100 support messages in six classes, model-written and model-labelled.
SAMPLE_PATH = Path(__file__).parent / "sample" / "support_messages.csv"

# Spark and Hadoop write part-00000, and Hive writes 000000_0, often with no suffix.
_SHARD_NAME = re.compile(r"part-([mr]-)?\d{5}.*|\d{6}_\d+(_copy_\d+)?")
# Spark and desktop file managers always leave these files, so they are skipped without a warning.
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
# An empty file may take this many bytes, for a byte-order mark or its compression's header.
_MAX_EMPTY_BYTES = 256
_MAX_LINE_BYTES = 1 << 26


def name_of(path: Paths) -> str:
    """Return a path, or the first few of a list of paths, as text for a message."""
    if isinstance(path, str | os.PathLike | RemotePath):
        return str(path)
    return listing(list(map(str, path)), 3)


def portable_order(path: object) -> str:
    """Return a key that sorts paths alike on every system, so that rows come in the same order."""
    return str(path).replace(os.sep, "/")


def find_files(path: Paths) -> list[Path]:
    """Return the files and folders to read for a path, a glob pattern, a URL or a list of these.

    A folder of shards is replaced by its shards. Any other folder, such as one with a subfolder for
    each class, is returned as it is. An empty file among other files is skipped with a warning.
    """
    files = []
    for match in find_paths(path):
        shards = _shards_in(match) if match != STDIN and match.is_dir() else None
        files += shards or [match]
    empty = dict.fromkeys(filter(is_empty, files)) if len(files) > 1 else {}
    if not empty or len(empty) == len(files):
        return files
    warn(f"Skipped these empty files: {listing([str(file.resolve()) for file in empty], 10)}.")
    return [file for file in files if file not in empty]


def find_paths(path: Paths) -> list[Path]:
    """Return the file or folder at each path. A path that does not exist is expanded as a glob.

    Unlike `find_files`, this does not look inside folders. Raises InputError if nothing matches.
    """
    if isinstance(path, TableInMemory):
        return [cast(Path, path)]
    if is_in_memory(path):
        raise InputError(
            f"The run read {path}, and a run does not save a table that was passed in memory. "
            "Pass the table again."
        )
    if isinstance(path, RemotePath) or is_url(path):
        return _find_at_url(path if isinstance(path, RemotePath) else as_path(str(path)))
    if not isinstance(path, str | os.PathLike):
        return [match for item in path or [""] for match in find_paths(item)]
    name = os.path.expanduser(path)
    if not name:
        raise InputError("A path is empty. Give a file, a folder or a pattern such as part-*.csv.")
    if name == "-" or os.path.exists(name):
        return [Path(name)]
    # The second pattern is for a folder such as "data [old]", whose brackets are literal.
    for pattern in (name, name.replace("[", "[[]")):
        if matches := list(
            map(Path, sorted(glob.glob(pattern, recursive=True), key=portable_order))
        ):
            return _data_among(matches, name)
    place = "" if os.path.isabs(name) else f" (looked from {Path.cwd()})"
    raise InputError(f"No file or folder matches {name}{place}. Check the path.")


def _data_among(matches: list[Path], pattern: str) -> list[Path]:
    """Return the files among a glob's matches, without side files such as a README.

    If the glob matches only folders, return those.
    """
    if not (files := [match for match in matches if not match.is_dir()]):
        return matches
    entered = {parent for match in matches for parent in match.parents}.union(files)
    if skipped := [str(match) for match in matches if match not in entered]:
        warn(
            f"{pattern} also matches folders, which are skipped: {listing(skipped, 10)}. To read "
            "their files too, give the folder above them, or use ** in the pattern."
        )
    return without_side_files(files, Path(fixed_part(pattern)))


def _find_at_url(path: Any) -> list[Path]:
    if not isinstance(path, RemotePath):
        return find_paths(path)
    if matches := path.matches():
        return without_side_files(list[Any](matches), cast(Path, path.fixed_folder()))
    if not path.exists():
        raise InputError(f"No file matches {path}. Check the URL, and your access to it.")
    return list[Any]([path])


def _shards_in(folder: Path) -> list[Path] | None:
    """Return the shards below a folder, or None if the folder is not a sharded data set.

    It is not one if it has any file that is neither a table nor a side file, such as a .txt
    document.
    """
    if is_saved_dataset(folder):
        return None
    files = []
    for file in walk(folder):
        if not _is_shard(file) and not is_side_file(_below(folder, file)):
            return None
        files.append(file)
    if all(is_side_file(_below(folder, file)) for file in files):
        return None
    shards = without_side_files(sorted(files, key=portable_order), folder)
    if names_several_splits(str(_below(folder, shard)) for shard in shards):
        raise InputError(
            f"{folder} holds several splits of a data set, such as train and test, which must not "
            f"be mixed. Name the files of one split, such as {shards[0]}, or give a pattern."
        )
    return shards


def walk(folder: Path) -> Iterator[Path]:
    """Yield all files below a folder, except hidden ones.

    Symbolic links are followed, but no folder is entered twice.
    """
    if isinstance(folder, RemotePath):
        yield from folder.files_below()
        return
    pending = deque([folder])
    entered = set()
    while pending:
        current = pending.popleft()
        if (resolved := current.resolve()) in entered:
            continue
        entered.add(resolved)
        try:
            entries = sorted(
                (entry for entry in current.iterdir() if entry.name[0] != "."), key=portable_order
            )
        except OSError as error:
            raise InputError(
                f"Cannot list the folder {current}: {error.strerror}. Check its permissions."
            ) from None
        for entry in entries:
            if not entry.is_dir():
                yield entry
            elif entry.is_symlink():  # Follow links last, so that a folder has its real name.
                pending.append(entry)
            else:
                pending.appendleft(entry)


def is_side_file(relative: PurePath) -> bool:
    """Tell whether a file only accompanies a data set, as a README or a list of checksums does.

    `relative` is the file's path from the data set's folder.
    """
    if _MARKER.fullmatch(relative.name) or _SIDE_FILE.fullmatch(relative.name):
        return True
    return any(part.lower() in _SIDE_FOLDERS for part in relative.parent.parts)


def without_side_files(files: list[Path], folder: Path) -> list[Path]:
    """Drop the READMEs, checksums and other side files from `files`, and name them in a warning.

    `folder` is the data set's folder. If all the files are side files, they are all kept.
    """
    skipped = {file: name for file in files if is_side_file(name := _below(folder, file))}
    if len(skipped) == len(files):
        return files
    if not all(_MARKER.fullmatch(file.name) for file in skipped):
        names = listing([name.as_posix() for name in skipped.values()], 10)
        warn(
            f"{folder.resolve()}: skipped {names}, since files with such names usually describe a "
            "data set and hold none of its rows. To read such a file, give its own path."
        )
    return [file for file in files if file not in skipped]


def is_empty(file: Path) -> bool:
    """Tell whether a file holds only white space, after any decompression.

    A zero-byte file with a suffix such as .gz counts as damaged, and not as empty.
    """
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
        # A single object with no string value is a JSON document, such as {"train": [...]}.
        return any(isinstance(value, str) for value in _json_object(first).values())
    return False


def _json_object(line: bytes) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(line), dict):
            return value
    return {}


def names_several_splits(names: Iterable[str]) -> bool:
    """Tell whether the file names mention different splits, as train.csv and test.csv do."""
    words = (_SPLITS.intersection(re.split(r"[\W_\d]", name.lower())) for name in names)
    return len({frozenset(splits) for splits in words if splits}) > 1


def partition_values(file: Path) -> dict[str, str | None]:
    """Return the Hive-style partition columns in a file's path, with their values.

    For example, year=2024/label=spam/part-0.parquet gives {"year": "2024", "label": "spam"}.
    """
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
    if is_table_suffix(suffix := format_suffix(file)) or is_numbered_part(file):
        return True
    return not suffix and file.is_file() and holds_json_lines(file)


def _below(folder: Path, file: Path) -> PurePath:
    return PurePath(str(file)).relative_to(str(folder))
