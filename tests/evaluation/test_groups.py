"""Intervals and tests whose units are groups of rows."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from textclf_torch.evaluation import System, compare, evaluate
from textclf_torch.evaluation.intervals import wilson
from textclf_torch.evaluation.units import Units

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "group_statistics.py"))
NAMES = ["a", "b", "c"]


def simulated(n_groups, seed=0):
    return SIMULATION["test_set"](n_groups, True, 0.8, np.random.default_rng(seed))


@pytest.mark.slow
@pytest.mark.parametrize(("n_groups", "uneven"), [(20, False), (50, True)])
def test_intervals_cover_where_those_by_row_do_not(n_groups, uneven):
    random, covered = np.random.default_rng(0), []
    draws = random.multinomial(n_groups, np.ones(n_groups) / n_groups, 1000)
    for _ in range(2000):
        groups, gold, predicted, _ = SIMULATION["test_set"](n_groups, uneven, 0.8, random)
        right, sizes = np.bincount(groups, gold == predicted), np.bincount(groups)
        score, resampled = right.sum() / len(gold), (draws @ right) / (draws @ sizes)
        units = Units.of_numbers(len(groups), groups)
        intervals = [
            wilson(right.sum(), len(gold), 0.95),
            units.proportion_interval(right, sizes, 0.95),
            units.score_interval("accuracy", score, resampled, None, 0.95),
        ]
        covered.append([low <= 0.8 <= high for low, high in intervals])
    by_row, *by_group = np.mean(covered, 0)
    assert by_row < 0.7 and 0.93 <= min(by_group) <= max(by_group) <= 0.98


def test_with_many_groups_the_interval_is_scipys_bootstrap_of_groups():
    groups, gold, predicted, _ = simulated(400)
    sums = np.bincount(groups, gold == predicted), np.bincount(groups)
    expected = stats.bootstrap(
        sums,
        lambda right, rows, axis: right.sum(axis) / rows.sum(axis),
        paired=True,
        method="percentile",
        random_state=0,
    )
    evaluation = evaluate(gold, predicted, NAMES, groups=groups)
    assert evaluation.scores == evaluate(gold, predicted, NAMES, resamples=0).scores
    assert evaluation.intervals["accuracy"] == pytest.approx(
        expected.confidence_interval, abs=0.003
    )


def test_a_perfect_score_on_a_few_groups_is_not_certain():
    groups, gold = np.arange(10).repeat(30), np.arange(300) % 3
    interval = evaluate(gold, gold, NAMES, resamples=100, groups=groups).intervals["accuracy"]
    assert interval == pytest.approx(stats.binomtest(10, 10).proportion_ci(method="wilson"))


def test_the_paired_test_is_scipys_permutation_of_groups():
    groups, gold, *both = simulated(10)
    gains = np.bincount(groups, 1 * (gold == both[0]) - (gold == both[1]))
    expected = stats.permutation_test([gains], np.sum, permutation_type="samples").pvalue
    comparison = compare([System("a", gold, both[0], groups=groups), System("b", gold, both[1])])
    assert comparison.pairs[0].permutation_p == pytest.approx(expected)
    assert comparison.pairs[0].mcnemar_p is None and "whole groups" in comparison.pairs[0].verdict


def test_changes_name_the_rows_and_equal_sklearns_f1():
    _, gold, before, after = simulated(10)
    hashes = [str(row) for row in range(len(gold))]
    systems = System("a", gold, before, hashes), System("b", gold[::-1], after[::-1], hashes[::-1])
    (changes,) = compare(systems, resamples=0).changes
    for rows, was, now in (changes.fixed, before, after), (changes.broken, after, before):
        assert [changed.row for changed in rows] == np.flatnonzero(
            (was != gold) & (now == gold)
        ).tolist()
        assert all(changed.after == str(after[changed.row]) for changed in rows)
    f1 = np.array([f1_score(gold, predicted, average=None) for predicted in (before, after)]).T
    np.testing.assert_allclose(
        [(label.before, label.after) for label in sorted(changes.labels)], f1
    )
