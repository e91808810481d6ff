"""Read a folder whose layout gives the labels.

Either it has a subfolder for each class, in which each file is one text, or it has a file for each
class, in which each line is one text.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path, PurePath

from textclf_torch._core import limits
from textclf_torch._core.formatting import count_of, listing, warn
from textclf_torch.data.open_files import (
    format_suffix,
    open_lines,
    open_text,
    split_compression,
    unreadable,
)
from textclf_torch.data.readers import mail
from textclf_torch.data.readers.delimited import starts_with_header
from textclf_torch.data.readers.formats import is_table_suffix
from textclf_torch.data.readers.plain_text import LABEL_PREFIX
from textclf_torch.data.readers.request import Chunk, ColumnRequest, batched
from textclf_torch.data.sources import (
    holds_json_lines,
    is_numbered_part,
    is_side_file,
    names_several_splits,
)
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_DOCUMENT_SUFFIXES = {".pdf", ".doc", ".docx", ".odt", ".pptx", ".png", ".jpg", ".jpeg", ".zip"}
_STRUCTURED_SUFFIXES = {".yml", ".yaml", ".arff"}


def read_folder(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Yield the columns "text", "label" and "file". The file pos/2024/a.txt has the label "pos"."""
    entries = _entries(path)
    if request.labels and not any(entry.is_dir() for entry in entries):
        yield from _read_class_files(path, entries, options, request)
        return
    entries = _class_folders(path, entries) if request.labels else entries
    rows = (
        (file, index, text)
        for file in _walk(entries)
        for index, text in enumerate(_texts_in(path, file, options))
    )
    for batch in batched(rows, request.chunk_rows):
        files, indices, texts = zip(*batch, strict=True)
        names = [file.relative_to(path) for file in files]
        available = {
            "text": list(texts),
            "label": [name.parts[0] for name in names],
            "file": [name.as_posix() for name in names],
        }
        yield request.with_origins(request.from_unnamed(path, available), indices, files)


def _entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise unreadable(folder, error) from None
    visible = (entry for entry in entries if entry.name[0] != ".")
    return [entry for entry in visible if entry.name.lower() not in _SYSTEM_FILES]


def _walk(entries: list[Path]) -> Iterator[Path]:
    for entry in entries:
        if entry.is_dir():
            yield from _walk(_entries(entry))
        else:
            yield entry


def _read_class_files(
    path: Path, entries: list[Path], options: ReadOptions, request: ColumnRequest
) -> Iterator[Chunk]:
    """Read a folder that has one file for each class, with a text on each line.

    The class is the file's stem, as in pos.txt and neg.txt. If all the stems are equal, as in
    reviews.pos and reviews.neg, it is the suffix.
    """
    files = (entry for entry in entries if not is_side_file(PurePath(entry.name)))
    names = {file: split_compression(file.name)[0] for file in files}
    suffixes = Counter(name.suffix.lower() for name in names.values())
    tables = [suffix for suffix, _ in suffixes.most_common() if is_table_suffix(suffix)]
    if tables or len(names) < 2 or suffixes.keys() & {".eml", *_DOCUMENT_SUFFIXES}:
        raise InputError(
            f"{path} has no folders in it, and its files are neither all tables nor a text file "
            "for each class. Give a folder that has a subfolder or a text file for each class, a "
            "single file, or a pattern such as "
            f"{path}/*{tables[0] if tables else '.csv'}*."
        )
    for file in names:
        _refuse_structured(file)
    by_suffix = len({name.stem for name in names.values()}) == 1
    labels = {file: name.suffix[1:] if by_suffix else name.stem for file, name in names.items()}
    if notes := [entry.name for entry in entries if entry not in names]:
        warn(f"{path}: skipped {listing(notes)}. Each remaining file is read as a class.")
    has_splits = names_several_splits(labels.values())
    for file, label in labels.items():
        is_mail = file.suffix.lower() in mail.SUFFIXES
        source = closing(mail.messages(file)) if is_mail else open_lines(file, options, alone=False)
        with source as stream:
            filled = ((row, line) for row, line in enumerate(stream) if line.strip())
            has_rows = False
            for lines in batched(filled, request.chunk_rows):
                texts = [line.rstrip("\r\n") for _, line in lines]
                if has_splits or (not has_rows and _is_table(file, texts[0], request)):
                    raise InputError(
                        f"The files in {path} look like shards or splits, not classes. "
                        f"Name the files to read, such as {file}."
                    )
                has_rows = True
                available = {"text": texts, "label": [label] * len(texts)}
                chunk = request.from_unnamed(path, available | {"file": [file.name] * len(texts)})
                yield request.with_origins(chunk, (row for row, _ in lines), [file] * len(texts))
        if not has_rows:
            warn(f"{file} is empty, so its class has no rows.")


def _is_table(file: Path, first_line: str, request: ColumnRequest) -> bool:
    """Tell whether a file has a header, fastText labels or JSON Lines, and not bare texts."""
    has_header = starts_with_header(first_line.splitlines()[0], request)
    return has_header or LABEL_PREFIX in first_line or holds_json_lines(file)


def _class_folders(path: Path, entries: list[Path]) -> list[Path]:
    """Return the subfolders that are classes, and warn of empty ones and of files outside them."""
    classes = [entry for entry in entries if entry.is_dir()]
    if {"train", "test"} <= {folder.name.lower() for folder in classes}:
        raise InputError(
            f"{path} holds train and test folders, which are not classes. "
            f"Train on {path / 'train'}, and test on {path / 'test'}."
        )
    if loose := [entry.name for entry in entries if not entry.is_dir()]:
        warn(
            f"{path}: skipped {count_of(len(loose), 'file')} outside the class folders "
            f"({listing(loose, 3)})."
        )
    if empty := [folder.name for folder in classes if not _entries(folder)]:
        warn(f"{path}: these class folders are empty: {listing(empty)}.")
    return classes


def _texts_in(root: Path, file: Path, options: ReadOptions) -> Iterable[str]:
    """Return the texts in a file below the folder `root`: its mail messages, or the whole file."""
    if file.suffix.lower() in mail.SUFFIXES:
        return mail.messages(file)
    _refuse_structured(file)
    # A table may have a second suffix, as a.csv.gz and a.csv.bak do.
    tables = [suffix.lower() for suffix in file.suffixes[-2:] if is_table_suffix(suffix)]
    if tables and file.suffix.lower() != ".txt":
        raise InputError(
            f"Each file in the folder {root} is read as one text, but {file.name} is a table. "
            f"To read tables, give a pattern such as {file.parent}/*{tables[0]}*."
        )
    if file.suffix.lower() in _DOCUMENT_SUFFIXES:
        raise InputError(f"{file} is not plain text. Save its text as a .txt file, or move it.")
    with open_text(file, options, alone=False) as stream:
        return [stream.read(limits.MAX_TEXT_CHARACTERS + 1)]


def _refuse_structured(file: Path) -> None:
    """Raise InputError for a Spark shard or a YAML or ARFF file, which are not plain text."""
    if is_numbered_part(file):
        raise InputError(
            f"{file} is a shard of a data set, but its folder also holds other kinds of file. "
            f"Give a pattern for the shards, such as {file.parent}/{file.name[:4]}*."
        )
    if (suffix := format_suffix(file)) in _STRUCTURED_SUFFIXES:
        raise InputError(
            f"{file} holds {suffix[1:].upper().replace('YML', 'YAML')}, not plain text. Put its "
            "texts and their labels in a table, such as a CSV file with the columns text and label."
        )
