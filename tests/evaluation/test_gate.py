from itertools import product

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score, precision_score, recall_score
from statsmodels.stats.multitest import multipletests

from scripts.slice_statistics import KINDS, regressions
from textclf_torch.errors import InputError
from textclf_torch.evaluation import System, compare, comparison_summary, evaluate
from textclf_torch.evaluation.comparing.data_sets import data_set_names

SCORES = {"precision": precision_score, "recall": recall_score, "f1": f1_score}
GOLD = np.arange(40) % 2
NEW = np.where(np.isin(np.arange(40), [0, 1, 3, 5, 7, 9, 30]), 1 - GOLD, GOLD)
OLD = np.where(np.isin(np.arange(40), [2, 30, 31]), 1 - GOLD, GOLD)


def swapped_gaps(score):
    """Return the old score minus the new one, under every swap of the rows that differ."""
    differing, gaps = np.flatnonzero(OLD != NEW), []
    for swaps in product([False, True], repeat=len(differing)):
        mask = np.isin(np.arange(40), differing[list(swaps)])
        gaps.append(score(np.where(mask, NEW, OLD)) - score(np.where(mask, OLD, NEW)))
    return np.array(gaps)


def f1_of(label):
    return lambda y: 2 * (y[label == GOLD] == label).sum() / ((y == label).sum() + 20)


@pytest.mark.parametrize("metric", SCORES)
def test_a_labels_score_matches_sklearn_and_its_evaluation(metric):
    systems = [System("old", GOLD, OLD), System("new", GOLD, NEW)]
    result = compare(systems, metric=metric, label=1, resamples=300)
    expected = [SCORES[metric](GOLD, y) for y in (OLD, NEW)]
    assert [result.pairs[0].score_a, result.pairs[0].score_b] == pytest.approx(expected)
    alone = evaluate(GOLD, NEW, ["0", "1"], resamples=300).per_class[1]
    assert result.systems[1].intervals[metric] == alone.intervals[metric]
    scores = {"precision": lambda y: GOLD[y == 1].mean(), "recall": lambda y: y[GOLD == 1].mean()}
    gaps = np.abs(swapped_gaps(scores.get(metric, f1_of(1))))
    assert result.pairs[0].permutation_p == pytest.approx((gaps >= gaps[0] - 1e-9).mean())


@pytest.mark.slow
def test_one_correction_covers_the_rows_the_labels_and_the_slices():
    systems = [System("old", GOLD, OLD), System("new", GOLD, NEW, slices={"x": GOLD})]
    gate = compare(systems, fail_if_worse=True, alpha=0.9).gate
    raw = {
        place: binomtest(wins, n, alternative="less").pvalue
        for place, wins, n in [("all rows", 2, 8), ("slice x=1", 1, 6)]
    } | {"slice x=0": 1}
    for label in 0, 1:
        gaps = swapped_gaps(f1_of(label))
        raw[f'label "{label}"'] = (gaps >= gaps[0] - 1e-9).mean()
    corrected = dict(zip(raw, multipletests(list(raw.values()), method="holm")[1], strict=True))
    del corrected["slice x=0"]
    assert gate.tests == 5
    assert {loss.place: loss.p_value for loss in gate.regressions} == pytest.approx(corrected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_equal_systems_seldom_fail_and_a_confined_loss_is_caught(kind):
    assert sum(bool(regressions(seed, kind)) for seed in range(20)) <= 2
    assert "slice region=1" in regressions(1, kind, "slice", 0.2)
    assert 'label "3"' in regressions(0, kind, "label", 0.2)


def test_a_loss_that_a_gain_hides_fails_even_with_few_resamples():
    gold = np.repeat([0, 1, 2], [200, 200, 20])
    old, new = gold.copy(), gold.copy()
    old[:60], new[400:] = 1, 0
    systems = [System("old", gold, old), System("new", gold, new)]
    result = compare(systems, fail_if_worse=True, resamples=0)
    assert result.pairs[0].better == "new" and result.gate.failed
    assert [loss.place for loss in result.gate.regressions] == ['label "2"']
    assert 'label "2"' in comparison_summary(result) and compare(systems).gate is None


def test_slices_follow_rows_that_come_in_another_order():
    ids, order = list(map(str, range(40))), np.arange(40)[::-1]
    worse = np.where(np.arange(40) < 12, 1 - GOLD, GOLD)
    new = System("new", GOLD[order], worse[order], ids[::-1], slices={"early": order < 12})
    gate = compare([System("old", GOLD, GOLD, ids), new], fail_if_worse=True).gate
    assert [loss.value for loss in gate.regressions if loss.scope == "slice"] == ["True"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": 1}, "`label"),
        ({"metric": "recall"}, "`label=NAME`"),
        ({"metric": "recall", "label": "spam"}, r"spam.*0, 1"),
        ({"fail_if_worse": True}, "`fail_if_worse`.*apart"),
    ],
)
@pytest.mark.filterwarnings("ignore:apart ")
def test_what_cannot_be_tested_is_refused(settings, message):
    systems = [System("old", GOLD, OLD), System("new", GOLD, NEW), System("apart", [0], [0])]
    with pytest.raises(InputError, match=message):
        compare(systems, **settings)


def table_of(*systems):
    """Compare systems that are given as (name, test rows, wrong rows)."""
    made = []
    for name, n_rows, n_wrong in systems:
        gold = np.arange(n_rows) % 2
        made.append(System(name, gold, np.where(np.arange(n_rows) < n_wrong, 1 - gold, gold)))
    return compare(made, resamples=0).data_sets


def test_systems_are_matched_across_data_sets_by_their_names():
    table = table_of(
        ("x/sms_nb", 40, 20), ("x/sms_svm", 40, 0), ("x/c_svm", 50, 1), ("x/c_nb", 50, 0)
    )
    assert table.header == ["system", "sms", "c", "mean", "sets with ↓"]
    assert table.rows == [
        ["svm", "1.000", "0.980", "0.990", "0 of 2"],
        ["nb", "↓ 0.500", "1.000", "0.750", "1 of 2"],
    ]
    assert "svm" in table.verdict and "nb" not in table.verdict


def test_the_verdict_is_corrected_over_the_data_sets():
    # Six rows give p = 0.031 on each data set, which two tests cannot accept.
    table = table_of(("a", 40, 0), ("b", 40, 6), ("c", 50, 0), ("d", 50, 6))
    assert table.systems == ["a, c", "b, d"] and "order" in table.caption
    assert "a, c" in table.verdict and "b, d" in table.verdict
    split = table_of(("a", 40, 0), ("b", 40, 20), ("c", 50, 20), ("d", 50, 0))
    assert "No system" in split.verdict


def test_a_data_set_is_named_by_what_differs():
    files = [{"data.train": f"/d/{name}/train.csv", "data.label": name} for name in "ab"]
    assert data_set_names(files) == ["a", "b"]
    assert data_set_names([{"train": "a.csv", "label": x} for x in "xy"]) == ["label=x", "label=y"]
