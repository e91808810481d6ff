"""Infer how a file writes its labels, and parse its label cells accordingly.

A cell may hold one label, a list of labels or a 0/1 vector, and labels may also be spread over
several columns. The answer is a `LabelForm`, which is inferred once from the first rows.
"""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import shorten, warn
from textclf_torch._core.label_cells import (
    CellError,
    Chosen,
    Unquoted,
    are_vectors,
    bits,
    split_labels,
    unpack,
)
from textclf_torch._core.levels import SEPARATOR, split_path
from textclf_torch.data.cells import BOOLEANS, as_label, as_strings, as_text
from textclf_torch.data.corpus import LabelForm
from textclf_torch.data.readers.request import Chunk
from textclf_torch.settings.data import ReadOptions

# Columns of names are levels if this share of the rows fill them all, and at most this share of the
# names occur in more than one column, as "other" might.
_FULL_ROWS, _SHARED_NAMES = 0.95, 0.2
# In 0/1 label columns, a row of -1 has not been labelled, as in Jigsaw's test sets.
_UNSCORED = -1
_FLAGS = {
    **BOOLEANS,
    **dict.fromkeys(("1", "1.0", "1,0", "yes", "ja", "oui", "sí", "sì", "sim"), 1),
    **dict.fromkeys(("0", "0.0", "0,0", "no", "nein", "nee", "non", "não", ""), 0),
    **dict.fromkeys(("-1", "-1.0"), _UNSCORED),
}
# A spreadsheet's errors, such as #N/A, in the commonest languages. Those in the group `word`, such
# as #NV, have no punctuation, and so could also be hashtags.
_ERROR_CELL = re.compile(
    r"#(?:(?P<word>NV|BRAK|SAKNAS|YOK|HIÁNYZIK|NENÍ_K_DISPOZICI|ПОЛЕ)|N/[ABD]|N\.D\.?|I/T|Н/Д"
    r"|[¡¿]?(?:DIV/0|DEEL/0|ДЕЛ/0|VALUE|VALEUR|VALORE?|WERT|WAARDE|ЗНАЧ|REF|RIF|BEZUG|VERW|ССЫЛКА"
    r"|NAME|NAAM|NOME?|NOMBRE|ИМЯ|NUM|NÚM|ZAHL|GETAL|ЧИСЛО|NULL?|NULO|SPILL|CALC|ERROR|PUUTTUU)[!?])"
)


class Missing(Enum):
    """The placeholders that `labels_of` returns for a blank cell and for a spreadsheet error."""

    BLANK = "blank"
    ERROR = "error"


class SeveralLabelsError(CellError):
    """A row has several labels in data that was read as single-label."""


def find_form(
    file: Path,
    cells: list[Any],
    options: ReadOptions,
    like: LabelForm | None = None,
    *,
    confirm_lists: bool = True,
) -> LabelForm:
    """Infer how one column writes its labels, from some of its `cells`.

    Explicit `options` decide first, then `like`, which is the training file's form, and then the
    cells. With `confirm_lists`, a warning asks the user to confirm that text such as "[a, b]" is a
    list.
    """
    classes = like.classes if like else ()
    multilabel = True if options.asks_for_multilabel else options.multilabel
    if like is not None and multilabel is None:
        multilabel = like.multilabel
    if like is not None and like.width is not None:
        return like._replace(multilabel=bool(multilabel))
    cells = list(dict.fromkeys(cells)) if set(map(type, cells)) == {str} else cells
    cells = [cell for cell in cells if cell == cell and cell is not None and str(cell).strip()]
    cells = [cell for cell in cells if not (isinstance(cell, str) and _ERROR_CELL.fullmatch(cell))]
    rows = [_items(cell, options.label_separator) for cell in cells]
    lists = [row for row in rows if row and not isinstance(row, Chosen)]
    vectors = options.label_vectors
    if vectors is None:
        vectors = are_vectors(lists)
        if None in rows:
            vectors = bool(vectors) and 2 * len(lists) > len(rows)
    # None means that every list is [0, 1] or [1, 0], which could be vectors or label ids. Vectors
    # of length 2 give only the classes 0 and 1, so they cannot suit a model with other classes.
    if vectors is None and set(classes) <= {"0", "1"}:
        vectors = True
        warn(
            f"{file}: cells such as {shorten(str(cells[0]))} are read as 0/1 vectors. Set "
            "`label_vectors=True` to confirm this, or `label_vectors=False` if they list label ids."
        )
    width = max(map(len, lists), default=1) if vectors else 0
    if multilabel is None:
        multilabel = bool(width) or _has_lists(file, cells, rows, confirm_lists)
    return LabelForm(multilabel, width, classes)


def form_of_columns(chunk: Chunk, options: ReadOptions, like: LabelForm | None) -> LabelForm:
    """Infer the form of labels that are in several columns.

    The columns hold 0/1 flags, or a tag each, or the parts of one class's name such as
    "billing/refund", or the levels of a path.
    """
    classes = like.classes if like else ()
    separator = options.level_separator or (like.level_separator if like else None)
    may_be_levels = like is None and options.multilabel is None and not options.label_separator
    if separator or (may_be_levels and _hold_levels(chunk, options)):
        return LabelForm(False, 0, classes, named=True, level_separator=separator or SEPARATOR)
    if options.multilabel is False or (like and not like.multilabel):
        return LabelForm(False, 0, classes, named=True)
    named = like.named if like and like.width is not None else _hold_names(chunk, options)
    if not (named or classes):
        classes = tuple(dict.fromkeys(map(as_label, options.label_columns)))
    return LabelForm(True, 0, classes, named=named)


def _hold_levels(chunk: Chunk, options: ReadOptions) -> bool:
    """Tell whether several label columns are levels, such as a topic and a subtopic.

    Nearly every labelled row then has a name in each column, and each column has names of its own.
    Columns of tags have gaps, and draw on the same names.
    """
    rows = [row for row in _label_rows(chunk, options) if any(row)]
    if not rows or not _hold_names(chunk, options) or sum(map(all, rows)) < _FULL_ROWS * len(rows):
        return False
    columns = Counter(name for cells in zip(*rows, strict=True) for name in set(cells) - {""})
    return sum(count > 1 for count in columns.values()) <= _SHARED_NAMES * len(columns)


def _path_of(names: Sequence[str], separator: str) -> str:
    """Join the names of a row's levels, of which only the last ones may be blank."""
    given = list(takewhile(bool, names))
    if any(names[len(given) :]):
        raise CellError(
            f'The label "{shorten(separator.join(names))}" has a level with no name above one that '
            "has a name. Fill in every level down to the last."
        )
    if split := [name for name in given if len(split_path(name, separator)) > 1]:
        raise CellError(
            f'The name "{shorten(split[0])}" contains "{separator.strip()}", which separates the '
            "levels of a label. Choose another `level_separator`, or rename the label."
        )
    return separator.join(given)


def _hold_names(chunk: Chunk, options: ReadOptions) -> bool:
    """Tell whether several label columns hold the names of tags, and not 0 and 1."""
    rows = [list(filter(None, row)) for row in _label_rows(chunk, options)]
    cells = [cell.lower() for row in rows for cell in row]
    words = [cell for cell in cells if cell not in _FLAGS and any(map(str.isalpha, cell))]
    # A row rarely has the same tag twice, but it often repeats a mark such as y, or a rating.
    repeating = sum(len(set(row)) < len(row) for row in rows)
    return 2 * len(words) > len(cells) and len(set(words)) > 2 and 10 * repeating < len(rows)


def _label_rows(chunk: Chunk, options: ReadOptions) -> list[tuple[str, ...]]:
    return list(zip(*(map(as_label, chunk[name]) for name in options.label_columns), strict=True))


def _has_lists(file: Path, cells: list[Any], rows: list[Any], confirm: bool) -> bool:
    """Tell whether any cell is a list of labels. `rows` holds the cells as parsed by `_items`."""
    if any(isinstance(cell, list) for cell in cells):
        return True
    lists = [(cell, row) for cell, row in zip(cells, rows, strict=True) if row is not None]
    if any(isinstance(row, Chosen) for row in rows):
        return any(len(row) != 1 and str(cell) != "{}" for cell, row in lists)
    mixed = None in rows
    for cell, row in lists:
        # A cell such as [spam] may be a label whose name has brackets. We assume so if they enclose
        # one unquoted word, or if other cells have no brackets.
        word = len(row) == 1 and not str(row[0]).isdigit()
        if not isinstance(row, Unquoted) or not (word or mixed):
            if confirm:
                warn(
                    f"{file}: cells such as {shorten(cell)} are read as lists of labels. Set "
                    "`multilabel=True` to confirm this, or `multilabel=False` if each is one label."
                )
            return True
    return False


def _items(cell: Any, separator: str | None) -> list[Any] | None:
    """Parse a cell that holds a list or separated labels into items. A plain label gives None."""
    items = unpack(cell, separator)
    return split_labels(as_text(cell), separator) if items is None and separator else items


def labels_of(chunk: Chunk, options: ReadOptions, form: LabelForm) -> list[Any]:
    """Return each row's label, or its list of labels in multilabel data.

    A row that has no label gets "", or `Missing.ERROR` if its cell holds a spreadsheet error such
    as #N/A. In multilabel data, a row gets [] if it states that no label applies, as [0, 0, 0]
    does. It gets `Missing.BLANK` if it is merely empty, since that could also mean that nobody has
    labelled it.
    """
    if len(options.label_columns) > 1 and not form.named:
        return _read_flag_columns(chunk, options.label_columns)
    columns = [chunk[name] for name in options.label_columns]
    errors = {row for cells in columns for row in _rows_with_errors(cells, form.classes)}
    if len(columns) > 1:
        labels = _read_name_columns(chunk, options, form)
    else:
        cells = columns[0]
        if errors:
            cells = ["" if row in errors else cell for row, cell in enumerate(cells)]
        labels = read_cells(cells, options, form)
        if separator := form.level_separator:
            paths = {
                label: _path_of(split_path(label, separator), separator) for label in set(labels)
            }
            labels = [paths[label] for label in labels]
    if form.multilabel:
        pairs = zip(labels, columns[0], strict=True)
        labels = [row if row or _has_zeros(cell) else Missing.BLANK for row, cell in pairs]
    for row in errors:
        labels[row] = Missing.ERROR
    return labels


def _rows_with_errors(cells: list[Any], classes: Sequence[str]) -> list[int]:
    """Return the indices of the cells that hold a spreadsheet error such as #N/A.

    An error that looks like a hashtag, such as German Excel's #NV, counts as a real label if any
    other label starts with #.
    """
    texts = {cell for cell in cells if isinstance(cell, str) and "#" in cell}
    matches = {text: _ERROR_CELL.fullmatch(text.strip()) for text in texts}
    if not any(matches.values()):
        return []
    others = (*classes, *(text for text, match in matches.items() if not match))
    has_hashtags = any(label.startswith("#") for label in others)
    errors = {
        text
        for text, match in matches.items()
        if match and match[0] not in classes and not (match["word"] and has_hashtags)
    }
    return [row for row, cell in enumerate(cells) if isinstance(cell, str) and cell in errors]


def _has_zeros(cell: Any) -> bool:
    """Tell whether a cell has explicit zeros, as [0, 0] and {"a": 0} do, and is not just empty."""
    return any(zero in str(cell).lower() for zero in ("0", "false"))


def _read_name_columns(chunk: Chunk, options: ReadOptions, form: LabelForm) -> list[Any]:
    rows = _label_rows(chunk, options)
    separator = options.label_separator
    if form.level_separator:
        paths = {row: _path_of(row, form.level_separator) for row in set(rows)}
        return [paths[row] for row in rows]
    if not form.multilabel:
        return ["/".join(row).rstrip("/") for row in rows]
    tags = (split_labels(separator.join(row), separator) if separator else row for row in rows)
    return [list(dict.fromkeys(filter(None, map(str.strip, row)))) for row in tags]


def read_cells(cells: list[Any], options: ReadOptions, form: LabelForm) -> list[Any]:
    """Parse one column's cells in the given form, into a label or a list of labels for each row."""
    kinds = set(map(type, cells))
    if not kinds & {list, dict} and kinds not in ({str}, {int}):
        cells = as_strings(cells)
    if form.multilabel:
        args = form.width, options.label_separator, options.label_vectors
        return [list((_cached_labels if isinstance(c, str) else _labels)(c, *args)) for c in cells]
    if kinds & {list, dict}:
        return [_one_label(cell, options, form) for cell in cells]
    # Each distinct label is cleaned once, and its rows share one string.
    cleaned = {cell: _one_label(cell, options, form) for cell in set(cells)}
    return list(map(cleaned.__getitem__, cells))


def _one_label(cell: Any, options: ReadOptions, form: LabelForm) -> str:
    if isinstance(cell, str) and not form.width:
        items = unpack(cell)
        forced = options.multilabel is False
        if items is None or isinstance(items, Unquoted) or (forced and type(items) is list):
            return as_label(cell)
    labels = _labels(cell, form.width, None, options.label_vectors)
    if len(labels) > 1:
        raise SeveralLabelsError(
            f"A row has several labels, {shorten(str(cell))}, where one was expected. For lists "
            "of labels, set `multilabel=True` in training and in testing."
        )
    return labels[0] if labels else ""


def _labels(cell: Any, width: int | None, separator: str | None, vectors: bool | None) -> list[str]:
    items = _items(cell, separator)
    items = [cell] if items is None else items
    if width and any(map(as_label, items)):
        if (flags := bits(items)) is None or len(flags) != width:
            raise CellError(
                f"The labels are read as vectors of {width} zeros and ones, which "
                f"{shorten(str(cell))} is not. If cells list label ids, set `label_vectors=False`."
            )
        return [str(position) for position, flag in enumerate(flags) if flag]
    labels = list(dict.fromkeys(filter(None, map(as_label, items))))
    if len(labels) < len(items) and vectors is None and bits(items):
        raise CellError(
            f"{shorten(str(cell))} looks like a 0/1 vector, but the other rows list their labels. "
            "Write all rows in the same way, or set `label_vectors=False` if it lists label ids."
        )
    return labels


_cached_labels = lru_cache(maxsize=4096)(_labels)


def _read_flag_columns(chunk: Chunk, columns: Sequence[str]) -> list[Any]:
    """Read 0/1 label columns: a row's labels are the names of the columns in which it has a 1.

    A row with -1 in every column is unlabelled, and gets "".
    """
    names = list(dict.fromkeys(columns))
    table = []
    blank_rows = set(range(len(chunk[names[0]])))
    has_zeros = False
    for name in names:
        cells = as_strings(chunk[name])
        flags = {cell: _FLAGS.get(cell.strip().lower()) for cell in dict.fromkeys(cells)}
        if bad := [cell for cell, flag in flags.items() if flag is None]:
            raise CellError(
                f'The column "{name}" holds "{shorten(bad[0])}". When `label` lists several '
                "columns, they must be columns of 0 and 1, or columns that hold only the names of "
                "tags. To join their values into one class, such as a/b, set `multilabel=False`. "
                "If each column counts the votes for a class, set `votes=True`."
            )
        table.append([flags[cell] for cell in cells])
        blank_rows = {row for row in blank_rows if not cells[row].strip()}
        has_zeros |= any(flag == 0 and cell.strip() for cell, flag in flags.items())
    labels = list(map(as_label, names))
    rows = list(zip(*table, strict=True))
    for row in set(rows):
        if _UNSCORED in row and len(set(row)) > 1:
            raise CellError(
                f'The column "{names[row.index(_UNSCORED)]}" holds "-1" in a row that has 0 or 1 '
                "in other label columns. Write 0 if the label does not apply, or -1 in every label "
                "column to skip the row."
            )
    chosen: list[Any] = [
        "" if _UNSCORED in row else [name for name, flag in zip(labels, row, strict=True) if flag]
        for row in rows
    ]
    # If the table writes 0 for "no", a blank row may be unlabelled. If it leaves every "no" blank,
    # then a blank row just has none of the labels.
    if has_zeros:
        for position in blank_rows:
            chosen[position] = Missing.BLANK
    return chosen
