"""Give short names to the user's data set, files and rows, so reports show no full paths."""

import re
from pathlib import Path

from textclf_torch._core.formatting import listing
from textclf_torch.data import Corpus
from textclf_torch.evaluation.formatting import file_name
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.declaration import is_in_memory

_TABLE_IN_MEMORY = "a table in memory"


def data_set_name(data: DataSettings) -> str:
    """Name a run's data for the title of its report, as in "tickets.csv" or "trec/train.csv"."""
    if data.newsgroups:
        return "20 Newsgroups"
    source = next(filter(None, [data.train, data.unlabelled, data.label_names, data.test]), None)
    if source is None:
        return "the bundled sample"
    first, *others = source if isinstance(source, list) else [source]
    if is_in_memory(first):
        return _TABLE_IN_MEMORY
    path = Path(first)
    if "://" in first:
        return file_name(first) or "a URL"
    # A name such as train.csv does not say which data set this is, but its folder's name may.
    name = f"{path.parent.name}/{path.name}" if re.match(r"train|test", path.name) else path.name
    return f"{name} and {len(others)} more" if others else name


def file_names_by_role(data: DataSettings) -> dict[str, str]:
    """Map "train", "validation" and "test" to the names of their files.

    Validation or test rows that were split off from the training rows have no entry.
    """
    if data.newsgroups:
        return dict.fromkeys(("train", "test"), data_set_name(data))
    names = {} if data.train else {"train": data_set_name(data)}
    for role, source in ("train", data.train), ("validation", data.validation), ("test", data.test):
        if not source:
            continue
        paths = source if isinstance(source, list) else [source]
        if is_in_memory(paths[0]):
            names[role] = _TABLE_IN_MEMORY
        else:
            names[role] = listing([file_name(path) for path in paths], 3)
    return names


def row_place(corpus: Corpus, row: int, test_index: int) -> str:
    """Tell the user where to find a row of `corpus`, as in "test.csv, row 12".

    The number is the one that a spreadsheet shows. An editor's differs if a cell has line breaks.
    `test_index` is the row's index among all test rows, for data that has no line numbers.
    """
    if not corpus.lines:
        return f"test row {test_index + 1}"
    name, line = file_name(corpus.files[row]), corpus.lines[row]
    return f"row {line}" if is_in_memory(name) else f"{name}, row {line}"


def path_as_typed(given: str | Path) -> str:
    """Return a path for a suggested command, relative to the current folder if it is inside."""
    path = Path(given).absolute()
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()
