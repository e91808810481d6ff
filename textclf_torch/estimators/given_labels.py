"""Turn the `y` of `fit` into a label for each row, if it has counts of votes or weak labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.frames import column_names, python_values
from textclf_torch.data.vote_counts import majority, shares_of_votes
from textclf_torch.data.weak_labels import count_votes, rows_with_a_label, vote_of
from textclf_torch.errors import InputError
from textclf_torch.training.rows import LabelledRows, WeakLabels


class GivenLabels(NamedTuple):
    """A label for each row, and what else the user's labels held.

    `classes` are those that must exist even if they are no row's label. `shares` and the votes in
    `weak` are given by the position of a class among them. Only the rows in `kept` have any label
    or vote, and the others have a stand-in.
    """

    y: Any
    classes: Sequence[Any] = ()
    kept: Sequence[int] | None = None
    shares: np.ndarray | None = None
    weak: WeakLabels | None = None

    @classmethod
    def from_counts(cls, y: Any) -> "GivenLabels":
        """Read a DataFrame, a dictionary of columns or a matrix, with a column for each class."""
        if names := column_names(y):
            columns = {name: python_values(y[name]) for name in names}
        else:
            matrix = np.asarray(y)
            columns = dict(enumerate(matrix.T.tolist())) if matrix.ndim == 2 else {}
        if len(columns) < 2:
            raise InputError(
                "With `votes=True`, y must be a table of counts with a column for each class, such "
                'as {"positive": [3, 0], "negative": [1, 4]}.'
            )
        classes = list(columns)
        shares = shares_of_votes({str(name): cells for name, cells in columns.items()})
        best = majority(shares).tolist()
        kept = rows_with_a_label(["1" if index >= 0 else "" for index in best])
        return cls([classes[index] for index in best], classes, kept, shares)

    @classmethod
    def from_sources(cls, y: Any, sources: Mapping[str, list[Any]]) -> "GivenLabels":
        """Read trusted labels, with None or NaN in the weak rows, beside each source's cells."""
        cells = python_values(y)
        if len(cells) != (n_rows := len(next(iter(sources.values())))):
            raise InputError(f"There are {n_rows:,} rows but {len(cells):,} labels.")
        trusted = list(map(vote_of, cells))
        names, votes = count_votes(trusted, sources)
        kept = rows_with_a_label(names)
        # A class has the value that it first has in y, or else in a source.
        values: dict[str, Any] = {}
        for cell in dict.fromkeys(chain(cells, *sources.values())):
            # A column of whole numbers with gaps comes as floats.
            whole = isinstance(cell, float) and cell.is_integer()
            values.setdefault(vote_of(cell), int(cell) if whole else cell)
        used = list(filter(None, dict.fromkeys(chain(names, *votes.values()))))
        weak = WeakLabels.of(votes, [not label for label in trusted], used)
        y = [values.get(name or used[0], name) for name in names]
        return cls(y, [values.get(name, name) for name in used], kept, weak=weak)

    def added_to(self, rows: LabelledRows) -> LabelledRows:
        """Return rows that were made from `y`, with their votes, and without any that have none."""
        if self.kept is None:
            return rows
        positions = rows.labels.encode(list(self.classes))
        if self.shares is not None:
            shares = np.zeros((len(rows), len(rows.labels)))
            shares[:, positions] = self.shares
            rows = replace(rows, shares=shares)
        if self.weak is not None:
            votes = np.append(positions, -1)[self.weak.votes]
            rows = replace(rows, weak=self.weak._replace(votes=votes))
        return rows.take(np.array(self.kept))
