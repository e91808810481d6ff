"""Score each slice of the test rows, and test whether it is worse than the other rows.

The test is Fisher's, one-sided, on hits among trials. With one label per row, a row is one trial.
With several, each hit or error in a label is a trial, and the share of hits rises with micro F1.
A binary task's target for precision or recall adds a test of that score.
Trials in one row or group are correlated, so the counts are first divided by the design effect.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch.evaluation import macro, resampling
from textclf_torch.evaluation.comparing.significance import adjust_p_values
from textclf_torch.evaluation.intervals import Interval, wilson
from textclf_torch.evaluation.outcomes import OutcomeCounts, as_counts, row_outcomes
from textclf_torch.evaluation.results import Evaluation, SliceScores
from textclf_torch.evaluation.scores import METRICS, overall_scores
from textclf_torch.evaluation.slicing import Columns, choose_slicers
from textclf_torch.evaluation.units import Units, proportion_interval, score_interval

# Encoded true labels, encoded predictions, and the columns to slice by.
Batch = tuple[np.ndarray, np.ndarray, Columns]

# There may be hundreds of slices, and this many resamples place an interval's ends well enough.
_MAX_RESAMPLES = 2_000


def with_slices(
    plain: Evaluation,
    batches: Callable[[], Iterable[Batch]],
    units: Units | None = None,
    target: str | None = None,
) -> Evaluation:
    """Return `plain` with its slices. The batches are read twice. With `units`, give only one."""
    tested = [plain.slice_metric, *([target] if target and plain.positive is not None else [])]
    slicers = choose_slicers(columns for *_, columns in batches())
    totals: dict[tuple[int, int], _Totals] = defaultdict(lambda: _Totals(plain.bootstrap.seed))
    gaps: dict[tuple[int, int, str], _Gap] = defaultdict(_Gap)
    for gold, predicted, columns in batches():
        rows = row_outcomes(gold, predicted, len(plain.per_class))
        batch_units = Units.of(len(gold), units)
        trials = np.hstack([_hits_and_trials(rows, key, plain) for key in tested])
        every = batch_units.sum(trials)
        for number, slicer in enumerate(slicers):
            assigned = slicer.assign(columns[slicer.column])
            for index in range(len(slicer.values)):
                chosen = np.flatnonzero(assigned == index)
                inside = batch_units.sum(trials * (assigned == index)[:, None])
                totals[number, index].add(sparse.csr_array(batch_units.sum(rows[chosen], chosen)))
                sides = (np.hsplit(one, len(tested)) for one in (inside, every - inside))
                for key, own, others in zip(tested, *sides, strict=True):
                    gaps[number, index, key].add(np.c_[own, others])
    filled = {key: one for key, one in totals.items() if one.n_units}
    tests = [(*place, key) for place in filled for key in tested]
    raw = [gaps[test].p_value() if filled[test[:2]].n_units > 1 else 1.0 for test in tests]
    p_values, slices = dict(zip(tests, adjust_p_values(raw, "holm"), strict=True)), []
    for (number, index), one in filled.items():
        p, key = min((p_values[number, index, key], key) for key in tested)
        slices.append(
            SliceScores(
                column=slicers[number].column,
                value=slicers[number].values[index],
                **one.scores(plain),
                metric=key,
                others=gaps[number, index, key].score_of_others(key),
                p_value=p,
                worse=p < 1 - plain.bootstrap.confidence,
            )
        )
    notes = [note for slicer in slicers for note in slicer.notes]
    if units is not None and (alone := sum(one.n_units == 1 for one in filled.values())):
        notes.append(f"Slices that lie in one group: {alone:,}. One group is too few to test.")
    return replace(plain, slices=slices, notes=[*plain.notes, *notes])


def _hits_and_trials(rows: sparse.csr_array, key: str, plain: Evaluation) -> np.ndarray:
    """Return each row's hits and trials in a score, shape (n, 2)."""
    if key == "accuracy":
        return rows[:, [1, 0]].toarray()
    if key == "micro_f1":
        hits, predicted, support = (rows[:, first::3].sum(axis=1) for first in (2, 3, 4))
        return np.c_[hits, predicted + support - hits]
    hits = 3 * plain.names.index(str(plain.positive)) + 2
    return rows[:, [hits, hits + (1 if key == "precision" else 2)]].toarray()


class _Gap:
    """The sums and the products of the units' hits and trials, inside a slice and outside it."""

    def __init__(self) -> None:
        self._sums, self._products = np.zeros(4), np.zeros((4, 4))

    def add(self, counts: np.ndarray) -> None:
        counts = counts.astype(np.float64)
        self._sums += counts.sum(axis=0)
        self._products += counts.T @ counts

    def score_of_others(self, key: str) -> float | None:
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
        """Return how many times the units inflate the variance of the gap between the two sides.

        It is the larger of two estimates. The units' own residuals give one, which can be too low
        for a side with few units. The other assumes the same correlation within every unit.
        """
        hits, trials = self._sums[::2], self._sums[1::2]
        share, total, weights = hits.sum() / trials.sum(), trials.sum(), [1, -1] / trials

        def squares(sides: Any, columns: Any) -> float:
            combination = np.kron(sides, columns)
            return float(combination @ self._products @ combination)

        residual, size = [1, -share], [0, 1]
        if not (pairs := squares([1, 1], size) - total):
            return 1.0
        independent = (hits * (1 - share) ** 2 + (trials - hits) * share**2) @ weights**2
        correlation = min((squares([1, 1], residual) / (share * (1 - share)) - total) / pairs, 1)
        modelled = 1 + correlation * (squares(weights, size) / (1 / trials).sum() - 1)
        return max(1.0, modelled, squares(weights, residual) / independent)


class _Totals:
    """What the batches add up to for one slice. A unit is a row, or the sum of a group's rows."""

    def __init__(self, seed: int) -> None:
        self._outcomes, self.n_units = OutcomeCounts(seed), 0

    def add(self, units: sparse.csr_array) -> None:
        if len(filled := np.flatnonzero(np.diff(units.indptr))):
            self._outcomes.add(units[filled])
            self.n_units += len(filled)

    def scores(self, plain: Evaluation) -> dict[str, Any]:
        (table, repeats), totals = self._outcomes.table(), self._outcomes.totals()
        counts, level = as_counts(totals), plain.bootstrap.confidence
        scores: dict[str, Any] = {key: float(overall_scores(counts)[key]) for key in METRICS}

        def by_unit(column: int) -> np.ndarray:
            return table[:, [column]].toarray().ravel().repeat(repeats)

        def interval(hits: int, trials: int) -> Interval:
            if plain.groups:
                return proportion_interval(by_unit(hits), by_unit(trials), level)
            return wilson(int(totals[hits]), int(totals[trials]), level)

        intervals = {"accuracy": interval(1, 0)}
        if plain.bootstrap.resamples:
            sizes = by_unit(0) if plain.groups else None
            intervals |= self._f1_intervals(plain, scores, sizes)
        if plain.positive is not None:
            label = plain.names.index(plain.positive)
            for key, column in ("precision", 3 * label + 3), ("recall", 3 * label + 4):
                if totals[column]:
                    scores[key] = float(counts.hits[label] / totals[column])
                    intervals[key] = interval(3 * label + 2, column)
        return {"rows": int(counts.rows), **scores, "intervals": intervals}

    def _f1_intervals(
        self, plain: Evaluation, scores: dict[str, float], sizes: np.ndarray | None
    ) -> dict[str, Interval]:
        if self.n_units < 2:
            return dict.fromkeys(METRICS[1:], Interval(0.0, 1.0))
        bootstrap, (table, repeats) = plain.bootstrap, self._outcomes.table()
        counts = macro.independent_counts(table, repeats=repeats)
        fewer = replace(bootstrap, resamples=min(bootstrap.resamples, _MAX_RESAMPLES))
        resampled = resampling.bootstrap_totals(self._outcomes, fewer)
        chunks, intervals = [overall_scores(as_counts(one)) for one in resampled], {}
        for key in METRICS[1:]:
            values = key, scores[key], np.concatenate([one[key] for one in chunks]), counts
            intervals[key] = (
                resampling.interval(*values, bootstrap.confidence)
                if sizes is None
                else score_interval(*values, sizes, bootstrap.confidence)
            )
        return intervals
