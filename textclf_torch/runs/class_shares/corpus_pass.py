"""The single pass of `shares` over a corpus, in memory that does not grow with the corpus.

It sums the model's answers and probabilities for each value of `by`, draws a random sample, and
finds the rows that the user has labelled.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.copies import normalize_text
from textclf_torch._core.formatting import shorten
from textclf_torch._core.groups_and_times import normalize_category
from textclf_torch._kernels.packed_texts import sizes_of
from textclf_torch.data.reading import InputBatch
from textclf_torch.data.writers.values import json_values, unique_names
from textclf_torch.errors import InputError
from textclf_torch.evaluation.outcomes import indicators
from textclf_torch.model.decision import Predictions
from textclf_torch.model.model import Model
from textclf_torch.runs.prediction.labeller import select_cells
from textclf_torch.settings.saved_model import SharesSettings

MAX_VALUES = 1000
CONFIDENCE_BINS = 10
NO_VALUE = "(empty)"
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_PERIOD_CHARACTERS = {"year": 4, "month": 7, "day": 10}
# A corpus row is compared with a labelled text only if their log-odds differ by less than this.
_ODDS_TOLERANCE = 1e-4


class Found(NamedTuple):
    """A corpus row that has the text of a labelled row: its index, and its value's number."""

    position: int
    value: int


class _Drawn(NamedTuple):
    draw: float
    text: str
    cells: dict[str, Any]


class CorpusPass:
    """Accumulates batches of predictions. Rows with no text are not part of the corpus.

    After the last batch, `values` names the values of `by`. `rows` has each value's number of rows,
    and `answers` and `probabilities` have its sums, shape (values, labels). `found` has the corpus
    rows for each normalized text of the labelled rows.
    """

    def __init__(
        self,
        model: Model,
        settings: SharesSettings,
        texts: Sequence[str],
        probabilities: np.ndarray,
    ) -> None:
        self._settings = settings
        self._needs_text = not model.column_block
        self.values: list[str] = [] if settings.by is not None else [""]
        self._number_of_cell: dict[str, int] = {}
        self._number_of_value: dict[str, int] = {}
        self.rows = np.zeros(0, np.int64)
        self.answers = np.zeros((0, len(model.labels)))
        self.probabilities = np.zeros((0, len(model.labels)))
        self.confidences = np.zeros(CONFIDENCE_BINS, np.int64)
        self.n_empty = 0
        self._labelled = set(map(normalize_text, texts))
        self._labelled_odds = np.sort(np.append(_log_odds(probabilities), np.inf))
        self.found: defaultdict[str, list[Found]] = defaultdict(list)
        self._most_found = len(texts)
        # Each row draws a random number, and the sample is the rows with the smallest ones. With
        # the same seed, a later call draws the labelled rows again, so it keeps that many more.
        self._random = np.random.default_rng(settings.seed)
        self._n_drawn = settings.sample_size + len(texts)
        self._drawn: list[_Drawn] = []

    def add(self, batch: InputBatch, predictions: Predictions) -> None:
        is_kept = np.ones(len(batch.texts), bool)
        if self._needs_text:
            is_kept = sizes_of(batch.texts) > 0
        kept = np.flatnonzero(is_kept)
        self.n_empty += len(is_kept) - len(kept)
        if not len(kept):
            return
        if len(kept) < len(is_kept):
            predictions = predictions.take(kept)
        values = np.zeros(len(kept), np.int64)
        if (by := self._settings.by) is not None:
            values = self._numbers(select_cells(batch.columns[str(by)], is_kept))
        if self._labelled:
            self._find_labelled(batch, kept, values, predictions)
            self.confidences += np.bincount(confidence_bins(predictions), minlength=CONFIDENCE_BINS)
        self._draw(batch, kept)
        self._sum(values, predictions)

    def sample(self, labelled: Sequence[str]) -> list[dict[str, Any]]:
        """Return the cells of random rows in random order, leaving out the `labelled` texts."""
        to_skip: defaultdict[str, int] = defaultdict(int)
        for text in labelled:
            to_skip[normalize_text(text)] += 1
        rows = []
        for drawn in self._drawn:
            if to_skip[text := normalize_text(drawn.text)]:
                to_skip[text] -= 1
            else:
                rows.append(drawn.cells)
        return rows[: self._settings.sample_size]

    def number_of(self, cell: str) -> int | None:
        """Return the number of the value in a cell of `by`, or None if the corpus lacks it."""
        if self._settings.period and _DATE.match(cell := cell.strip()):
            cell = cell[: _PERIOD_CHARACTERS[self._settings.period]]
        return self._number_of_value.get(normalize_category(cell))

    def _numbers(self, cells: list[str]) -> np.ndarray:
        if period := self._settings.period:
            cells = [self._period_of(cell.strip(), period) for cell in cells]
        for cell in sorted(set(cells) - self._number_of_cell.keys()):
            value = normalize_category(cell)
            if value not in self._number_of_value:
                self._number_of_value[value] = len(self.values)
                self.values.append(cell.strip() or NO_VALUE)
            self._number_of_cell[cell] = self._number_of_value[value]
        if len(self.values) > MAX_VALUES:
            raise InputError(
                f'The column "{self._settings.by}" has over {MAX_VALUES:,} different values, which '
                'is the limit for `by`. If it holds dates, add `period="month"`.'
            )
        return np.fromiter(map(self._number_of_cell.__getitem__, cells), np.int64, len(cells))

    def _period_of(self, cell: str, period: str) -> str:
        if cell and not _DATE.match(cell):
            raise InputError(
                f'`period` needs dates such as 2024-03-31, but the column "{self._settings.by}" '
                f'has "{shorten(cell)}". Write the dates in that form, or remove `period`.'
            )
        return cell[: _PERIOD_CHARACTERS[period]]

    def _sum(self, values: np.ndarray, predictions: Predictions) -> None:
        n_values, n_labels = len(self.values), self.answers.shape[1]
        if n_new := n_values - len(self.rows):
            self.rows = np.pad(self.rows, (0, n_new))
            self.answers = np.pad(self.answers, [(0, n_new), (0, 0)])
            self.probabilities = np.pad(self.probabilities, [(0, n_new), (0, 0)])
        members = indicators(values, n_values).T.astype(np.float64)
        self.rows += np.bincount(values, minlength=n_values)
        self.probabilities += members @ predictions.probabilities
        if predictions.decided.ndim == 2:
            self.answers += members @ predictions.decided
        else:
            cells = values * n_labels + predictions.decided
            self.answers += np.bincount(cells, minlength=self.answers.size).reshape(n_values, -1)

    def _find_labelled(
        self, batch: InputBatch, kept: np.ndarray, values: np.ndarray, predictions: Predictions
    ) -> None:
        """Record the batch's rows that have a labelled text.

        Normalizing every text would take longer than predicting. Equal rows get equal
        probabilities, so only the few rows whose log-odds equal a labelled row's are compared.
        """
        odds = _log_odds(predictions.probabilities)
        nearest = self._labelled_odds[np.searchsorted(self._labelled_odds, odds - _ODDS_TOLERANCE)]
        start = int(self.rows.sum())
        for row in np.flatnonzero(nearest <= odds + _ODDS_TOLERANCE).tolist():
            text = normalize_text(_text_at(batch, kept[row]))
            if text in self._labelled and len(self.found[text]) < self._most_found:
                self.found[text].append(Found(start + row, int(values[row])))

    def _draw(self, batch: InputBatch, kept: np.ndarray) -> None:
        draws = self._random.random(len(kept))
        limit = self._drawn[-1].draw if len(self._drawn) == self._n_drawn else 1.0
        rows = np.flatnonzero(draws < limit)
        rows = np.sort(rows[np.argsort(draws[rows])[: self._n_drawn]])
        if not len(rows):
            return
        names = unique_names(batch.part.names)
        columns = [_cells_at(column, kept[rows]) for column in batch.part.columns]
        for row, *cells in zip(rows.tolist(), *columns, strict=True):
            named = dict(zip(names, cells, strict=True))
            self._drawn.append(_Drawn(float(draws[row]), _text_at(batch, kept[row]), named))
        self._drawn.sort(key=lambda drawn: drawn.draw)
        del self._drawn[self._n_drawn :]


def confidence_bins(predictions: Predictions) -> np.ndarray:
    """Return which tenth of the range from 0 to 1 each row's confidence is in."""
    return (predictions.confidence * CONFIDENCE_BINS).astype(np.int64).clip(0, CONFIDENCE_BINS - 1)


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Return each row's log-odds of the first label against the last."""
    first, last = np.log(probabilities[:, [0, -1]].astype(np.float64) + 1e-300).T
    return np.asarray(first - last)


def _text_at(batch: InputBatch, row: int) -> str:
    return next(iter(batch.texts[row : row + 1]))


def _cells_at(column: Any, rows: np.ndarray) -> list[Any]:
    return [json_values(column[row : row + 1])[0] for row in rows.tolist()]
