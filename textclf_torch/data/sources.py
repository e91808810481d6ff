"""Finding files, and opening them as text."""

import codecs
import glob
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from textclf_torch.errors import InputError

PathLike = str | os.PathLike[str]

SAMPLE_PATH = Path(__file__).parent / "sample" / "support_messages.csv"
STDIN = Path("-")


def find_files(path: PathLike) -> list[Path]:
    """Return the file or folder at `path` or, failing that, a glob's matches in name order."""
    name = os.path.expanduser(path)
    if not name:
        raise InputError("A path is empty. Give a file, a folder or a pattern such as part-*.csv.")
    if name == "-" or os.path.exists(name):
        return [Path(name)]
    # The second reading is for a folder such as "data [old]", whose brackets are not a pattern.
    for pattern in (name, name.replace("[", "[[]")):
        if matches := sorted(glob.glob(pattern, recursive=True)):
            return [Path(match) for match in matches if not os.path.isdir(match)] or [
                Path(match) for match in matches
            ]
    place = "" if os.path.isabs(name) else f" (looked from {Path.cwd()})"
    raise InputError(f"No file or folder matches {name}{place}. Check the path.")


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a file, a .gz file or standard input, with line ends as they are and no BOM."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        if path == STDIN:
            wrapper = io.TextIOWrapper(sys.stdin.buffer, encoding=codec, newline="")
            try:
                yield wrapper
            finally:
                wrapper.detach()
        else:
            opener = gzip.open if path.suffix.lower() == ".gz" else open
            with opener(path, "rt", encoding=codec, newline="") as stream:
                yield stream
    except UnicodeError as error:
        name = "Standard input" if path == STDIN else path
        raise InputError(
            f"{name} is not {encoding} text ({getattr(error, 'reason', error)}). Name its "
            "encoding with data.encoding=, such as cp1252 (Excel on Windows), latin-1, utf-16 or "
            "gb18030, or save it as UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception, kind: str = "") -> InputError:
    """Word the failure of the system, or of a format's library, to read a file."""
    reason = str(getattr(error, "strerror", None) or error).rstrip(".")
    return InputError(
        f"Cannot read {path}{kind and ' as ' + kind}: {reason}. "
        "Check that it is complete, readable and of the kind that its name says."
    )
