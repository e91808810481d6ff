"""Test every pair of systems that share a test set, and list what changed between them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch._core.formatting import listing, shorten
from textclf_torch.errors import InputError
from textclf_torch.evaluation import macro, resampling
from textclf_torch.evaluation.comparing import data_sets, gate, pairing
from textclf_torch.evaluation.comparing.significance import adjust_p_values, mcnemar
from textclf_torch.evaluation.encoding import spellings
from textclf_torch.evaluation.formatting import p_text
from textclf_torch.evaluation.intervals import Bootstrap, Interval, wilson
from textclf_torch.evaluation.outcomes import OutcomeCounts, as_counts, differing_rows
from textclf_torch.evaluation.results import (
    ChangedRow,
    Changes,
    Comparison,
    Difference,
    LabelChange,
    Pair,
    SystemScores,
)
from textclf_torch.evaluation.scores import METRICS, f_score, overall_scores
from textclf_torch.evaluation.units import Units
from textclf_torch.settings.command_settings import CompareSettings, ScoringSettings
from textclf_torch.settings.declaration import pick


def compare(
    systems: Iterable[pairing.System],
    *,
    metric: str = CompareSettings.metric,
    label: Any = None,
    fail_if_worse: bool = False,
    correction: str = CompareSettings.correction,
    alpha: float = CompareSettings.alpha,
    resamples: int = ScoringSettings.resamples,
    confidence: float = ScoringSettings.confidence,
    seed: int = 0,
) -> Comparison:
    """Test every pair of systems that share a test set.

    Parameters
    ----------
    systems
        Two or more, with distinct names.
    metric, label
        "accuracy", "macro_f1" or "micro_f1", or the "precision", "recall" or "f1" of `label`.
        Accuracy uses McNemar's exact test, and the others a permutation test. If the rows have
        groups, all use a permutation test that swaps whole groups.
    fail_if_worse
        Also test whether a later system is worse than the first of its test set, overall or on a
        label or slice. The result's `gate` has the answer in `failed`, and lists its `regressions`.
    correction, alpha
        The correction across all pairs ("holm", "bonferroni" or "none") and the significance level.
    resamples, confidence, seed
        The number of resamples and of permutations, the intervals' level, and the random seed.

    Examples
    --------
    >>> from textclf_torch.evaluation import System
    >>> y = ["spam", "ham"] * 10
    >>> compare([System("new", y, y), System("old", y, ["ham"] * 20)]).pairs[0].better
    'new'
    """
    bootstrap = Bootstrap(resamples, confidence, seed)
    request = {"metric": metric, "correction": correction, "alpha": alpha}
    pick(CompareSettings, request | {"label": label, "fail_if_worse": fail_if_worse})
    if metric != "accuracy" and not resamples:
        raise InputError(f'Testing {metric} needs `resamples` above 0. Or use `metric="accuracy"`.')
    test_sets, unpaired, notes = pairing.pair_up(list(systems))
    if fail_if_worse and unpaired:
        raise InputError(
            f"`fail_if_worse` must test every system, but no other has the test rows of "
            f"{listing(unpaired, 5)}. Evaluate them all on one test file."
        )
    if fail_if_worse:
        gate.refuse_unreadable_baselines(test_sets)
    tested = [
        _TestSet(members, number, bootstrap, _score_of(members, metric, label))
        for number, members in enumerate(test_sets, start=1)
    ]
    grouped = not all(test_set.units.are_rows for test_set in tested)
    if grouped and not resamples:
        raise InputError("Testing rows in groups, or repeated texts, needs `resamples` above 0.")
    pairs = _adjusted([pair for one in tested for pair in one.pairs()], correction)
    n_tests = 1 if correction == "none" else len(pairs)
    notes += dict.fromkeys(note for one in tested for note in one.notes)
    if (metric != "accuracy" or grouped) and n_tests / (resamples + 1) >= alpha:
        notes.append("With so few resamples, no p-value can reach the significance level.")
    test = " and ".join(dict.fromkeys(_test_name(pair, metric) for pair in pairs))
    scores = [system for one in tested for system in one.systems]
    result = Comparison(metric, test, correction, alpha, bootstrap, scores, pairs, unpaired, notes)
    changed = [one.changes(other) for one in tested for other in range(1, len(one.systems))]
    result = replace(result, label=tested[0].label, changes=changed)
    result = replace(result, pairs=[_with_verdict(pair, result) for pair in pairs])
    if fail_if_worse:
        checks = [check for one in tested for check in one.checks()]
        result = replace(result, gate=gate.decide(checks, correction, alpha, bootstrap))
    return replace(result, data_sets=data_sets.of_comparison(result))


def _score_of(members: pairing.Members, metric: str, label: Any) -> gate.Score:
    if label is None:
        return gate.Score(metric)
    first = members[0].system
    names = [first.names[index] for index in pairing.used_labels(members)]
    for name in spellings(label):
        if name in names:
            return gate.Score(metric, names.index(name))
    raise InputError(
        f"`label={label!r}` is not a label in the test rows of {first.name} "
        f"({listing(list(map(shorten, names)), 10)})."
    )


def _test_name(pair: Pair, metric: str) -> str:
    if pair.mcnemar_p is None:
        return "paired permutation test of whole groups"
    return "McNemar's exact test" if metric == "accuracy" else "paired permutation test"


class _TestSet:
    """The systems of one test set, resampled together so that every difference is paired."""

    def __init__(
        self, members: pairing.Members, number: int, bootstrap: Bootstrap, score: gate.Score
    ) -> None:
        self._score, self._metrics = score, list(dict.fromkeys([*METRICS, score.metric]))
        self._bootstrap, self._outcomes = bootstrap, pairing.aligned_outcomes(members)
        self._members, self._number, rows = members, number, len(members[0].order)
        self.notes: list[str] = []
        self.units = units = self._find_units()
        self._by_unit = [sparse.csr_array(units.sum(outcomes)) for outcomes in self._outcomes]
        self._level, n_groups = units.level(bootstrap.confidence), None
        if not units.are_rows:
            n_groups = len(units)
            self.notes.append(units.note())
        counted = OutcomeCounts(bootstrap.seed).add(sparse.hstack(self._by_unit, format="csr"))
        chunks = map(self._scores, resampling.bootstrap_totals(counted, bootstrap))
        # Shape (n_systems, n_metrics, 1 + resamples), the observed score first.
        self._values = np.concatenate([self._scores(counted.totals()[None]), *chunks], axis=-1)
        self._counts = [as_counts(one.sum(axis=0)) for one in self._outcomes]
        n_labels = max(system.n_labels for system, _ in members)
        self._independent = [macro.independent_counts(one, n_labels) for one in self._by_unit]
        self._right = [one[:, [1]].toarray().ravel() for one in self._outcomes]
        self._labels = [members[0].system.names[label] for label in pairing.used_labels(members)]
        self.label = None if score.label is None else self._labels[score.label]
        self.systems = []
        for index, ((system, _), values) in enumerate(zip(members, self._values, strict=True)):
            scores = dict(zip(self._metrics, values[:, 0].tolist(), strict=True))
            intervals = {
                metric: self._interval(index, metric, one[0], one[1:])
                for metric, one in zip(self._metrics, values, strict=True)
                if bootstrap.resamples
            }
            identity = system.name, number, rows, system.multilabel
            self.systems.append(SystemScores(*identity, scores, intervals, n_groups))

    def _interval(self, system: int, metric: str, value: float, resampled: np.ndarray) -> Interval:
        counts, level = self._counts[system], self._bootstrap.confidence
        sizes = None
        if metric not in METRICS and (label := self._score.label) is not None:
            # A label's score gets the same kind of interval as in an evaluation.
            hits, predicted, support = self._score.view(self._by_unit[system]).toarray()[:, 2:].T
            trials = {"precision": predicted, "recall": support}.get(metric)
            if trials is not None:
                return self.units.proportion_interval(hits, trials, level)
            if self.units.are_rows:
                return resampling.label_f_intervals(counts, 1.0, self._bootstrap)[label]["f1"]
            sizes = predicted + support
        counts = self._independent[system]
        return self.units.score_interval(metric, value, resampled, counts, level, sizes)

    def checks(self) -> Iterator[gate.Check]:
        scores = [self._score]
        if target := self._members[0].system.target:
            with suppress(InputError):  # No test row has the target's label, so there is no score.
                scores.append(_score_of(self._members, *target))
        return gate.checks_of(self._members, self.units, [*dict.fromkeys(scores)], self._number)

    def _find_units(self) -> Units:
        """Return the units of the first system that has groups, or those of repeated texts."""
        n_rows = len(self._members[0].order)
        named = [
            (system.name, Units.of(n_rows, [system.groups[row] for row in order]))
            for system, order in self._members
            if system.groups
        ]
        if any(not np.array_equal(units.sizes, named[0][1].sizes) for _, units in named):
            self.notes.append(f"The systems' groups differ. Those of {named[0][0]} are used.")
        return named[0][1] if named else Units.of(n_rows, None, pairing.text_keys(self._members))

    def pairs(self) -> Iterator[Pair]:
        metric = self._score.metric
        for (a, first), (b, second) in combinations(enumerate(self.systems), 2):
            cells = 2 * self._right[a] + self._right[b]
            neither, only_b, only_a, both = np.bincount(cells, minlength=4).tolist()
            test = mcnemar(only_a, only_b)
            gaps = zip(self._metrics, self._values[a] - self._values[b], strict=True)
            units, by_row = (self._by_unit[a], self._by_unit[b]), self.units.are_rows
            n_units = len(differing_rows(*units))
            differences = {
                name: self._difference(name, values, (a, b), n_units) for name, values in gaps
            }
            permutation_p = test.exact_p  # For accuracy, the two tests are the same.
            if metric != "accuracy" or not by_row:
                one, other = map(self._score.view, units)
                permutation_p = resampling.permutation_p(
                    one, other, self._score.key, self._bootstrap
                )
            yield Pair(
                a=first.name,
                b=second.name,
                test_set=first.test_set,
                rows=first.rows,
                both_right=both,
                only_a_right=only_a,
                only_b_right=only_b,
                both_wrong=neither,
                differing_rows=len(differing_rows(self._outcomes[a], self._outcomes[b])),
                score_a=first.scores[metric],
                score_b=second.scores[metric],
                difference=differences[metric].value,
                interval=differences[metric].interval,
                differences=differences,
                mcnemar_p=test.exact_p if by_row else None,
                mcnemar_chi2=test.chi2 if by_row else None,
                mcnemar_chi2_p=test.chi2_p if by_row else None,
                bootstrap_p=differences[metric].p,
                permutation_p=permutation_p,
            )

    def changes(self, other: int) -> Changes:
        """Return what changed from the first system, the baseline, to the one at index `other`."""
        (first, order), (second, other_order) = self._members[0], self._members[other]
        counts = self._counts[0], self._counts[other]
        before, after = (f_score(c.hits, c.predicted, c.support, 1.0).tolist() for c in counts)
        labels = map(LabelChange, self._labels, counts[0].support.tolist(), before, after)
        moved = [one for one in labels if one.before != one.after]
        moved.sort(key=lambda one: one.before - one.after)

        def named(row: tuple[int, ...]) -> Any:
            names = [first.names[label] for label in row]
            return names if first.multilabel or second.multilabel else next(iter(names), None)

        def changed_row(row: int, match: int) -> ChangedRow:
            text = (first.texts and first.texts[row]) or (second.texts and second.texts[match])
            was, now = named(first.predicted[row]), named(second.predicted[match])
            return ChangedRow(row, named(first.gold[row]), was, now, text or "")

        def rows(chosen: np.ndarray) -> list[ChangedRow]:
            pairs = zip(order[chosen].tolist(), other_order[chosen].tolist(), strict=True)
            return [changed_row(*pair) for pair in sorted(pairs)]

        gain = self._right[other] - self._right[0]
        return Changes(first.name, second.name, self._number, moved, rows(gain > 0), rows(gain < 0))

    def _scores(self, totals: np.ndarray) -> np.ndarray:
        parts = np.split(totals, len(self._outcomes), axis=1)
        scores = [overall_scores(as_counts(part)) for part in parts]
        if self._score.label is not None:
            for one, part in zip(scores, parts, strict=True):
                one[self._score.metric] = self._score.of(part)
        return np.array([[one[metric] for metric in self._metrics] for one in scores])

    def _difference(
        self, key: str, values: np.ndarray, pair: tuple[int, int], n_differing: int
    ) -> Difference:
        value, resampled = float(values[0]), values[1:]
        if not len(resampled):
            return Difference(value, None, None)
        a, b = (self._independent[index] for index in pair)
        if key.startswith("macro_") and n_differing:
            first, second = (self.systems[index].scores[key] for index in pair)
            over_all = first * macro.seen_share(a) - second * macro.seen_share(b)
            missing = macro.missing_variance_of_difference(key, a, b)
            interval = macro.interval(value, over_all, resampled, missing, self._level, floor=-1.0)
        elif not np.ptp(values):
            # Every resample gives this difference, yet a share of other rows may not.
            n = self.units.effective_number
            if key not in METRICS:
                n = float((a.predicted if key == "precision" else a.support)[self._score.label])
            most = wilson(0, n, self._bootstrap.confidence).high
            interval = Interval(max(value - most, -1.0), min(value + most, 1.0))
        else:
            interval = resampling.percentile_interval(resampled, self._level)
        return Difference(value, interval, resampling.bootstrap_p(value, resampled, n_differing))


def _adjusted(pairs: list[Pair], correction: str) -> list[Pair]:
    """Correct each kind of p-value across all the pairs of all the test sets."""
    adjusted: list[dict[str, Any]] = [{} for _ in pairs]
    for name in "mcnemar_p", "mcnemar_chi2_p", "bootstrap_p", "permutation_p":
        raw = {i: p for i, pair in enumerate(pairs) if (p := getattr(pair, name)) is not None}
        for i, p in zip(raw, adjust_p_values(list(raw.values()), correction), strict=True):
            adjusted[i][f"{name}_adjusted"] = p
    return [replace(pair, **values) for pair, values in zip(pairs, adjusted, strict=True)]


def _with_verdict(pair: Pair, comparison: Comparison) -> Pair:
    p, floor = pair.permutation_p_adjusted, 1 / (comparison.bootstrap.resamples + 1)
    drawn = comparison.metric != "accuracy" or pair.mcnemar_p is None
    at_floor = drawn and pair.permutation_p == floor
    evidence = f"{_test_name(pair, comparison.metric)}, {p_text(p, at_most=at_floor)}"
    if comparison.correction != "none" and len(comparison.pairs) > 1:
        evidence += f" after {comparison.correction.title()} correction"
    title = comparison.title
    if not pair.differing_rows:
        verdict = f"{pair.a} and {pair.b} make identical predictions"
    elif p >= comparison.alpha:
        verdict = f"No clear difference between {pair.a} and {pair.b}: "
        verdict += f"{title} {pair.score_a:.3f} against {pair.score_b:.3f} could be chance"
    else:
        (low, worse), (high, better) = sorted([(pair.score_a, pair.a), (pair.score_b, pair.b)])
        pair = replace(pair, significant=True, better=better)
        verdict = f"{better} is better than {worse}: "
        verdict += f"{title} {high:.3f} against {low:.3f}, a significant difference"
    return replace(pair, verdict=f"{verdict} ({evidence}).")
