"""The rows and labels of a table that count: by `where`, and by what a labelling tool recorded."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from textclf_torch._core.groups import category_of
from textclf_torch._core.label_cells import unpack
from textclf_torch.data.cells import as_text, is_blank
from textclf_torch.data.readers.request import Chunk
from textclf_torch.settings.reading import ReadOptions

# These columns mark an audit's to_label.csv, in which a blank means that a row is not labelled yet.
_OF_TO_LABEL = "alternative", "margin"
_OF_PRODIGY = "answer", "_view_id"
_STYLE = "config.choice_style"


def marker_columns(options: ReadOptions) -> tuple[str, ...]:
    return *_OF_TO_LABEL, *_OF_PRODIGY, _STYLE, f"{options.label_columns[0]}.status"


def counting_rows(chunk: Chunk, options: ReadOptions, skipped: Counter[str]) -> Chunk:
    """Return the chunk less the rows that do not count, which are added to `skipped` by reason."""
    label = options.label_columns[0]

    def keep(reason: str, flags: Iterable[bool]) -> Chunk:
        rows = [row for row, flag in enumerate(flags) if flag]
        skipped[reason] += len(chunk[label]) - len(rows)
        return _taken(chunk, rows)

    for name, wanted in options.conditions.items():
        values = {category_of(as_text(one)) for one in wanted}
        flags = [category_of(as_text(cell)) in values for cell in chunk[name]]
        chunk = keep(f'another value of "{name}"', flags)
    if chunk.keys() >= set(_OF_TO_LABEL):
        rows = zip(*(chunk[name] for name in options.label_columns), strict=True)
        chunk = keep("no label", (not all(map(is_blank, row)) for row in rows))
    if chunk.keys() >= set(_OF_PRODIGY) and "answer" not in (label, *options.conditions):
        chunk = keep("an answer other than accept", (one == "accept" for one in chunk["answer"]))
        if set(chunk.get(_STYLE, ())) == {"single"}:
            chunk[label] = [_sole(cell) for cell in chunk[label]]
    if statuses := chunk.get(f"{label}.status"):
        # As in Label Studio's exports, each distinct answer to a text is a row.
        answers = list(map(_submitted, chunk[label], statuses))
        chunk = _taken(chunk, [row for row, given in enumerate(answers) for _ in given])
        chunk[label] = [answer for given in answers for answer in given]
    return chunk


def _taken(chunk: Chunk, rows: list[int]) -> Chunk:
    return {name: [cells[row] for row in rows] for name, cells in chunk.items()}


def _sole(cell: Any) -> Any:
    return next(iter(cell), None) if isinstance(cell, list) and len(cell) < 2 else cell


def _submitted(responses: Any, statuses: Any) -> list[Any]:
    """Return the distinct answers among a row's Argilla responses, or one that is empty."""
    if isinstance(responses, str) and isinstance(statuses, str) and statuses.startswith("["):
        responses, statuses = unpack(responses), unpack(statuses)
    if not (isinstance(responses, list) and isinstance(statuses, list)):
        return [responses]
    given = [one for one, status in zip(responses, statuses, strict=False) if status == "submitted"]
    return [one for n, one in enumerate(given) if one not in given[:n]] or [None]
