"""`compare`: test every pair of systems that share a test set, and list the rows that changed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from math import comb
from typing import Any

import numpy as np

from textclf_torch._core.formatting import listing, shorten
from textclf_torch.errors import InputError
from textclf_torch.evaluation.comparing import data_sets, gate
from textclf_torch.evaluation.comparing.pairing import (
    AlignedSystem,
    Members,
    System,
    encode_systems,
    label_names,
    match_test_sets,
    pair_up,
)
from textclf_torch.evaluation.comparing.results import (
    ChangedRow,
    Changes,
    Comparison,
    LabelChange,
    Pair,
    SystemScores,
)
from textclf_torch.evaluation.comparing.shared_rows import SharedRows, TestedScore, shared_rows
from textclf_torch.evaluation.encoding import spellings
from textclf_torch.evaluation.formatting import metric_title, p_text
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.evaluation.outcomes import as_counts, differing_rows
from textclf_torch.evaluation.scores import f_score
from textclf_torch.evaluation.significance import adjust_p_values, agreeing_with_test
from textclf_torch.evaluation.units import Units
from textclf_torch.settings.command_settings import CompareSettings, ScoringSettings


def compare(
    systems: Iterable[System],
    *,
    metric: str = CompareSettings.metric,
    label: Any = None,
    fail_if_worse: bool = False,
    average_seeds: bool = False,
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
        Two or more `System` records, with distinct names unless `average_seeds` is set.
    metric, label
        The score to test: "accuracy", "macro_f1" or "micro_f1", or else the "precision", "recall"
        or "f1" of `label`. Accuracy uses McNemar's exact test, and the others a permutation test.
        If the rows have groups, every score uses a permutation test that swaps whole groups.
        Systems that have an `order` can also be tested on "quadratic_kappa".
    fail_if_worse
        Also test whether a later system is worse than the first of its test set, overall or on a
        label or slice. The result's `gate` has the answer in `failed`, and lists its `regressions`.
    average_seeds
        Treat the systems that share a name as runs of one system under different seeds, and
        compare their mean scores. Each system needs the same number of runs on each test set.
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
    request = CompareSettings(
        metric=metric,  # type: ignore[arg-type]
        label=label,
        fail_if_worse=fail_if_worse,
        average_seeds=average_seeds,
        correction=correction,  # type: ignore[arg-type]
        alpha=alpha,
    )
    if metric != "accuracy" and not resamples:
        raise InputError(f'Testing {metric} needs `resamples` above 0. Or use `metric="accuracy"`.')
    matched, unpaired, notes = pair_up(list(systems), average_seeds)
    if fail_if_worse:
        gate.refuse_untestable([seeds[0] for seeds in matched], unpaired)
    test_sets = {
        number: shared_rows(seeds, _score_of(seeds[0], metric, label), bootstrap)
        for number, seeds in enumerate(matched, start=1)
    }
    all_exact = all(rows.units.has_exact_test(metric) for rows in test_sets.values())
    if not all_exact and not resamples:
        raise InputError(
            "Rows in groups, repeated texts and means over seeds need a permutation test. "
            "Set `resamples` above 0."
        )

    n_pairs = sum(comb(len(seeds[0]), 2) for seeds in matched)
    n_tests = 1 if correction == "none" else n_pairs
    pairs = [
        pair
        for number, rows in test_sets.items()
        for pair in _pairs(rows, number, 1 - alpha / n_tests)
    ]
    label_name = _label_name(test_sets[1])
    title = metric_title(metric, label_name)
    pairs = [
        _with_verdict(pair, test_sets[pair.test_set].units, request, title, len(pairs), resamples)
        for pair in _with_corrections(pairs, correction)
    ]
    notes += dict.fromkeys(note for rows in test_sets.values() for note in rows.notes)
    if any(len(seeds) > 1 for seeds in matched):
        notes.append(
            "Scores are means over seeds. Counts of rows are summed over the seeds, and a test "
            "row's predictions under all seeds form one group. The intervals do not include the "
            "variation between seeds."
        )
    if not all_exact and n_tests / (resamples + 1) >= alpha:
        notes.append(
            "With so few resamples, no p-value can reach the significance level. Raise `resamples`."
        )
    verdict = None
    if fail_if_worse:
        checks = [check for number, rows in test_sets.items() for check in _checks(rows, number)]
        verdict = gate.decide(checks, correction, alpha, bootstrap)
    result = Comparison(
        metric=metric,
        test=" and ".join(
            dict.fromkeys(rows.units.test_name(metric) for rows in test_sets.values())
        ),
        correction=correction,
        alpha=alpha,
        bootstrap=bootstrap,
        systems=[scores for number, rows in test_sets.items() for scores in _scores(rows, number)],
        pairs=pairs,
        unpaired=unpaired,
        notes=notes,
        changes=[change for number, rows in test_sets.items() for change in _changes(rows, number)],
        label=label_name,
        gate=verdict,
    )
    return replace(result, data_sets=data_sets.of_comparison(result))


def mean_intervals(runs: Sequence[System], bootstrap: Bootstrap) -> dict[str, Interval]:
    """Return the intervals of one system's mean scores over `runs`, which has a run per seed."""
    seeds = [[AlignedSystem(run, np.arange(len(run.gold)))] for run in encode_systems(runs)]
    return shared_rows(seeds, TestedScore("accuracy"), bootstrap).intervals(0)


def compare_means(
    first: Sequence[System], second: Sequence[System], metric: str, bootstrap: Bootstrap
) -> tuple[float, float] | None:
    """Return the first system's mean score minus the second's, and the uncorrected p-value.

    This is `compare`'s test for a single pair. `first[i]` and `second[i]` are the two systems' runs
    under one seed. The result is None if two such runs have different test rows, or if there are
    too few resamples for any p-value to be below 1 - confidence.
    """
    encoded = encode_systems([*first, *second])
    seeds = []
    for runs in zip(encoded[: len(first)], encoded[len(first) :], strict=True):
        test_sets, _ = match_test_sets(runs)
        if len(test_sets) > 1:
            return None
        seeds.append(test_sets[0])
    rows = shared_rows(seeds, TestedScore(metric), bootstrap)
    too_few = (bootstrap.resamples + 1) * (1 - bootstrap.confidence) <= 1
    if too_few and not rows.units.has_exact_test(metric):
        return None
    return rows.scores(0)[metric] - rows.scores(1)[metric], rows.p_value(0, 1)


def _score_of(members: Members, metric: str, label: Any) -> TestedScore:
    """Return the `TestedScore` for a metric and the user's name of a label, which may be None."""
    if label is None:
        return TestedScore(metric)
    names = label_names(members)
    for name in spellings(label):
        if name in names:
            return TestedScore(metric, names.index(name))
    raise InputError(
        f"`label={label!r}` is not a label in the test rows of {members[0].system.name} "
        f"({listing(list(map(shorten, names)), 10)})."
    )


def _label_name(rows: SharedRows) -> str | None:
    return None if rows.score.label is None else label_names(rows.seeds[0])[rows.score.label]


def _scores(rows: SharedRows, test_set: int) -> Iterator[SystemScores]:
    for index, (system, _) in enumerate(rows.seeds[0]):
        yield SystemScores(
            name=system.name,
            test_set=test_set,
            rows=rows.n_rows,
            multilabel=system.multilabel,
            scores=rows.scores(index),
            intervals=rows.intervals(index),
            groups=rows.units.n_groups,
        )


def _pairs(rows: SharedRows, test_set: int, corrected_confidence: float) -> Iterator[Pair]:
    """Yield the counts, differences and uncorrected p-values of each pair of systems.

    `corrected_confidence` is the level of each pair's `interval_adjusted`.
    """
    metric = rows.score.metric
    names = [system.name for system, _ in rows.seeds[0]]
    for a, b in combinations(range(len(names)), 2):
        cells = 2 * rows.right[a] + rows.right[b]
        neither, only_b, only_a, both = np.bincount(cells, minlength=4).tolist()
        differences = rows.differences(a, b, rows.bootstrap.confidence)
        mcnemar = rows.units.mcnemar(only_a, only_b)
        yield Pair(
            a=names[a],
            b=names[b],
            test_set=test_set,
            rows=rows.n_rows,
            both_right=both,
            only_a_right=only_a,
            only_b_right=only_b,
            both_wrong=neither,
            differing_rows=len(differing_rows(rows.outcomes[a], rows.outcomes[b])),
            score_a=rows.scores(a)[metric],
            score_b=rows.scores(b)[metric],
            difference=differences[metric].value,
            interval=differences[metric].interval,
            differences=differences,
            mcnemar_p=mcnemar.exact_p if mcnemar else None,
            mcnemar_chi2=mcnemar.chi2 if mcnemar else None,
            mcnemar_chi2_p=mcnemar.chi2_p if mcnemar else None,
            bootstrap_p=differences[metric].p,
            permutation_p=rows.p_value(a, b),
            interval_adjusted=rows.differences(a, b, corrected_confidence)[metric].interval,
        )


def _with_corrections(pairs: list[Pair], correction: str) -> list[Pair]:
    """Correct each kind of p-value for multiple comparisons, over the pairs of all test sets."""
    adjusted: list[dict[str, Any]] = [{} for _ in pairs]
    for name in "mcnemar_p", "mcnemar_chi2_p", "bootstrap_p", "permutation_p":
        raw = {i: p for i, pair in enumerate(pairs) if (p := getattr(pair, name)) is not None}
        for i, p in zip(raw, adjust_p_values(list(raw.values()), correction), strict=True):
            adjusted[i][f"{name}_adjusted"] = p
    return [replace(pair, **values) for pair, values in zip(pairs, adjusted, strict=True)]


def _with_verdict(
    pair: Pair, units: Units, request: CompareSettings, title: str, n_pairs: int, resamples: int
) -> Pair:
    """Decide from the corrected p-value whether a pair's systems differ, and say so in words."""
    p = pair.permutation_p_adjusted
    # Random swaps cannot give a smaller p-value than this, so the true one may be lower.
    at_floor = not units.has_exact_test(request.metric) and pair.permutation_p == 1 / (
        resamples + 1
    )
    evidence = f"{units.test_name(request.metric)}, {p_text(p, at_most=at_floor)}"
    if request.correction != "none" and n_pairs > 1:
        evidence += f" after {request.correction.title()} correction"
    if not pair.differing_rows:
        verdict = f"{pair.a} and {pair.b} make identical predictions"
    elif p >= request.alpha:
        verdict = f"No clear difference between {pair.a} and {pair.b}: "
        verdict += f"{title} {pair.score_a:.3f} against {pair.score_b:.3f} could be chance"
    else:
        (low, worse), (high, better) = sorted([(pair.score_a, pair.a), (pair.score_b, pair.b)])
        pair = replace(pair, significant=True, better=better)
        verdict = f"{better} is better than {worse}: "
        verdict += f"{title} {high:.3f} against {low:.3f}, a significant difference"
    interval = pair.interval_adjusted
    if interval:
        interval = agreeing_with_test(interval, pair.difference, p, request.alpha)
    return replace(pair, verdict=f"{verdict} ({evidence}).", interval_adjusted=interval)


def _checks(rows: SharedRows, test_set: int) -> Iterator[gate.Check]:
    """Return the gate's tests of `rows.score`, and of the score the baseline was tuned for."""
    members = rows.seeds[0]
    scores = [rows.score]
    if target := members[0].system.target:
        with suppress(InputError):  # No test row has the target's label, so there is no score.
            scores.append(_score_of(members, *target))
    return gate.checks_of(rows, list(dict.fromkeys(scores)), test_set)


def _changes(rows: SharedRows, test_set: int) -> Iterator[Changes]:
    """Yield what changed from the first system, the baseline, to each of the later systems.

    A mean over seeds has no single prediction for a row, so it gets no list of changes.
    """
    if len(rows.seeds) > 1:
        return
    members = rows.seeds[0]
    baseline = members[0]
    names = label_names(members)
    counts = [as_counts(outcomes.sum(axis=0)) for outcomes in rows.outcomes]
    f1 = [
        f_score(hits, predicted, support, 1.0).tolist() for *_, hits, predicted, support in counts
    ]
    for index, other in enumerate(members[1:], start=1):
        labels = map(LabelChange, names, counts[0].support.tolist(), f1[0], f1[index])
        moved = [label for label in labels if label.before != label.after]
        gain = rows.right[index] - rows.right[0]
        yield Changes(
            baseline=baseline.system.name,
            system=other.system.name,
            test_set=test_set,
            labels=sorted(moved, key=lambda label: label.before - label.after),
            fixed=_changed_rows(baseline, other, gain > 0),
            broken=_changed_rows(baseline, other, gain < 0),
        )


def _changed_rows(
    baseline: AlignedSystem, other: AlignedSystem, chosen: np.ndarray
) -> list[ChangedRow]:
    """Return the rows that `chosen` marks, sorted by their index in the baseline's test set.

    `chosen` is a mask in the order that the systems share (see `AlignedSystem`).
    """
    first, second = baseline.system, other.system

    def named(labels: tuple[int, ...]) -> list[str] | str | None:
        names = [first.names[label] for label in labels]
        return names if first.multilabel or second.multilabel else next(iter(names), None)

    changed = []
    places = zip(baseline.order[chosen].tolist(), other.order[chosen].tolist(), strict=True)
    for row, other_row in sorted(places):
        text = first.texts[row] if first.texts else ""
        if not text and second.texts:
            text = second.texts[other_row]
        before, after = named(first.predicted[row]), named(second.predicted[other_row])
        changed.append(ChangedRow(row, named(first.gold[row]), before, after, text or ""))
    return changed
