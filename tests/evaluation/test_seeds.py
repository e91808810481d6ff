"""`compare` on systems whose scores are means over several seeds' runs."""

import numpy as np
import pytest
from scipy import stats

from textclf_torch.errors import DataWarning, InputError
from textclf_torch.evaluation import System, compare, comparison_summary

GOLD = np.arange(300) % 3


def run_of(name, skill, seed, rows=None, groups=None):
    """Return a run that is tested on some rows of GOLD, and is right on about `skill` of them."""
    rows = np.arange(len(GOLD)) if rows is None else np.asarray(rows)
    right = np.random.default_rng(seed).random(len(rows)) < skill
    predicted = np.where(right, GOLD[rows], (GOLD[rows] + 1) % 3)
    hashes = [f"text {row}" for row in rows]
    return System(name, GOLD[rows], predicted, hashes, None if groups is None else groups[rows])


def right(run):
    return np.equal(run.gold_labels, run.predicted_labels)


@pytest.mark.parametrize("groups", [None, np.arange(300) // 5])
def test_repeating_a_run_as_more_seeds_adds_no_evidence(groups):
    a, b = run_of("a", 0.8, 0, groups=groups), run_of("b", 0.75, 1, groups=groups)
    alone = compare([a, b])
    means = compare([a, a, a, b, b, b], average_seeds=True)
    assert means.pairs[0].permutation_p == pytest.approx(alone.pairs[0].permutation_p, abs=0.02)
    assert means.pairs[0].interval == pytest.approx(alone.pairs[0].interval, abs=0.005)
    for metric, interval in alone.systems[0].intervals.items():
        assert means.systems[0].intervals[metric] == pytest.approx(interval, abs=0.005)
    assert compare([a, b], average_seeds=True) == alone


def test_overlapping_splits_equal_scipys_permutation_of_the_distinct_rows():
    splits = range(8), range(4, 12)
    a = [run_of("a", 0.9, seed, rows) for seed, rows in enumerate(splits)]
    b = [run_of("b", 0.5, seed + 2, rows) for seed, rows in enumerate(splits)]
    gains = np.zeros(12)
    for rows, first, second in zip(splits, a, b, strict=True):
        gains[rows] += 1 * right(first) - right(second)
    expected = stats.permutation_test([gains], np.sum, permutation_type="samples").pvalue
    # The runs are matched by their test rows, in whatever order they are listed.
    comparison = compare([*a, *reversed(b)], average_seeds=True)
    [pair] = comparison.pairs
    assert pair.permutation_p == pytest.approx(expected) and pair.mcnemar_p is None
    assert pair.score_a == pytest.approx(np.mean([right(run) for run in a]))
    assert pair.difference == pytest.approx(gains.sum() / 16)
    assert (pair.rows, comparison.systems[0].groups, comparison.changes) == (16, 12, [])
    assert "seeds" in comparison_summary(comparison)


def test_a_system_with_other_seeds_is_left_out():
    runs = [run_of(name, 0.8, seed) for seed, name in enumerate("aabbc")]
    with pytest.warns(DataWarning, match="^c "):
        assert compare(runs, average_seeds=True, resamples=50).unpaired == ["c"]
    with pytest.raises(InputError, match=r"b has 2 runs.*c has 1 run"):
        compare(runs[2:], average_seeds=True)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"average_seeds": False}, "`average_seeds=True`"),
        ({"fail_if_worse": True}, "`fail_if_worse`"),
        ({"metric": "recall", "label": 1}, "`label`"),
        ({"resamples": 0}, "`resamples`"),
    ],
)
def test_what_a_mean_cannot_do_is_refused(settings, named):
    runs = [run_of(name, 0.8, seed) for seed, name in enumerate("aabb")]
    with pytest.raises(InputError, match=named):
        compare(runs, **{"average_seeds": True} | settings)
