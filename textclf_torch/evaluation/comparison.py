"""Is one system really better than another? Paired tests, corrected across all pairs."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch.errors import InputError
from textclf_torch.evaluation.cells import Cells, as_counts, outcomes
from textclf_torch.evaluation.grouping import (
    EncodedSystem,
    Member,
    System,
    encode_systems,
    group_by_test_set,
    mismatch,
)
from textclf_torch.evaluation.intervals import CONFIDENCE, RESAMPLES, Bootstrap, Interval
from textclf_torch.evaluation.permutation import permutation_p
from textclf_torch.evaluation.scores import overall_scores
from textclf_torch.evaluation.significance import adjust, bootstrap_p, mcnemar
from textclf_torch.evaluation.wording import p_text, score_title
from textclf_torch.phrasing import warn

METRICS = ("accuracy", "macro_f1", "micro_f1")
CORRECTIONS = ("holm", "bonferroni", "none")


@dataclass(frozen=True)
class SystemScores:
    name: str
    test_set: int
    rows: int
    multilabel: bool
    scores: dict[str, float]
    intervals: dict[str, Interval]


@dataclass(frozen=True)
class Difference:
    """A score of a minus that of b, with its paired bootstrap interval and p-value."""

    value: float
    interval: Interval | None
    p: float | None


@dataclass(frozen=True)
class Pair:
    """Two systems on one test set. `difference` and the bootstrap are of the chosen metric."""

    a: str
    b: str
    test_set: int
    rows: int
    both_right: int
    only_a_right: int
    only_b_right: int
    both_wrong: int
    differing_rows: int
    score_a: float
    score_b: float
    difference: float
    interval: Interval | None
    differences: dict[str, Difference]
    mcnemar_p: float
    mcnemar_chi2: float
    mcnemar_chi2_p: float
    bootstrap_p: float | None
    permutation_p: float
    # The rest depends on all the pairs.
    mcnemar_p_adjusted: float = 1.0
    mcnemar_chi2_p_adjusted: float = 1.0
    bootstrap_p_adjusted: float | None = None
    permutation_p_adjusted: float = 1.0
    significant: bool = False
    better: str | None = None
    verdict: str = ""


@dataclass(frozen=True)
class Comparison:
    metric: str
    test: str
    correction: str
    alpha: float
    bootstrap: Bootstrap
    systems: list[SystemScores]
    pairs: list[Pair]
    unpaired: list[str]
    notes: list[str]

    @property
    def test_sets(self) -> list[list[SystemScores]]:
        """The systems of each test set, best first."""
        ranked = sorted(self.systems, key=lambda one: -one.scores[self.metric])
        numbers = sorted({one.test_set for one in ranked})
        return [[one for one in ranked if one.test_set == number] for number in numbers]

    def to_dict(self) -> dict[str, Any]:
        """Return the content of comparison.json."""
        return dict(json.loads(json.dumps(asdict(self))))


def compare(
    systems: Sequence[System],
    *,
    metric: str = "accuracy",
    correction: str = "holm",
    alpha: float = 0.05,
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> Comparison:
    """Test every pair of systems that share a test set.

    The verdict rests on McNemar's exact test for accuracy, and a permutation test for F1.
    """
    bootstrap = Bootstrap(resamples, confidence, seed)
    _check_settings(metric, correction, alpha, resamples)
    encoded, names = encode_systems(list(systems))
    groups, notes = group_by_test_set(encoded)
    paired = [group for group in groups if len(group) > 1]
    if not paired:
        raise InputError(
            f"No two systems were tested on the same rows: {mismatch(*encoded[:2])}. "
            "Evaluate them on one test file, or train with the same data and data.split_seed."
        )
    unpaired = [group[0].system.name for group in groups if len(group) == 1]
    notes += [f"{name} was left out: no other system has its test rows." for name in unpaired]
    notes += [note for system in encoded if (note := _foreign_labels(system, names))]
    for note in notes:
        warn(note)
    notes += [
        f"{system.name} has no text hashes, so its rows were matched by order and true labels."
        for system in encoded
        if system.hashes is None and system.name not in unpaired
    ]
    tested = [_Group(group, number, bootstrap) for number, group in enumerate(paired, start=1)]
    pairs = [pair for group in tested for pair in group.pairs(metric)]
    tests = 1 if correction == "none" else len(pairs)
    if metric != "accuracy" and tests / (resamples + 1) >= alpha:
        notes.append("With so few resamples no p-value can pass alpha. Raise bootstrap.resamples.")
    comparison = Comparison(
        metric=metric,
        test="McNemar's exact test" if metric == "accuracy" else "paired permutation test",
        correction=correction,
        alpha=alpha,
        bootstrap=bootstrap,
        systems=[system for group in tested for system in group.systems],
        pairs=_adjusted(pairs, correction),
        unpaired=unpaired,
        notes=notes,
    )
    return replace(comparison, pairs=[_judged(pair, comparison) for pair in comparison.pairs])


class _Group:
    """The systems of one test set, resampled together so that every difference is paired."""

    def __init__(self, members: list[Member], number: int, bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap
        self._outcomes = _outcomes(members)
        rows = len(members[0].order)
        cells = Cells(bootstrap.seed)
        cells.add(sparse.hstack(self._outcomes, format="csr"), np.ones(rows, dtype=np.int64))
        observed = self._scores(cells.totals()[None])[..., 0]
        chunks = [self._scores(totals) for totals in bootstrap.totals(cells)]
        self._resampled = np.concatenate(chunks, axis=-1) if chunks else None
        self.systems = [
            SystemScores(
                name=member.system.name,
                test_set=number,
                rows=rows,
                multilabel=member.system.multilabel,
                scores=dict(zip(METRICS, observed[index].tolist(), strict=True)),
                intervals={}
                if self._resampled is None
                else dict(
                    zip(METRICS, map(bootstrap.interval, self._resampled[index]), strict=True)
                ),
            )
            for index, member in enumerate(members)
        ]

    def pairs(self, metric: str) -> list[Pair]:
        return [self._pair(a, b, metric) for a, b in combinations(range(len(self.systems)), 2)]

    def _scores(self, totals: np.ndarray) -> np.ndarray:
        """Return the scores, shape (n_systems, n_metrics, n_resamples)."""
        parts = np.split(totals, len(self._outcomes), axis=1)
        scores = [overall_scores(as_counts(part)) for part in parts]
        return np.array([[one[metric] for metric in METRICS] for one in scores])

    def _difference(self, a: int, b: int, metric: str, differing_rows: int) -> Difference:
        value = self.systems[a].scores[metric] - self.systems[b].scores[metric]
        if self._resampled is None:
            return Difference(value, None, None)
        values = (self._resampled[a] - self._resampled[b])[METRICS.index(metric)]
        interval = self._bootstrap.interval(values)
        return Difference(value, interval, bootstrap_p(value, values, differing_rows))

    def _pair(self, a: int, b: int, metric: str) -> Pair:
        right_a, right_b = (self._outcomes[one][:, [1]].toarray().ravel() for one in (a, b))
        neither, only_b, only_a, both = np.bincount(2 * right_a + right_b, minlength=4).tolist()
        differing = int(np.count_nonzero(np.diff((self._outcomes[a] != self._outcomes[b]).indptr)))
        differences = {name: self._difference(a, b, name, differing) for name in METRICS}
        test = mcnemar(only_a, only_b)
        first, second = self.systems[a], self.systems[b]
        return Pair(
            a=first.name,
            b=second.name,
            test_set=first.test_set,
            rows=first.rows,
            both_right=both,
            only_a_right=only_a,
            only_b_right=only_b,
            both_wrong=neither,
            differing_rows=differing,
            score_a=first.scores[metric],
            score_b=second.scores[metric],
            difference=differences[metric].value,
            interval=differences[metric].interval,
            differences=differences,
            mcnemar_p=test.exact_p,
            mcnemar_chi2=test.chi2,
            mcnemar_chi2_p=test.chi2_p,
            bootstrap_p=differences[metric].p,
            # For accuracy, the exact permutation test is McNemar's.
            permutation_p=test.exact_p
            if metric == "accuracy"
            else permutation_p(
                self._outcomes[a],
                self._outcomes[b],
                metric,
                self._bootstrap.resamples,
                self._bootstrap.seed,
            ),
        )


def _outcomes(members: list[Member]) -> list[sparse.csr_array]:
    """Return each system's outcomes, with the same rows and labels in the same places."""
    sides = [side for system, _ in members for side in (system.gold, system.predicted)]
    used = np.array(sorted({label for side in sides for row in side for label in row}))

    def indicators(rows: Sequence[Sequence[int]]) -> sparse.csr_array:
        columns = np.searchsorted(used, [label for row in rows for label in row])
        starts = np.cumsum([0, *map(len, rows)])
        return sparse.csr_array((np.ones_like(columns), columns, starts), (len(rows), len(used)))

    return [outcomes(indicators(s.gold), indicators(s.predicted))[order] for s, order in members]


def _adjusted(pairs: list[Pair], correction: str) -> list[Pair]:
    """Correct each kind of p-value across all the pairs of all the test sets."""
    columns: dict[str, Any] = {
        f"{name}_adjusted": adjust([getattr(pair, name) for pair in pairs], correction)
        for name in ("mcnemar_p", "mcnemar_chi2_p", "bootstrap_p", "permutation_p")
        if getattr(pairs[0], name) is not None
    }
    return [
        replace(pair, **{name: column[index] for name, column in columns.items()})
        for index, pair in enumerate(pairs)
    ]


def _judged(pair: Pair, comparison: Comparison) -> Pair:
    p, floor = pair.permutation_p_adjusted, 1 / (comparison.bootstrap.resamples + 1)
    at_floor = comparison.metric != "accuracy" and pair.permutation_p == floor
    evidence = f"{comparison.test}, {p_text(p, at_most=at_floor)}"
    if comparison.correction != "none" and len(comparison.pairs) > 1:
        evidence += f" after {comparison.correction.title()} correction"
    title = score_title(comparison.metric)
    if not pair.differing_rows:
        verdict = f"{pair.a} and {pair.b} make identical predictions ({evidence})."
        return replace(pair, verdict=verdict)
    if p >= comparison.alpha:
        verdict = (
            f"No clear difference between {pair.a} and {pair.b}: {title} {pair.score_a:.3f} "
            f"against {pair.score_b:.3f} could be chance ({evidence})."
        )
        return replace(pair, verdict=verdict)
    (low, worse), (high, better) = sorted([(pair.score_a, pair.a), (pair.score_b, pair.b)])
    verdict = (
        f"{better} is better than {worse}: {title} {high:.3f} against {low:.3f}, "
        f"a significant difference ({evidence})."
    )
    return replace(pair, significant=True, better=better, verdict=verdict)


def _foreign_labels(system: EncodedSystem, names: list[str]) -> str | None:
    """Notice predictions written in another spelling, such as 0 and 1 for "neg" and "pos"."""
    gold, predicted = (
        {names[label] for row in side for label in row} for side in (system.gold, system.predicted)
    )
    if not gold or not predicted or gold & predicted:
        return None
    return (
        f'No prediction of {system.name} is a test label ("{min(predicted)}" against '
        f'"{min(gold)}"), so all count as wrong. Write both columns with the same names.'
    )


def _check_settings(metric: str, correction: str, alpha: float, resamples: int) -> None:
    for name, value, allowed in (
        ("metric", metric, METRICS),
        ("correction", correction, CORRECTIONS),
    ):
        if value not in allowed:
            raise InputError(f'{name} must be one of {", ".join(allowed)}, not "{value}".')
    if not 0 < alpha < 1:
        raise InputError(f"alpha must be a fraction between 0 and 1, such as 0.05, not {alpha}.")
    if metric != "accuracy" and not resamples:
        raise InputError(
            f"A difference in {metric} is tested by resampling. "
            "Set bootstrap.resamples above 0, or use metric=accuracy."
        )
