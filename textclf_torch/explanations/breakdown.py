"""Regroup an explanation by whole words and input columns, for highlighting on the server's page.

An `Explanation` has a contribution for each term, and terms overlap: the word "late" may be part of
a unigram, two bigrams and several character n-grams. A `Breakdown` has one number for each word.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
import regex

from textclf_torch.data.cells import as_label
from textclf_torch.explanations.terms import Explanation, label_weights
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model

Span = tuple[int, int, float]
CellState = Literal["given", "empty", "unknown"]

# In scripts without spaces, such as Chinese, each character counts as a word. So does each
# punctuation mark or emoji.
_LETTERS = r"[\w--\p{Han}--\p{Hiragana}--\p{Katakana}--\p{Thai}]+"
_WORD = regex.compile(rf"{_LETTERS}(?:['\u2019]{_LETTERS})*|(?=\S)\X", regex.V1)
_DIGITS = 9


class ColumnShare(NamedTuple):
    """What one numeric or categorical input column adds to a row's score.

    `state` is "given" for a usable value, "empty" for a missing value, and "unknown" for a category
    that the model did not see in training.
    """

    name: str
    state: CellState
    contribution: float


class Breakdown(NamedTuple):
    """A score split by words and columns: score = bias + `words` + `columns` + `rest`.

    `words` are (start, end, contribution), with offsets in characters. `rest` is the part that
    comes from the text but from no particular word, such as an encoder's special tokens.
    """

    words: list[Span]
    columns: list[ColumnShare]
    rest: float

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"columns": [column._asdict() for column in self.columns]}


def break_down(model: Model, row: Inputs, explained: Explanation, against: Any = None) -> Breakdown:
    """Regroup an explanation's contributions by whole words and by input columns.

    `explained` must be the result of `explain` for the same model, row and `against`.
    """
    words = whole_words(row.texts[0], explained.spans)
    columns = _column_shares(model, row, explained.label, against)
    named = sum(share for *_, share in (*words, *columns))
    return Breakdown(words, columns, explained.score - explained.bias - named)


def whole_words(text: str, spans: list[Span]) -> list[Span]:
    """Turn the terms' overlapping (start, end, contribution) spans into one span for each word.

    A span's contribution is divided among the words that it covers, in proportion to their
    characters. If "is late" contributes 0.6, then "is" gets 0.2 and "late" gets 0.4. Words whose
    total is zero are left out.
    """
    edges = np.array([word.span() for word in _WORD.finditer(text)], np.int64).reshape(-1, 2)
    if not spans or not len(edges):
        return []

    def by_character(starts: np.ndarray, ends: np.ndarray, values: Any = None) -> np.ndarray:
        """Return, for each character, the sum of the values of the ranges that cover it."""
        size = len(text) + 1
        return (np.bincount(starts, values, size) - np.bincount(ends, values, size)).cumsum()

    def totals(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the sum of `values[start:end]` for each range."""
        running = np.append(0, values.cumsum())
        return running[ends] - running[starts]

    starts, ends, shares = map(np.array, zip(*spans, strict=True))
    # A span's size counts only the characters that belong to words, and not the spaces.
    sizes = totals(by_character(*edges.T), starts, ends)
    character_shares = by_character(starts, ends, shares / sizes.clip(1))
    word_shares = totals(character_shares, *edges.T).round(_DIGITS)
    pairs = zip(edges.tolist(), word_shares.tolist(), strict=True)
    return [(start, end, share) for (start, end), share in pairs if share]


def _column_shares(model: Model, row: Inputs, label: Any, against: Any) -> list[ColumnShare]:
    """Return each numeric and categorical column's contribution to the score of `label`."""
    if (block := model.column_block) is None:
        return []
    table = model.weights_by_block()[model.featurizers.index(block)]
    values = block.transform(row).toarray()[0]
    # A numeric column has two features: its standard score, and a flag for an empty cell.
    sizes = [2] * len(block.numeric) + [
        len(categories) for categories in block.categorical.values()
    ]
    ends = np.cumsum(sizes)[:-1]
    shares = np.split(values * label_weights(model, table, label, against), ends)
    columns = []
    for name, features, share in zip(
        [*block.numeric, *block.categorical], np.split(values, ends), shares, strict=True
    ):
        state: CellState
        if name in block.numeric:
            state = "empty" if features[1] else "given"
        elif not as_label(row.columns[name][0]):
            state = "empty"
        else:
            state = "given" if features.any() else "unknown"
        columns.append(ColumnShare(name, state, float(share.sum())))
    return columns
