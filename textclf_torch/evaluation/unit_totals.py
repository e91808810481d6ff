"""Sum the test rows' outcomes by unit, and give an evaluation the intervals of those units."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch._core.copies import draws_by_key
from textclf_torch.evaluation import macro, resampling
from textclf_torch.evaluation.columns import pad_unseen
from textclf_torch.evaluation.coverage import apply_min_confidence, confidence_levels, confidence_of
from textclf_torch.evaluation.encoding import Encoded
from textclf_torch.evaluation.intervals import Bootstrap
from textclf_torch.evaluation.outcomes import OutcomeCounts, as_counts, indicators, row_outcomes
from textclf_torch.evaluation.ranking import hits_at_k
from textclf_torch.evaluation.results import ClassScores, Evaluation
from textclf_torch.evaluation.scores import ConfusionCounts, f_score, overall_scores
from textclf_torch.evaluation.units import (
    FEW_UNITS,
    NEGLIGIBLE_DESIGN_EFFECT,
    copies_note,
    proportion_interval,
    score_interval,
)

_BUCKETS = 16_384


class UnitTotals:
    """Takes the rows in batches, so its memory depends only on the number of units."""

    def __init__(self, n_units: int, min_confidence: float | None) -> None:
        self.sizes, self._min_confidence = np.zeros(n_units, np.int64), min_confidence
        self._outcomes = sparse.csr_array((n_units, 0), dtype=np.int64)
        # Each unit's hits and trials, shape (units, 2), for the scores that are plain proportions.
        # A key is the name of a precision at k, or a level of `min_confidence`.
        self._proportions: dict[str | float, np.ndarray] = {}

    def add(
        self,
        units: np.ndarray,
        gold: np.ndarray,
        predicted: np.ndarray,
        probabilities: np.ndarray | None,
        n_labels: int,
    ) -> None:
        """Add rows as `evaluate` takes them, with the number of each row's unit."""
        members = indicators(units, len(self.sizes)).T.tocsr()
        self.sizes += np.diff(members.indptr)

        def count(key: str | float, hits: np.ndarray, trials: np.ndarray) -> None:
            sums = members @ np.c_[hits, trials].astype(np.int64)
            self._proportions[key] = self._proportions.get(key, 0) + sums

        if probabilities is not None:
            for key, (hits, k) in hits_at_k(gold, probabilities).items() if gold.ndim == 2 else ():
                count(key, hits, np.full(len(hits), k))
            padded = pad_unseen(probabilities, n_labels).astype(np.float64)
            confidences = confidence_of(predicted, padded)
            right = (gold == predicted).reshape(len(gold), -1).all(1)
            for level in confidence_levels(self._min_confidence):
                count(level, right & (confidences >= level), confidences >= level)
            predicted = apply_min_confidence(predicted, padded, self._min_confidence)
        sums = members @ row_outcomes(gold, predicted, n_labels)
        self._outcomes.resize(sums.shape)  # A batch may bring new labels.
        self._outcomes = self._outcomes + sums

    def with_intervals(self, plain: Evaluation, bootstrap: Bootstrap, note: str) -> Evaluation:
        """Return `plain` with every interval made from the units, and with `note` added."""
        filled, level = np.flatnonzero(self.sizes), bootstrap.confidence
        sums, sizes = self._outcomes[filled], self.sizes[filled]
        columns, counts = sums.tocsc(), macro.independent_counts(sums)
        proportions = {
            key: proportion_interval(totals[filled, 0], totals[filled, 1], level)
            for key, totals in self._proportions.items()
        }

        resamples = _resampled(sums, bootstrap)
        chunks, intervals = [overall_scores(as_counts(part), plain.beta) for part in resamples], {}
        for key, score in plain.scores.items() if chunks else ():
            if key in proportions:
                intervals[key] = proportions[key]
            else:
                values = np.concatenate([chunk[key] for chunk in chunks])
                intervals[key] = score_interval(
                    key, score, values, counts, sizes, level, plain.beta
                )

        # For each label, the hits, predictions and support of every unit.
        tables = (columns[:, 2 + 3 * k : 5 + 3 * k].toarray() for k in range(len(plain.per_class)))
        per_class = [
            _label_intervals(scores, table, counts, plain.beta, bootstrap)
            for scores, table in zip(plain.per_class, tables, strict=True)
        ]
        notes, units_by_label = [*plain.notes, note], np.diff(columns.indptr)[4::3]
        if rare := np.count_nonzero((units_by_label > 0) & (units_by_label < FEW_UNITS)):
            notes.append(
                f"Labels in fewer than {FEW_UNITS} test groups: {rare:,}. "
                "Their F intervals are rough."
            )
        if areas := plain.probabilities:
            coverage = [
                entry._replace(interval=proportions[entry.min_confidence])
                for entry in areas.coverage
            ]
            own = (entry for entry in coverage if entry.min_confidence == self._min_confidence)
            areas = replace(areas, coverage=coverage, answered=next(own, None))
        if rejection := plain.out_of_scope:
            first = 2 + 3 * plain.names.index(rejection.label)
            rows, right, rejected, outside = columns[:, [0, 1, first, first + 2]].toarray().T
            rates = {"in_scope_accuracy": (right - rejected, rows - outside)}
            rates["recall"] = rejected, outside
            ends = {key: proportion_interval(*rates[key], level) for key in rejection.intervals}
            rejection = rejection._replace(intervals=ends)
        return replace(
            plain,
            out_of_scope=rejection,
            bootstrap=bootstrap,
            intervals=intervals,
            per_class=per_class,
            probabilities=areas,
            notes=notes,
            groups=len(filled),
        )


class StreamedCopies:
    """Treats the copies of a text as one unit in a stream of any length, in constant memory.

    Rows go to buckets by their keys. Copies share a bucket, so the buckets are independent.
    """

    def __init__(self, min_confidence: float | None) -> None:
        self._totals, self._random = UnitTotals(_BUCKETS, min_confidence), np.random.default_rng(0)

    def add(self, keys: np.ndarray, encoded: Encoded, probabilities: np.ndarray) -> np.ndarray:
        """Add a batch of rows with their copy keys, and return each row's bucket."""
        draws = draws_by_key(keys, 0, self._random.random(len(keys)))
        buckets, (gold, predicted, names) = (draws * _BUCKETS).astype(np.int64), encoded
        self._totals.add(buckets, gold, predicted, probabilities, len(names))
        return buckets

    def with_intervals(self, plain: Evaluation, bootstrap: Bootstrap) -> Evaluation:
        """Return `plain` with the buckets' intervals, unless its rows have next to no copies."""
        sizes = self._totals.sizes
        # This is the mean number of copies of a row, less what chance alone puts in its bucket.
        design_effect = np.square(sizes, dtype=float).sum() / plain.rows - plain.rows / _BUCKETS
        if design_effect <= NEGLIGIBLE_DESIGN_EFFECT:
            return plain
        return self._totals.with_intervals(plain, bootstrap, copies_note(sizes))


def _resampled(sums: Any, bootstrap: Bootstrap) -> Any:
    counted = OutcomeCounts(bootstrap.seed).add(sparse.csr_array(sums))
    return resampling.bootstrap_totals(counted, bootstrap)


def _label_intervals(
    scores: ClassScores, table: np.ndarray, counts: ConfusionCounts, beta: float, draws: Bootstrap
) -> ClassScores:
    """Replace one label's intervals. `table` has each unit's hits, predictions and support."""
    hits, predicted, support = table.T
    intervals = {
        "precision": proportion_interval(hits, predicted, draws.confidence),
        "recall": proportion_interval(hits, support, draws.confidence),
    }
    if draws.resamples:
        totals = np.concatenate(list(_resampled(table, draws))).T
        sizes = predicted + support
        for key, weight in ("f1", 1.0), ("fbeta", beta):
            score, values = getattr(scores, key), f_score(totals[0], totals[1], totals[2], weight)
            intervals[key] = score_interval(key, score, values, counts, sizes, draws.confidence)
            if score in (0, 1):
                # The interval above is that of the share of hits among the hits and errors.
                errors = scores.predicted - scores.hits, scores.support - scores.hits
                intervals[key] = resampling.f_interval_from_hits(intervals[key], *errors, weight)
    return replace(scores, intervals=intervals)
