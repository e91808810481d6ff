"""The records that hold texts and their labels in memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Labels = list[str] | list[list[str]]


class LabelForm(NamedTuple):
    """How a file writes its labels. It is inferred in training, and reused for test files.

    - `multilabel` says whether each row has a list of labels.
    - `width` is the length of the cells if they are 0/1 vectors such as [0, 1, 1], and 0 if they
      are not. It is None if that is unknown, as it is for a saved model.
    - `classes` are the labels seen so far. A later file's labels take these spellings.
    - `named` applies if there are several label columns. It is true if their cells hold the names
      of labels, and false if they hold 0 and 1.
    - `level_separator` joins the names of a path, if the labels have levels.
    """

    multilabel: bool
    width: int | None = None
    classes: tuple[str, ...] = ()
    named: bool = False
    level_separator: str | None = None


@dataclass(frozen=True)
class Corpus:
    """Texts with their labels.

    Parameters
    ----------
    texts
        One text for each row.
    labels
        One label for each row or, in a multilabel corpus, one list of labels.
    form
        How the file wrote its labels. Pass this to `read_corpus` as `like`, so that a test file's
        labels are read in the same way.
    columns
        Other columns' cells as text, by name.
    positions
        Each row's index in its file, from 0 below the header. Skipped rows are counted too.
    files
        Each row's file.
    lines
        The number, from 1, that a person sees beside each row on opening its file: the row in a
        spreadsheet for a table, and the line in an editor for JSON Lines or plain text. In other
        formats it is the position plus 1.
    hard
        For each row, whether it was picked for labelling because a model was unsure of it, as the
        rows of to_label.csv are. Such rows are used for training, but never for a held-out score.
    ids
        Each row's cell in the column of ids, if the file has one.

    Examples
    --------
    >>> Corpus(["late again", "wrong fee"], [["delivery"], []]).multilabel
    True
    """

    texts: list[str]
    labels: Labels
    form: LabelForm | None = field(default=None, compare=False, repr=False, kw_only=True)
    columns: dict[str, list[str]] = field(default_factory=dict, repr=False, kw_only=True)
    positions: list[int] = field(default_factory=list, compare=False, repr=False, kw_only=True)
    files: list[str] = field(default_factory=list, compare=False, repr=False, kw_only=True)
    lines: list[int] = field(default_factory=list, compare=False, repr=False, kw_only=True)
    hard: list[bool] = field(default_factory=list, compare=False, repr=False, kw_only=True)
    ids: list[str] = field(default_factory=list, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if len(self.texts) != len(self.labels):
            raise ValueError(f"{len(self.texts)} texts, but {len(self.labels)} labels")

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def multilabel(self) -> bool:
        return bool(self.labels) and isinstance(self.labels[0], list)

    def take(self, indices: Iterable[int]) -> "Corpus":
        """Return some of the rows.

        Parameters
        ----------
        indices
            Their positions, from 0, in the order wanted.

        Examples
        --------
        >>> Corpus(["late", "fee"], ["delivery", "billing"]).take([1])
        Corpus(texts=['fee'], labels=['billing'])
        """
        rows = list(indices)

        def select(cells: list[Any]) -> list[Any]:
            return [cells[row] for row in rows]

        return Corpus(
            select(self.texts),
            select(self.labels),
            form=self.form,
            columns={name: select(cells) for name, cells in self.columns.items()},
            positions=select(self.positions) if self.positions else [],
            files=select(self.files) if self.files else [],
            lines=select(self.lines) if self.lines else [],
            hard=select(self.hard) if self.hard else [],
            ids=select(self.ids) if self.ids else [],
        )


def concatenate(parts: Iterable[Corpus]) -> Corpus:
    """Concatenate corpora. The result has the last one's `form`."""
    texts: list[str] = []
    labels: list[Any] = []
    columns: dict[str, list[str]] = {}
    positions: list[int] = []
    files: list[str] = []
    lines: list[int] = []
    hard: list[bool] = []
    ids: list[str] = []
    form = None
    for part in parts:
        texts += part.texts
        labels += part.labels
        positions += part.positions
        files += part.files
        lines += part.lines
        hard += part.hard or [False] * len(part)
        ids += part.ids or [""] * len(part)
        form = part.form
        for name, cells in part.columns.items():
            columns.setdefault(name, []).extend(cells)
    return Corpus(
        texts,
        labels,
        form=form,
        columns=columns,
        positions=positions,
        files=files,
        lines=lines,
        hard=hard,
        ids=ids if any(ids) else [],
    )


class TextBatch(NamedTuple):
    """Texts to classify. `ids` is None unless an id column was asked for."""

    texts: list[str]
    ids: list[str] | None
