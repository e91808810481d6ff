"""A macro score's interval covers, though its labels have few test rows."""

import numpy as np
import pytest

from textclf_torch.evaluation import System, compare, evaluate

N_LABELS, DRAWS = 40, 150
NAMES = [f"label{n}" for n in range(N_LABELS)]


def answers(gold, share, random):
    """Wrong answers fall evenly, so every true macro score is the share that is right."""
    wrong = (gold + random.integers(1, N_LABELS, len(gold))) % N_LABELS
    return np.where(random.random(len(gold)) < share, gold, wrong)


@pytest.mark.parametrize("share", [0.6, 0.9])
def test_macro_intervals_cover_with_five_rows_a_label(share):
    random, covered = np.random.default_rng(0), []
    for _ in range(DRAWS):
        gold = random.integers(N_LABELS, size=5 * N_LABELS)
        found = evaluate(gold, answers(gold, share, random), NAMES, resamples=200)
        keys = [key for key in found.intervals if key.startswith("macro")]
        assert all(found.intervals[k][0] <= found.scores[k] <= found.intervals[k][1] for k in keys)
        covered.append([found.intervals[k][0] <= share <= found.intervals[k][1] for k in keys])
    assert len(keys) == 4 and np.mean(covered, 0).min() >= 0.92 and np.mean(covered) < 0.995


@pytest.mark.parametrize("copies", [1, 3])
def test_so_do_those_of_a_comparison_and_of_groups(copies):
    random, covered = np.random.default_rng(0), []
    for _ in range(DRAWS):
        gold = random.integers(N_LABELS, size=5 * N_LABELS)
        columns = gold, answers(gold, 0.9, random), answers(gold, 0.6, random), range(len(gold))
        gold, a, b, groups = (np.repeat(one, copies).tolist() for one in columns)
        first = System("a", gold, a, groups=groups if copies > 1 else None)
        found = compare([first, System("b", gold, b)], resamples=200)
        own = found.systems[0].intervals["macro_f1"]
        gap = found.pairs[0].differences["macro_f1"].interval
        covered.append([own[0] <= 0.9 <= own[1], gap[0] <= 0.3 <= gap[1]])
    assert np.mean(covered, 0).min() >= 0.92


def test_a_perfect_score_on_few_rows_is_not_certain():
    gold = np.arange(N_LABELS).repeat(2)
    low, high = evaluate(gold, gold, NAMES, resamples=200).intervals["macro_f1"]
    assert low < 0.98 and high == 1


def test_nor_is_a_perfect_accuracy_or_a_perfect_label():
    gold = np.arange(2).repeat(10)
    found = evaluate(gold, gold, NAMES[:2], resamples=200)
    assert found.intervals["accuracy"] == pytest.approx((0.839, 1), abs=1e-3)
    assert found.per_class[0].intervals["f1"] == pytest.approx((0.839, 1), abs=1e-3)
