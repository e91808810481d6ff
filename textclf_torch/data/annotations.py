"""Select a table's rows and labels by `where`, and by what a labelling tool recorded."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from textclf_torch._core.groups import normalize_category
from textclf_torch._core.label_cells import unpack
from textclf_torch.data.cells import as_text, is_blank
from textclf_torch.data.readers.request import Chunk
from textclf_torch.settings.reading import ReadOptions

# The files that we write for labelling have this column, which says how each row was chosen. Where
# it is filled in, a blank label means that the row has not been labelled yet.
CHOSEN, HARD, RANDOM = "textclf_chosen", "hard", "random"
_PRODIGY_COLUMNS = "answer", "_view_id"
_STYLE = "config.choice_style"


def marker_columns(options: ReadOptions) -> tuple[str, ...]:
    """Return the optional columns that show which labelling tool wrote a table."""
    return CHOSEN, *_PRODIGY_COLUMNS, _STYLE, f"{options.label_columns[0]}.status"


def select_rows(chunk: Chunk, options: ReadOptions, skipped: Counter[str]) -> Chunk:
    """Return the chunk's usable rows, and count the others in `skipped` by reason."""
    label = options.label_columns[0]

    def keep(reason: str, flags: Iterable[bool]) -> Chunk:
        rows = [row for row, flag in enumerate(flags) if flag]
        skipped[reason] += len(chunk[label]) - len(rows)
        return _take_rows(chunk, rows)

    for name, wanted in options.conditions.items():
        values = {normalize_category(as_text(one)) for one in wanted}
        flags = [normalize_category(as_text(cell)) in values for cell in chunk[name]]
        chunk = keep(f'another value of "{name}"', flags)
    if CHOSEN in chunk:
        rows = zip(chunk[CHOSEN], *(chunk[name] for name in options.label_columns), strict=True)
        chunk = keep(
            "no label", (is_blank(how) or not all(map(is_blank, row)) for how, *row in rows)
        )
    if chunk.keys() >= set(_PRODIGY_COLUMNS) and "answer" not in (label, *options.conditions):
        chunk = keep("an answer other than accept", (one == "accept" for one in chunk["answer"]))
        if set(chunk.get(_STYLE, ())) == {"single"}:
            chunk[label] = [_single_choice(cell) for cell in chunk[label]]
    if statuses := chunk.get(f"{label}.status"):
        # As in Label Studio's exports, each distinct answer to a text is a row.
        per_row = list(map(_submitted_answers, chunk[label], statuses))
        chunk = _take_rows(chunk, [row for row, answers in enumerate(per_row) for _ in answers])
        chunk[label] = [answer for answers in per_row for answer in answers]
    return chunk


def hard_rows(chunk: Chunk) -> list[bool]:
    """Return whether each row was chosen for being hard, or [] if the table does not say."""
    return [as_text(cell).strip().lower() == HARD for cell in chunk.get(CHOSEN, ())]


def _take_rows(chunk: Chunk, rows: list[int]) -> Chunk:
    return {name: [cells[row] for row in rows] for name, cells in chunk.items()}


def _single_choice(cell: Any) -> Any:
    return next(iter(cell), None) if isinstance(cell, list) and len(cell) < 2 else cell


def _submitted_answers(responses: Any, statuses: Any) -> list[Any]:
    """Return the distinct submitted answers among a row's Argilla responses, or else [None]."""
    if isinstance(responses, str) and isinstance(statuses, str) and statuses.startswith("["):
        responses, statuses = unpack(responses), unpack(statuses)
    if not (isinstance(responses, list) and isinstance(statuses, list)):
        return [responses]
    kept = [one for one, status in zip(responses, statuses, strict=False) if status == "submitted"]
    return [one for n, one in enumerate(kept) if one not in kept[:n]] or [None]
