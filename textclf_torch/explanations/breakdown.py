"""Regroup an explanation into what a reader sees in a row: whole words, and the other columns."""

from typing import Any, Literal, NamedTuple

import numpy as np
import regex

from textclf_torch.data.cells import as_label
from textclf_torch.explanations.terms import Explanation, label_weights
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model

Span = tuple[int, int, float]
CellState = Literal["given", "empty", "unknown"]

# In scripts without spaces each character is a word. So is each punctuation mark or emoji.
_LETTERS = r"[\w--\p{Han}--\p{Hiragana}--\p{Katakana}--\p{Thai}]+"
_WORD = regex.compile(rf"{_LETTERS}(?:['\u2019]{_LETTERS})*|(?=\S)\X", regex.V1)
_DIGITS = 9


class ColumnShare(NamedTuple):
    """A column's contribution. An "unknown" cell has a category that the model lacks."""

    name: str
    state: CellState
    contribution: float


class Breakdown(NamedTuple):
    """An explanation's score is its bias plus the contributions of `words`, `columns` and `rest`.

    `words` are (start, end, contribution). `rest` belongs to the text but to no word of it, as do
    an encoder's special tokens.
    """

    words: list[Span]
    columns: list[ColumnShare]
    rest: float

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"columns": [one._asdict() for one in self.columns]}


def break_down(model: Model, row: Inputs, explained: Explanation, against: Any = None) -> Breakdown:
    """Regroup `explained`, which is the result of `explain` for this model, row and `against`."""
    words = whole_words(row.texts[0], explained.spans)
    columns = _column_shares(model, row, explained.label, against)
    named = sum(share for *_, share in (*words, *columns))
    return Breakdown(words, columns, explained.score - explained.bias - named)


def whole_words(text: str, spans: list[Span]) -> list[Span]:
    """Share each span's contribution among the words under it, by their number of characters.

    So a word collects its character n-grams, and its part of each phrase. Words that contribute
    nothing are left out.
    """
    edges = np.array([word.span() for word in _WORD.finditer(text)], np.int64).reshape(-1, 2)
    if not spans or not len(edges):
        return []

    def by_character(starts: np.ndarray, ends: np.ndarray, values: Any = None) -> np.ndarray:
        """Return, for each character, the sum of the values of the ranges that cover it."""
        size = len(text) + 1
        return (np.bincount(starts, values, size) - np.bincount(ends, values, size)).cumsum()

    def totals(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        running = np.append(0, values.cumsum())
        return running[ends] - running[starts]

    starts, ends, shares = map(np.array, zip(*spans, strict=True))
    sizes = totals(by_character(*edges.T), starts, ends)
    found = totals(by_character(starts, ends, shares / sizes.clip(1)), *edges.T).round(_DIGITS)
    pairs = zip(edges.tolist(), found.tolist(), strict=True)
    return [(start, end, share) for (start, end), share in pairs if share]


def _column_shares(model: Model, row: Inputs, label: Any, against: Any) -> list[ColumnShare]:
    if (block := model.column_block) is None:
        return []
    table = model.weights_by_block()[model.featurizers.index(block)]
    values = block.transform(row).toarray()[0]
    # A numeric column has two features: its standard score, and a flag for an empty cell.
    sizes = [2] * len(block.numeric) + [len(known) for known in block.categorical.values()]
    ends = np.cumsum(sizes)[:-1]
    shares = np.split(values * label_weights(model, table, label, against), ends)
    columns = []
    for name, features, share in zip(
        [*block.numeric, *block.categorical], np.split(values, ends), shares, strict=True
    ):
        state: CellState = "given"
        if features[1] if name in block.numeric else not as_label(row.columns[name][0]):
            state = "empty"
        elif name in block.categorical and not features.any():
            state = "unknown"
        columns.append(ColumnShare(name, state, float(share.sum())))
    return columns
