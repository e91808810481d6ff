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


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.6, 0.9])
def test_macro_intervals_cover_with_five_rows_a_label(share):
    random, covered = np.random.default_rng(0), []
    for _ in range(DRAWS):
        gold = random.integers(N_LABELS, size=5 * N_LABELS)
        evaluation = evaluate(gold, answers(gold, share, random), NAMES, resamples=200)
        keys = [key for key in evaluation.intervals if key.startswith("macro")]
        assert all(
            evaluation.intervals[k][0] <= evaluation.scores[k] <= evaluation.intervals[k][1]
            for k in keys
        )
        covered.append(
            [evaluation.intervals[k][0] <= share <= evaluation.intervals[k][1] for k in keys]
        )
    assert len(keys) == 4 and np.mean(covered, 0).min() >= 0.92 and np.mean(covered) < 0.995


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 3])
def test_a_comparisons_macro_intervals_cover_for_rows_and_for_groups(copies):
    random, covered = np.random.default_rng(0), []
    for _ in range(DRAWS):
        gold = random.integers(N_LABELS, size=5 * N_LABELS)
        columns = gold, answers(gold, 0.9, random), answers(gold, 0.6, random), range(len(gold))
        gold, a, b, groups = (np.repeat(column, copies).tolist() for column in columns)
        first = System("a", gold, a, groups=groups if copies > 1 else None)
        comparison = compare([first, System("b", gold, b)], resamples=200)
        score = comparison.systems[0].intervals["macro_f1"]
        gap = comparison.pairs[0].differences["macro_f1"].interval
        covered.append([score[0] <= 0.9 <= score[1], gap[0] <= 0.3 <= gap[1]])
    assert np.mean(covered, 0).min() >= 0.92


def test_a_perfect_score_on_few_rows_is_not_certain():
    gold = np.arange(N_LABELS).repeat(2)
    low, high = evaluate(gold, gold, NAMES, resamples=200).intervals["macro_f1"]
    assert low < 0.98 and high == 1


def test_a_perfect_accuracy_or_label_on_few_rows_is_not_certain():
    gold = np.arange(2).repeat(10)
    evaluation = evaluate(gold, gold, NAMES[:2], resamples=200)
    assert evaluation.intervals["accuracy"] == pytest.approx((0.839, 1), abs=1e-3)
    assert evaluation.per_class[0].intervals["f1"] == pytest.approx((0.839, 1), abs=1e-3)


def long_tail(n_rows, random):
    """Each label is rarer than the last. Only the first ten are ever predicted, and rightly."""
    shares = 1 / np.arange(1, N_LABELS + 1) ** 1.5
    gold = random.choice(N_LABELS, n_rows, p=shares / shares.sum())
    true_f1 = 9 + 2 * shares[0] / (2 * shares[0] + shares[10:].sum())
    return gold, np.where(gold < 10, gold, 0), true_f1 / N_LABELS


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 3])
def test_macro_intervals_cover_though_the_test_set_lacks_rare_labels(copies):
    random, covered = np.random.default_rng(0), []
    for _ in range(DRAWS // 2):
        gold, predicted, true = long_tail(5 * N_LABELS, random)
        groups = np.arange(len(gold)).repeat(copies).tolist() if copies > 1 else None
        gold, predicted = gold.repeat(copies), predicted.repeat(copies)
        alone = evaluate(gold, predicted, NAMES, groups=groups, resamples=200)
        systems = [
            System(name, gold.tolist(), given.tolist(), groups=groups, n_labels=N_LABELS)
            for name, given in (("a", predicted), ("b", gold * 0))
        ]
        compared = compare(systems, resamples=200).systems[0]
        intervals = alone.intervals["macro_f1"], compared.intervals["macro_f1"]
        covered.append([low <= true <= high for low, high in intervals])
    assert np.mean(covered, 0).min() >= 0.92


def test_no_label_is_taken_for_missing_when_the_test_set_has_them_all():
    gold = np.arange(N_LABELS)
    assert evaluate(gold, gold, NAMES, resamples=200).intervals["macro_f1"].low > 0.85


def test_a_test_set_of_a_few_whole_labels_is_not_taken_to_miss_the_others():
    gold = np.arange(3).repeat(50)
    predicted = np.roll(gold, 5)
    among_many, alone = (
        evaluate(gold, predicted, names, resamples=200) for names in (NAMES, NAMES[:3])
    )
    assert among_many.intervals["macro_f1"] == pytest.approx(alone.intervals["macro_f1"])


def test_systems_that_agree_on_a_few_rows_may_still_differ():
    gold, predicted = ["a", "b"] * 5, ["a"] * 10
    (pair,) = compare([System(name, gold, predicted) for name in "xy"], resamples=200).pairs
    for difference in pair.differences.values():
        assert difference.interval == pytest.approx((-0.278, 0.278), abs=1e-3)


def test_systems_that_agree_on_the_few_rows_of_one_label_may_still_differ():
    gold = ["rare"] * 10 + ["a", "b"] * 100
    systems = [System("x", gold, gold), System("y", gold, gold[:10] + ["a"] * 200)]
    (pair,) = compare(systems, metric="recall", label="rare", resamples=200).pairs
    assert pair.interval == pytest.approx((-0.278, 0.278), abs=1e-3)
