"""A folder for each class, and a file for each text."""

from collections.abc import Iterator
from pathlib import Path

from textclf_torch.data import limits
from textclf_torch.data.columns import Chunk, Request, batched
from textclf_torch.data.options import ReadOptions
from textclf_torch.data.sources import open_text, unreadable
from textclf_torch.errors import InputError
from textclf_torch.phrasing import count_of, listing, warn

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_DOCUMENT_SUFFIXES = {".pdf", ".doc", ".docx", ".odt", ".pptx", ".png", ".jpg", ".jpeg", ".zip"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"}


def read_folder(path: Path, options: ReadOptions, request: Request) -> Iterator[Chunk]:
    """Yield the columns text, label (the first folder below `path`) and file."""
    entries = _classes(path) if request.labels else _entries(path)
    for files in batched(_walk(entries), request.chunk_rows):
        names = [file.relative_to(path) for file in files]
        available = {
            "text": [_read(path, file, options.encoding) for file in files],
            "label": [name.parts[0] for name in names],
            "file": [name.as_posix() for name in names],
        }
        yield request.from_unnamed(path, available)


def _entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise unreadable(folder, error) from None
    return [e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_FILES]


def _walk(entries: list[Path]) -> Iterator[Path]:
    for entry in entries:
        if entry.is_dir():
            yield from _walk(_entries(entry))
        else:
            yield entry


def _classes(path: Path) -> list[Path]:
    entries = _entries(path)
    classes = [entry for entry in entries if entry.is_dir()]
    if not classes:
        suffix = next((e.suffix for e in entries if e.suffix.lower() in _TABLE_SUFFIXES), ".csv")
        raise InputError(
            f"{path} has no folders in it. Give a folder that holds one folder for each class, "
            f"one file, or a pattern such as {path / f'*{suffix}'}."
        )
    if {"train", "test"} <= {folder.name.lower() for folder in classes}:
        raise InputError(
            f"{path} holds train and test folders, which are not classes. "
            f"Try data.train={path / 'train'} data.test={path / 'test'}."
        )
    if loose := [entry.name for entry in entries if not entry.is_dir()]:
        warn(
            f"{path}: skipped {count_of(len(loose), 'file')} outside the class folders "
            f"({listing(loose, 3)})."
        )
    if empty := [folder.name for folder in classes if not _entries(folder)]:
        warn(f"{path}: these class folders are empty: {listing(empty)}.")
    return classes


def _read(root: Path, file: Path, encoding: str) -> str:
    if suffixes := _TABLE_SUFFIXES.intersection(map(str.lower, file.suffixes[-2:])):
        raise InputError(
            f"Each file in the folder {root} is read as one text, but {file.name} is a table. "
            f"To read tables, give a pattern such as {file.parent}/*{suffixes.pop()}*."
        )
    if file.suffix.lower() in _DOCUMENT_SUFFIXES:
        raise InputError(f"{file} is not plain text. Save its text as a .txt file, or move it.")
    with open_text(file, encoding) as stream:
        return stream.read(limits.MAX_TEXT_CHARACTERS + 1)
