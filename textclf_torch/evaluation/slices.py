"""Divide the test rows into slices, score each slice, and test whether it scores below the rest.

A slice is the rows that share a value, or a range of numbers, in one column. The short texts and
the long texts are slices too.

The test is Fisher's exact test, one-sided, on hits among trials. For single-label data, each row is
a trial. For multilabel data, each true positive, false positive and false negative is a trial, and
the share of hits rises and falls with micro F1. Trials in the same row or group are correlated, so
the counts are first divided by the design effect, which is the factor by which that correlation
inflates the variance.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch._core.formatting import count_of, shorten
from textclf_torch._core.groups_and_times import cells_of, group_name, normalize_category
from textclf_torch.errors import InputError
from textclf_torch.evaluation.bootstrap import independent_counts, resampled_scores
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.evaluation.outcomes import (
    RIGHT_COLUMN,
    ROWS_COLUMN,
    OutcomeCounts,
    as_counts,
    label_columns,
    row_outcomes,
)
from textclf_torch.evaluation.results import Evaluation, SliceScores
from textclf_torch.evaluation.scores import METRICS, overall_scores
from textclf_torch.evaluation.significance import adjust_p_values
from textclf_torch.evaluation.units import Units
from textclf_torch.settings.command_settings import TEXT_LENGTH

# Maps the name of each column to slice by to the column's cells.
Columns = Mapping[str, Sequence[str]]
# Encoded true labels, encoded predictions, and the columns to slice by.
Batch = tuple[np.ndarray, np.ndarray, Columns]

# There may be hundreds of slices, so each gets at most this many bootstrap resamples.
_MAX_RESAMPLES = 2_000

BLANK, OTHER = "(blank)", "(other)"
# If a column has over MAX_VALUES values, only that many of the most frequent get a slice, and each
# of them needs _MIN_ROWS rows. The remaining rows form the slice OTHER.
MAX_VALUES, _MIN_ROWS = 100, 10
# A column with more distinct numbers than this is cut into ranges at its quartiles.
MAX_NUMBERS = 20
# The slices are chosen from a random sample of this many rows, to bound memory when streaming.
_SAMPLE_ROWS = 100_000


def as_columns(slices: Any, n_rows: int) -> dict[str, list[str]]:
    """Check the `slices` argument, a dict or a DataFrame, and return its columns as strings."""
    if not hasattr(slices, "items"):
        raise InputError('`slices` must map names to columns, as in {"region": regions}.')
    return {
        str(name): list(map(group_name, cells_of(cells, n_rows, "slices")))
        for name, cells in slices.items()
    }


def text_lengths(texts: Iterable[str]) -> list[str]:
    """Return each text's number of characters as a string, for the slice column "text length"."""
    return [str(len(text.strip())) for text in texts]


class Slicer:
    """Chooses the slices of one column from a sample of its cells, and assigns cells to them.

    `values` names the slices: any numeric ranges, then categories from largest to smallest, and
    then "(other)".
    """

    def __init__(self, column: str, cells: Sequence[str]) -> None:
        self.column = column
        self.notes: list[str] = []
        spellings: dict[str, str] = {}
        sizes: Counter[str] = Counter()
        for cell, size in Counter(cells).most_common():
            key = normalize_category(cell)
            spellings.setdefault(key, cell.strip())
            sizes[key] += size
        numbers = {key: number for key in sizes if (number := _number(key)) is not None}
        self.values: list[str] = []
        self._edges: list[float] = []
        if numbers and (column == TEXT_LENGTH or len(numbers) > max(MAX_NUMBERS, len(sizes) / 2)):
            self._cut(np.repeat(list(numbers.values()), [sizes.pop(key) for key in numbers]))
        kept = sorted(sizes, key=lambda key: (-sizes[key], key))
        if len(kept) > MAX_VALUES:
            kept = [key for key in kept[:MAX_VALUES] if sizes[key] >= _MIN_ROWS]
            self.notes.append(
                f'The column "{shorten(column)}" has more than {MAX_VALUES} values, so only '
                f"{count_of(len(kept), 'frequent value')} got a slice. The remaining rows form "
                f"the slice {OTHER}."
            )
        self._index = {key: index for index, key in enumerate(kept, start=len(self.values))}
        self.values += [*(spellings[key] or BLANK for key in kept), OTHER]

    def assign(self, cells: Sequence[str]) -> np.ndarray:
        """Return the slice of each cell, as an index into `values`."""
        indices = {cell: self._index_of(normalize_category(cell)) for cell in set(cells)}
        return np.array([indices[cell] for cell in cells], dtype=np.int64)

    def _index_of(self, key: str) -> int:
        if self._edges and (number := _number(key)) is not None:
            return bisect_left(self._edges, number)
        return self._index.get(key, len(self.values) - 1)

    def _cut(self, numbers: np.ndarray) -> None:
        """Cut a numeric column into ranges: at the median for text lengths, else at quartiles."""
        shares = [0.5] if self.column == TEXT_LENGTH else [0.25, 0.5, 0.75]
        # If many rows share the largest number, a cut at that number would divide nothing.
        highest = numbers[numbers < numbers.max()].max(initial=numbers.min())
        cuts = np.quantile(numbers, shares, method="lower").clip(max=highest)
        self._edges = np.unique(cuts).tolist()
        edges = [f"{edge:.12g}" for edge in self._edges]
        between = map("over {}, up to {}".format, edges, edges[1:])
        self.values = [f"up to {edges[0]}", *between, f"over {edges[-1]}"]
        if self.column == TEXT_LENGTH:
            self.values = list(map("{} ({} characters)".format, ("short", "long"), self.values))


def choose_slicers(batches: Iterable[Columns]) -> list[Slicer]:
    """Return a slicer for each column. The result does not depend on the sizes of the batches."""
    # Each row gets a random number, and the sample keeps the rows with the smallest numbers.
    random = np.random.default_rng(0)
    draws = np.empty(0)
    sample: dict[str, list[str]] = {}

    def thin() -> None:
        nonlocal draws
        kept = np.sort(np.argsort(draws)[:_SAMPLE_ROWS])
        draws = draws[kept]
        sample.update({name: [cells[row] for row in kept] for name, cells in sample.items()})

    for columns in batches:
        for name, cells in columns.items():
            sample.setdefault(name, []).extend(cells)
        draws = np.append(draws, random.random(max(map(len, columns.values()), default=0)))
        if len(draws) > 2 * _SAMPLE_ROWS:
            thin()
    thin()
    return [Slicer(name, cells) for name, cells in sample.items()]


def _number(key: str) -> float | None:
    try:
        number = float(key)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in key else None


def with_slices(
    plain: Evaluation,
    batches: Callable[[], Iterable[Batch]],
    units: Units | None = None,
    target: str | None = None,
) -> Evaluation:
    """Return the evaluation `plain` with the scores and the test of each slice added.

    `batches` is called twice, to choose the slices and then to score them. If `units` is given,
    `batches` must yield all rows as one batch. `target` is "precision" or "recall" if a binary
    model was tuned for that score, which is then tested too.
    """
    tested = [plain.slice_metric]
    if target and plain.positive is not None:
        tested.append(target)
    slicers = choose_slicers(columns for *_, columns in batches())
    # A slice is identified by the index of its slicer and the index of its value.
    slices: dict[tuple[int, int], _SliceTotals] = defaultdict(partial(_SliceTotals, plain, tested))
    for gold, predicted, columns in batches():
        batch_units = Units.of(len(gold), units)
        outcomes = row_outcomes(gold, predicted, len(plain.per_class))
        trials = np.hstack([_hits_and_trials(outcomes, key, plain) for key in tested])
        all_trials = batch_units.sum(trials)
        for number, slicer in enumerate(slicers):
            assigned = slicer.assign(columns[slicer.column])
            for index in range(len(slicer.values)):
                in_slice = assigned == index
                rows = np.flatnonzero(in_slice)
                sums = sparse.csr_array(batch_units.sum(outcomes[rows], rows))
                inside = batch_units.sum(trials * in_slice[:, None])
                slices[number, index].add(sums, inside, all_trials - inside)

    filled = {place: totals for place, totals in slices.items() if totals.n_units}
    raw = {(place, key): filled[place].p_value(key) for place in filled for key in tested}
    corrected = dict(zip(raw, adjust_p_values(list(raw.values()), "holm"), strict=True))
    results = []
    for place, totals in filled.items():
        slicer = slicers[place[0]]
        p_value, metric = min((corrected[place, key], key) for key in tested)
        scores, intervals = totals.scores(batch_units)
        results.append(
            SliceScores(
                column=slicer.column,
                value=slicer.values[place[1]],
                **scores,
                intervals=intervals,
                metric=metric,
                others=totals.tests[metric].score_of_others(metric),
                p_value=p_value,
                worse=p_value < 1 - plain.bootstrap.confidence,
            )
        )
    notes = [note for slicer in slicers for note in slicer.notes]
    n_alone = sum(totals.n_units == 1 for totals in filled.values())
    if n_alone and plain.groups:
        notes.append(
            f"Slices whose rows all belong to one group: {n_alone:,}. One group is too few to "
            "test, so these slices are never flagged."
        )
    return replace(plain, slices=results, notes=[*plain.notes, *notes])


def _hits_and_trials(outcomes: sparse.csr_array, key: str, plain: Evaluation) -> np.ndarray:
    """Return each row's number of hits and of trials for the score `key`, shape (n, 2)."""
    if key == "accuracy":
        return outcomes[:, [RIGHT_COLUMN, ROWS_COLUMN]].toarray()
    if key == "micro_f1":
        hits, predicted, support = (outcomes[:, first::3].sum(axis=1) for first in label_columns(0))
        return np.c_[hits, predicted + support - hits]
    hits, predicted, support = label_columns(plain.names.index(str(plain.positive)))
    return outcomes[:, [hits, predicted if key == "precision" else support]].toarray()


class _SliceTest:
    """Tests whether a score is lower in a slice than in the other rows.

    Each unit gives four counts: its hits and trials in the slice, and its hits and trials outside
    it. Only their sums and cross-products are kept, which is enough for the design effect.
    """

    def __init__(self) -> None:
        self._sums = np.zeros(4)
        self._products = np.zeros((4, 4))

    def add(self, counts: np.ndarray) -> None:
        counts = counts.astype(np.float64)
        self._sums += counts.sum(axis=0)
        self._products += counts.T @ counts

    def score_of_others(self, key: str) -> float | None:
        """Return the score on the rows outside the slice, or None if they have no trials."""
        hits, trials = self._sums[2:].tolist()
        if not trials:
            return None
        # Micro F1 is 2 J / (1 + J), where J is the share of hits.
        return float(2 * hits / (hits + trials) if key == "micro_f1" else hits / trials)

    def p_value(self) -> float:
        from scipy.stats import hypergeom

        hits, trials = self._sums[::2], self._sums[1::2]
        if not trials.all() or hits.sum() in (0, trials.sum()):
            return 1.0
        table = np.rint(np.c_[hits, trials - hits] / self._design_effect())
        if not (table.sum(axis=0).all() and table.sum(axis=1).all()):
            return 1.0
        return float(hypergeom.cdf(table[0, 0], table.sum(), table[:, 0].sum(), table[0].sum()))

    def _design_effect(self) -> float:
        """Return the design effect on the difference in hit rate between the slice and the rest.

        We take the larger of two estimates. The cluster-robust (sandwich) estimate can be too low
        when the slice has few units. The other, `modelled`, assumes the same intraclass correlation
        between the trials of every unit.
        """
        hits, trials = self._sums[::2], self._sums[1::2]
        total = trials.sum()
        share = hits.sum() / total
        weights = [1, -1] / trials

        def squares(sides: list[int] | np.ndarray, columns: list[float]) -> float:
            """Return the sum over units of a squared linear combination of their four counts."""
            combination = np.kron(sides, columns)
            return float(combination @ self._products @ combination)

        residual, size = [1, -share], [0.0, 1.0]
        if not (pairs := squares([1, 1], size) - total):
            return 1.0
        independent = (hits * (1 - share) ** 2 + (trials - hits) * share**2) @ weights**2
        correlation = min((squares([1, 1], residual) / (share * (1 - share)) - total) / pairs, 1)
        modelled = 1 + correlation * (squares(weights, size) / (1 / trials).sum() - 1)
        return max(1.0, modelled, squares(weights, residual) / independent)


class _SliceTotals:
    """Accumulates one slice's outcomes over the batches, and a test for each `tested` score."""

    def __init__(self, evaluation: Evaluation, tested: list[str]) -> None:
        self._evaluation = evaluation
        self._outcomes = OutcomeCounts(evaluation.bootstrap.seed)
        self.tests = {key: _SliceTest() for key in tested}
        self.n_units = 0

    def add(self, outcomes: sparse.csr_array, inside: np.ndarray, outside: np.ndarray) -> None:
        """Add a batch. Each argument has a row for each unit.

        `outcomes` is summed over the unit's rows in the slice. `inside` and `outside` have two
        columns for each tested score: the unit's hits and trials in the slice, or outside it.
        """
        filled = np.flatnonzero(np.diff(outcomes.indptr))
        if len(filled):
            self._outcomes.add(outcomes[filled])
            self.n_units += len(filled)
        for number, test in enumerate(self.tests.values()):
            columns = slice(2 * number, 2 * number + 2)
            test.add(np.c_[inside[:, columns], outside[:, columns]])

    def p_value(self, key: str) -> float:
        return self.tests[key].p_value() if self.n_units > 1 else 1.0

    def scores(self, units: Units) -> tuple[dict[str, Any], dict[str, Interval]]:
        """Return the slice's number of rows and its scores, and then the scores' intervals."""
        evaluation = self._evaluation
        level = evaluation.bootstrap.confidence
        table, repeats = self._outcomes.table()
        counts = as_counts(self._outcomes.totals())
        overall = overall_scores(counts)
        scores = {key: float(overall[key]) for key in METRICS}

        def column(index: int) -> np.ndarray:
            return table[:, [index]].toarray().ravel()

        right, sizes = column(RIGHT_COLUMN), column(ROWS_COLUMN)
        intervals = {"accuracy": units.proportion_interval(right, sizes, level, repeats)}
        if evaluation.bootstrap.resamples:
            intervals |= self._f1_intervals(units, scores, sizes)
        if evaluation.positive is not None:
            label = evaluation.names.index(evaluation.positive)
            hits, predicted, support = map(column, label_columns(label))
            for key, trials in ("precision", predicted), ("recall", support):
                if trials.any():
                    scores[key] = float((hits @ repeats) / (trials @ repeats))
                    intervals[key] = units.proportion_interval(hits, trials, level, repeats)
        return {"rows": int(counts.rows), **scores}, intervals

    def _f1_intervals(
        self, units: Units, scores: dict[str, float], sizes: np.ndarray
    ) -> dict[str, Interval]:
        keys = "macro_f1", "micro_f1"
        if self.n_units < 2:
            return dict.fromkeys(keys, Interval(0.0, 1.0))
        bootstrap = self._evaluation.bootstrap
        bootstrap = replace(bootstrap, resamples=min(bootstrap.resamples, _MAX_RESAMPLES))
        table, repeats = self._outcomes.table()
        counts = independent_counts(table, repeats=repeats)
        resampled = resampled_scores(self._outcomes, bootstrap)
        return {
            key: units.score_interval(
                key, scores[key], resampled[key], counts, bootstrap.confidence, sizes, repeats
            )
            for key in keys
        }
