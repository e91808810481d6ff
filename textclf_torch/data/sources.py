"""Find files, and open them as text."""

import codecs
import glob
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TextIO, cast

from textclf_torch._core.formatting import listing, warn
from textclf_torch.data.compression import READ_ERRORS, open_binary
from textclf_torch.data.remote import RemotePath, as_path, fixed_part, is_url
from textclf_torch.data.shard_folders import is_empty, shards_in, without_side_files
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

#: A CSV of 300 support messages in six classes, model-written and model-labelled.
SAMPLE_PATH = Path(__file__).parent / "sample" / "support_messages.csv"
STDIN = Path("-")


def name_of(path: Paths) -> str:
    is_one = isinstance(path, str | os.PathLike | RemotePath)
    return str(path) if is_one else listing(list(map(str, cast(Sequence[Any], path))), 3)


def find_files(path: Paths) -> list[Path]:
    """Return what there is to read at each path or pattern.

    A folder of shards gives its shards, and any other folder is returned as it is. An empty file
    among others is skipped with a warning.
    """
    files = []
    for found in find_paths(path):
        shards = shards_in(found) if found != STDIN and found.is_dir() else None
        files += shards or [found]
    empty = dict.fromkeys(filter(is_empty, files)) if len(files) > 1 else {}
    if not empty or len(empty) == len(files):
        return files
    warn(f"Skipped these empty files: {listing([str(file.resolve()) for file in empty], 10)}.")
    return [file for file in files if file not in empty]


def find_paths(path: Paths) -> list[Path]:
    """Return the file or folder at each path, or else the sorted matches of the path as a glob."""
    if isinstance(path, RemotePath) or is_url(path):
        return _find_at_url(path if isinstance(path, RemotePath) else as_path(str(path)))
    if not isinstance(path, str | os.PathLike):
        return [found for item in path or [""] for found in find_paths(item)]
    name = os.path.expanduser(path)
    if not name:
        raise InputError("A path is empty. Give a file, a folder or a pattern such as part-*.csv.")
    if name == "-" or os.path.exists(name):
        return [Path(name)]
    # The second pattern is for a folder such as "data [old]", whose brackets are literal.
    for pattern in (name, name.replace("[", "[[]")):
        if matches := list(map(Path, sorted(glob.glob(pattern, recursive=True)))):
            return _data_among(matches, name)
    place = "" if os.path.isabs(name) else f" (looked from {Path.cwd()})"
    raise InputError(f"No file or folder matches {name}{place}. Check the path.")


def _data_among(matches: list[Path], pattern: str) -> list[Path]:
    """Return the files that a pattern matches, without side files, or else its folders."""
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


@contextmanager
def open_text(
    path: Path, options: ReadOptions, *, newline: str = "", alone: bool = True
) -> Iterator[TextIO]:
    """Open standard input, or a file that may be compressed. Line ends are kept, but no BOM.

    Pass `alone=False` for a folder's files, so that an error does not suggest another `encoding`.
    """
    with (
        explaining_errors(path, options, alone),
        _open_decoded(path, options.encoding, options.encoding_errors, newline) as stream,
    ):
        yield stream


@contextmanager
def explaining_errors(path: Path, options: ReadOptions, alone: bool = True) -> Iterator[None]:
    """Turn an error in reading or decoding a text file into an InputError."""
    try:
        yield
    except UnicodeError as error:
        name, encoding = "Standard input" if path == STDIN else path, options.encoding
        fix = f"Save this file as {encoding}, since `encoding` applies to every file in the folder."
        if alone:
            fix = (
                f"Save it as {encoding} or, if all the files given share another encoding, name it "
                "with `encoding=`, such as cp1252 (Excel on Windows), latin-1, utf-16 or gb18030."
            )
        raise InputError(
            f"{name} is not {encoding} text ({_bad_line(path, encoding)}"
            f"{getattr(error, 'reason', error)}). {fix} To read stray bytes as a placeholder, set "
            '`encoding_errors="replace"`.'
        ) from None
    except READ_ERRORS as error:
        raise unreadable(path, error) from None


@contextmanager
def _open_decoded(path: Path, encoding: str, errors: str, newline: str = "") -> Iterator[TextIO]:
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    if path == STDIN:
        wrapper = io.TextIOWrapper(sys.stdin.buffer, codec, errors, newline)
        try:
            yield wrapper
        finally:
            wrapper.detach()
    else:
        with open_binary(path) as file, io.TextIOWrapper(file, codec, errors, newline) as stream:
            yield stream


def _bad_line(path: Path, encoding: str) -> str:
    """Name the first undecodable line, where two error handlers differ. A pipe cannot be reread."""
    if path != STDIN and path.is_file():
        with (
            suppress(UnicodeError, *READ_ERRORS),
            _open_decoded(path, encoding, "replace") as replaced,
            _open_decoded(path, encoding, "backslashreplace") as escaped,
        ):
            for number, (one, other) in enumerate(zip(replaced, escaped, strict=False), 1):
                if one != other:
                    return f"line {number:,}: "
    return ""


@contextmanager
def open_lines(path: Path, options: ReadOptions, *, alone: bool = True) -> Iterator[Iterator[str]]:
    """Yield a file's lines. A lone \\r ends a line only in a file that has no \\n."""
    with open_text(path, options, newline="\n", alone=alone) as stream:
        first = stream.readline()
        head = [first] if first.endswith("\n") else io.StringIO(first, newline="")
        yield without_boms(chain(head, stream))


def without_boms(lines: Iterable[str]) -> Iterator[str]:
    """Drop the byte-order marks that concatenating files leaves at the start of lines."""
    return map(str.removeprefix, lines, repeat("\ufeff"))


def unreadable(path: Path, error: Exception, kind: str = "") -> InputError:
    """Return the InputError for a file that the system or a format's library failed to read."""
    reason = str(getattr(error, "strerror", None) or error).rstrip(".")
    return InputError(
        f"Cannot read {path}{kind and ' as ' + kind}: {reason}. "
        "Check that it is complete, readable and of the kind that its name says."
    )
