"""Score and test several systems on the test rows that they share, under one or several seeds.

All systems are scored on the same bootstrap resamples, so that their differences are paired.

A system may have one run for each of several seeds, and its score is then the mean over those runs.
If the seed changes the split, the runs' test sets overlap, so the runs are not independent. A row
or group therefore counts as one unit (see units.py) however many test sets it is in, and it is
resampled or swapped in all of the runs at once.
"""

from collections import Counter
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from textclf_torch._core.copies import first_copies
from textclf_torch.errors import InputError
from textclf_torch.evaluation.bootstrap import (
    bootstrap_totals,
    independent_counts,
    macro_interval,
    missing_variance_of_difference,
    percentile_interval,
    seen_label_share,
)
from textclf_torch.evaluation.comparing.pairing import (
    Members,
    aligned_outcomes,
    aligned_steps,
    text_keys,
)
from textclf_torch.evaluation.comparing.results import Difference
from textclf_torch.evaluation.intervals import Bootstrap, Interval, wilson
from textclf_torch.evaluation.ordinal import ORDINAL_METRICS
from textclf_torch.evaluation.outcomes import (
    RIGHT_COLUMN,
    OutcomeCounts,
    as_counts,
    differing_rows,
    indicators,
    label_columns,
    mean_scores,
)
from textclf_torch.evaluation.scores import METRICS, ConfusionCounts, overall_scores
from textclf_torch.evaluation.significance import bootstrap_p
from textclf_torch.evaluation.units import Units


class TestedScore(NamedTuple):
    """The score to test: an overall `metric`, or the precision, recall or F1 of one label.

    `label` is that label's index in the outcome vectors, or None for an overall score.
    """

    metric: str
    label: int | None = None

    @property
    def key(self) -> str:
        """The key to read from `overall_scores` after `view`: "micro_f1" for one label's "f1"."""
        return self.metric if self.label is None else f"micro_{self.metric}"

    def view(self, outcomes: Any) -> Any:
        """Reduce outcome vectors, dense or sparse, to the counts that this score depends on.

        For one label's score, all other labels' columns are dropped, so the micro average of the
        result is that label's score. For an overall score, the outcomes are returned unchanged.
        """
        if self.label is None:
            return outcomes
        hits, predicted, support = label_columns(0)
        kept = np.array([hits, support] if self.metric == "recall" else [hits, predicted, support])
        where = kept + 3 * self.label, kept
        return outcomes @ sparse.csr_array((np.ones_like(kept), where), (outcomes.shape[-1], 5))

    def of(self, totals: np.ndarray) -> np.ndarray:
        """Compute the score from summed outcome vectors."""
        return overall_scores(as_counts(self.view(totals)))[self.key]


class SharedRows:
    """The outcomes of several systems on the same test rows. Methods take a system by its index.

    `seeds[s][i]` is system i's run under seed s. If `score` is the score of one label, `seeds` must
    have exactly one entry.
    """

    _tables_of = staticmethod(aligned_outcomes)

    def __init__(self, seeds: list[Members], score: TestedScore, bootstrap: Bootstrap) -> None:
        self.seeds = seeds
        self.score = score
        self.bootstrap = bootstrap
        self.metrics = list(dict.fromkeys([*METRICS, score.metric]))
        self.notes: list[str] = []
        # For each system, its outcome vectors under each seed.
        self._runs = list(zip(*map(self._tables_of, seeds), strict=True))
        if len(seeds) == 1:
            self.units = self._find_units(seeds[0])
            self.by_unit = [sparse.csr_array(self.units.sum(runs[0])) for runs in self._runs]
        else:
            self.units, self.by_unit = self._join_seeds()
        self.notes += self.units.notes

    @property
    def n_rows(self) -> int:
        """The number of test rows, summed over the seeds."""
        return sum(len(members[0].order) for members in self.seeds)

    @cached_property
    def outcomes(self) -> list[sparse.csr_array]:
        """Each system's outcome vector for each test row, with one seed's rows after another's."""
        return [sparse.vstack(runs, format="csr") for runs in self._runs]

    @cached_property
    def right(self) -> list[np.ndarray]:
        """For each system, a 1 for each row of `outcomes` that is entirely right, and else a 0."""
        return [outcomes[:, [RIGHT_COLUMN]].toarray().ravel() for outcomes in self.outcomes]

    def scores(self, system: int) -> dict[str, float]:
        return dict(zip(self.metrics, self._observed[system].tolist(), strict=True))

    def intervals(self, system: int) -> dict[str, Interval]:
        """Return the interval of each of a system's scores, or {} if there are no resamples."""
        if not self.bootstrap.resamples:
            return {}
        resampled = dict(zip(self.metrics, self._resampled[system], strict=True))
        scores = self.scores(system)
        return {
            metric: self._interval(system, metric, scores[metric], resampled[metric])
            for metric in self.metrics
        }

    def differences(self, a: int, b: int, confidence: float) -> dict[str, Difference]:
        """Return system a's score minus system b's in each metric, with its paired interval."""
        gaps = dict(
            zip(self.metrics, (self._observed[a] - self._observed[b]).tolist(), strict=True)
        )
        if not self.bootstrap.resamples:
            return {metric: Difference(gap, None, None) for metric, gap in gaps.items()}
        n_differing = len(differing_rows(self.by_unit[a], self.by_unit[b]))
        level = self.units.percentile_level(confidence)
        counts_a, counts_b = self._independent_counts[a], self._independent_counts[b]
        differences = {}
        for metric, resampled in zip(gaps, self._resampled[a] - self._resampled[b], strict=True):
            gap = gaps[metric]
            if metric.startswith("macro_") and n_differing:
                over_all_labels = self.scores(a)[metric] * seen_label_share(counts_a)
                over_all_labels -= self.scores(b)[metric] * seen_label_share(counts_b)
                missing = missing_variance_of_difference(metric, counts_a, counts_b)
                interval = macro_interval(
                    gap, over_all_labels, resampled, missing, level, floor=-1.0
                )
            elif (resampled == gap).all():
                interval = self._interval_of_constant_gap(metric, gap, counts_a, confidence)
            else:
                interval = percentile_interval(resampled, level)
            differences[metric] = Difference(
                gap, interval, bootstrap_p(gap, resampled, n_differing)
            )
        return differences

    def p_value(self, a: int, b: int) -> float:
        """Return the two-sided p-value of the difference between systems a and b in `score`."""
        first, second = self.score.view(self.by_unit[a]), self.score.view(self.by_unit[b])
        return self.units.paired_p(first, second, self.score.key, self.bootstrap)

    def _find_units(self, members: Members) -> Units:
        """Return the units to resample, which `Units.of` chooses as it does for a single run.

        They are single rows, sets of copies, or the `groups` of the first system that has any.
        """
        n_rows = len(members[0].order)
        grouped = [
            (system.name, [system.groups[row] for row in order])
            for system, order in members
            if system.groups
        ]
        name, groups = grouped[0] if grouped else ("", None)
        partitions = {
            first_copies(Units.of(n_rows, values).numbers).tobytes() for _, values in grouped
        }
        if len(partitions) > 1:
            self.notes.append(f"The systems' groups differ, so the groups of {name} are used.")
        return Units.of(n_rows, groups, text_keys(members))

    def _join_seeds(self) -> tuple[Units, list[sparse.csr_array]]:
        """Return the units over all seeds, and each system's summed outcomes for those units.

        A system's matrix has a row for each unit, with its seeds' outcome vectors side by side.
        """
        numbers: dict[Hashable, int] = {}
        unit_numbers = []
        for members in self.seeds:
            keys = _unit_keys(members, self._find_units(members))
            unit_numbers.append(np.array([numbers.setdefault(key, len(numbers)) for key in keys]))
        memberships = [indicators(of_rows, len(numbers)).T for of_rows in unit_numbers]
        # The seeds may differ in their numbers of labels.
        width = max(outcomes.shape[1] for outcomes in self._runs[0])
        by_unit = []
        for runs in self._runs:
            for outcomes in runs:
                outcomes.resize((outcomes.shape[0], width))
            sums = [matrix @ outcomes for matrix, outcomes in zip(memberships, runs, strict=True)]
            by_unit.append(sparse.hstack(sums, format="csr"))
        sizes = np.max([matrix.sum(axis=1) for matrix in memberships], axis=0)
        return Units.over_seeds(sizes, len(self.seeds)), by_unit

    @cached_property
    def _observed(self) -> np.ndarray:
        """The scores on the test set, shape (systems, metrics)."""
        totals = np.concatenate([outcomes.sum(axis=0) for outcomes in self.by_unit])
        return self._scores_of(totals[None])[..., 0]

    @cached_property
    def _resampled(self) -> np.ndarray:
        """The scores in each bootstrap resample, shape (systems, metrics, resamples)."""
        counted = OutcomeCounts(self.bootstrap.seed).add(sparse.hstack(self.by_unit, format="csr"))
        chunks = map(self._scores_of, bootstrap_totals(counted, self.bootstrap))
        return np.concatenate(list(chunks), axis=-1)

    @cached_property
    def _independent_counts(self) -> list[ConfusionCounts]:
        """Each system's `independent_counts`, with a leading axis for the seeds."""
        n_labels = max(system.n_labels for members in self.seeds for system, _ in members)
        width = self.by_unit[0].shape[1] // len(self.seeds)
        counts = []
        for outcomes in self.by_unit:
            starts = range(0, outcomes.shape[1], width)
            runs = [independent_counts(outcomes[:, at : at + width], n_labels) for at in starts]
            counts.append(ConfusionCounts(*map(np.array, zip(*runs, strict=True))))
        return counts

    def _scores_of(self, totals: np.ndarray) -> np.ndarray:
        """Return the scores of n resamples, shape (systems, metrics, n).

        Row i of `totals` has each system's summed outcome vectors in resample i, side by side.
        """
        values = []
        for system_totals in np.split(totals, len(self.by_unit), axis=1):
            scores = mean_scores(system_totals, len(self.seeds))
            if self.score.label is not None:
                scores[self.score.metric] = self.score.of(system_totals)
            values.append([scores[metric] for metric in self.metrics])
        return np.array(values)

    def _interval(self, system: int, metric: str, value: float, resampled: np.ndarray) -> Interval:
        confidence = self.bootstrap.confidence
        label = self.score.label
        if label is None or metric in METRICS:
            counts = self._independent_counts[system]
            return self.units.score_interval(metric, value, resampled, counts, confidence)
        outcomes = self.by_unit[system]
        if metric == "f1":
            return self.units.label_f1_interval(label, outcomes, resampled, self.bootstrap)
        hits, predicted, support = outcomes[:, label_columns(label)].toarray().T
        trials = predicted if metric == "precision" else support
        return self.units.proportion_interval(hits, trials, confidence)

    def _interval_of_constant_gap(
        self, metric: str, gap: float, counts: ConfusionCounts, confidence: float
    ) -> Interval:
        """Return an interval for a difference that is the same in every resample.

        Percentiles would give no width, although the systems may differ on rows that the test set
        lacks. So the margin is the upper Wilson bound on the rate of an event seen 0 times in n
        trials.
        """
        n_trials = self.units.effective_number
        if metric not in METRICS:
            trials = counts.predicted if metric == "precision" else counts.support
            n_trials = float(trials[0, self.score.label])
        most = wilson(0, n_trials, confidence).high
        return Interval(max(gap - most, -1.0), min(gap + most, 1.0))


class _SharedSteps(SharedRows):
    """The scores of ordered labels, which are resampled and permuted from `step_table`s."""

    _tables_of = staticmethod(aligned_steps)

    def __init__(self, seeds: list[Members], score: TestedScore, bootstrap: Bootstrap) -> None:
        super().__init__(seeds, score, bootstrap)
        self.metrics = list(ORDINAL_METRICS)

    def _scores_of(self, totals: np.ndarray) -> np.ndarray:
        parts = np.split(totals, len(self.by_unit), axis=1)
        scores = (mean_scores(part, len(self.seeds), ordinal=True) for part in parts)
        return np.array([[of_system[metric] for metric in self.metrics] for of_system in scores])

    def _interval(self, system: int, metric: str, value: float, resampled: np.ndarray) -> Interval:
        level = self.units.percentile_level(self.bootstrap.confidence)
        return percentile_interval(resampled, level)

    def differences(self, a: int, b: int, confidence: float) -> dict[str, Difference]:
        n_differing = len(differing_rows(self.by_unit[a], self.by_unit[b]))
        differences = {}
        for index, metric in enumerate(self.metrics):
            gap = float(self._observed[a, index] - self._observed[b, index])
            differences[metric] = Difference(gap, None, None)
            if self.bootstrap.resamples:
                gaps = self._resampled[a, index] - self._resampled[b, index]
                interval = percentile_interval(gaps, self.units.percentile_level(confidence))
                differences[metric] = Difference(gap, interval, bootstrap_p(gap, gaps, n_differing))
        return differences


class _OrderedRows(SharedRows):
    """`SharedRows` whose labels are ordered, and which also have the scores of `_SharedSteps`."""

    def __init__(self, seeds: list[Members], score: TestedScore, bootstrap: Bootstrap) -> None:
        super().__init__(seeds, score, bootstrap)
        self.metrics = [metric for metric in self.metrics if metric not in ORDINAL_METRICS]
        self._steps = _SharedSteps(seeds, score, bootstrap)

    def scores(self, system: int) -> dict[str, float]:
        return super().scores(system) | self._steps.scores(system)

    def intervals(self, system: int) -> dict[str, Interval]:
        return super().intervals(system) | self._steps.intervals(system)

    def differences(self, a: int, b: int, confidence: float) -> dict[str, Difference]:
        return super().differences(a, b, confidence) | self._steps.differences(a, b, confidence)

    def p_value(self, a: int, b: int) -> float:
        is_ordinal = self.score.metric in ORDINAL_METRICS
        return self._steps.p_value(a, b) if is_ordinal else super().p_value(a, b)


def shared_rows(seeds: list[Members], score: TestedScore, bootstrap: Bootstrap) -> SharedRows:
    """Return the `SharedRows` of one test set, with the ordinal scores if it has an order."""
    if all(any(system.label_order for system, _ in members) for members in seeds):
        return _OrderedRows(seeds, score, bootstrap)
    if score.metric in ORDINAL_METRICS:
        raise InputError(
            f'`metric="{score.metric}"` needs ordered labels, but {seeds[0][0].system.name} has '
            "none. Train one of the runs with `label_order`, or choose another metric."
        )
    return SharedRows(seeds, score, bootstrap)


def _unit_keys(members: Members, units: Units) -> list[Hashable]:
    """Return, for each aligned row, a key that identifies its unit in every seed's test set.

    The key is the name of the row's group. Without a group, it is (text hash, k) if the unit's
    first row is the k-th row with that text, since copies of a text may be separate units.
    """
    system, order = next((member for member in members if member.system.groups), members[0])
    seen: Counter[Hashable] = Counter()
    keys: dict[int, Hashable] = {}
    for row, unit in zip(order.tolist(), units.numbers.tolist(), strict=True):
        text = system.hashes[row] if system.hashes else row
        seen[text] += 1
        group = system.groups[row] if system.groups else ""
        keys.setdefault(unit, group or (text, seen[text]))
    return [keys[unit] for unit in units.numbers.tolist()]
