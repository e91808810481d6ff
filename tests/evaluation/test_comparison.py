import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import f1_score
from statsmodels.stats.contingency_tables import mcnemar as reference_mcnemar
from statsmodels.stats.multitest import multipletests

from textclf_torch.errors import DataWarning, InputError
from textclf_torch.evaluation import System, compare, comparison_summary
from textclf_torch.evaluation.significance import adjust_p_values, mcnemar


def systems(skills, n_rows=500, seed=0):
    """Systems on one three-class test set. Each knows a share of the answers, and guesses."""
    random = np.random.default_rng(seed)
    gold = random.integers(3, size=n_rows)
    hashes = [f"{seed}-{row}" for row in range(n_rows)]
    return [
        System(
            name,
            gold.tolist(),
            np.where(random.random(n_rows) < skill, gold, random.integers(3, size=n_rows)).tolist(),
            hashes,
        )
        for name, skill in skills.items()
    ]


def unhashed(system):
    return System(system.name, system.gold_labels, system.predicted_labels)


@given(st.integers(0, 2000), st.integers(1, 2000))
def test_mcnemar_equals_statsmodels(only_a, only_b):
    table = [[5, only_a], [only_b, 5]]
    chi2 = reference_mcnemar(table, exact=False, correction=False)
    expected = (reference_mcnemar(table, exact=True).pvalue, chi2.statistic, chi2.pvalue)
    assert mcnemar(only_a, only_b) == pytest.approx(expected, rel=1e-8, abs=1e-250)


@pytest.mark.slow
@pytest.mark.parametrize("correction", ["holm", "bonferroni"])
def test_corrections_equal_statsmodels(correction):
    p_values = [0.04, 0.001, 0.0, 0.011, 0.01, 0.01, 0.6, 1.0]
    expected = multipletests(p_values, method=correction)[1]
    assert adjust_p_values(p_values, correction) == pytest.approx(expected)


@pytest.mark.slow
def test_pairs_stay_within_test_sets_and_are_corrected_across_them():
    first = systems({"a": 0.7, "b": 0.6, "c": 0.4})
    second = systems({"d": 0.5, "e": 0.7}, seed=1)
    comparison = compare([first[0], *second, *first[1:]], resamples=100)
    pairs = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["pairs"]
    assert [pair["a"] + pair["b"] for pair in pairs] == ["ab", "ac", "bc", "de"]
    right = [np.equal(system.gold_labels, system.predicted_labels) for system in second]
    table = stats.contingency.crosstab(*right).count
    assert pairs[3]["mcnemar_p"] == pytest.approx(reference_mcnemar(table).pvalue)
    expected = multipletests([pair["mcnemar_p"] for pair in pairs], method="holm")[1]
    assert [pair["mcnemar_p_adjusted"] for pair in pairs] == pytest.approx(expected)
    assert pairs[3]["better"] == "e"
    assert "McNemar" in pairs[3]["verdict"] and "Holm" in pairs[3]["verdict"]
    assert pairs[3]["verdict"] in comparison_summary(comparison)


@pytest.mark.slow
def test_paired_bootstrap_agrees_with_scipy():
    a, b = systems({"a": 0.65, "b": 0.6})
    gold, first, second = map(np.array, (a.gold_labels, a.predicted_labels, b.predicted_labels))

    def macro_f1(truth, guess):
        matrix = np.bincount(3 * truth + guess, minlength=9).reshape(3, 3)
        return np.mean(2 * matrix.diagonal() / (matrix + matrix.T).sum(axis=0))

    expected = stats.bootstrap(
        (gold, first, second),
        lambda truth, x, y: macro_f1(truth, x) - macro_f1(truth, y),
        paired=True,
        method="percentile",
        rng=np.random.default_rng(1),
    )
    [pair] = compare([a, b], metric="macro_f1").pairs
    assert pair.score_a == pytest.approx(f1_score(gold, first, average="macro"))
    assert pair.interval == pytest.approx(tuple(expected.confidence_interval), abs=0.003)
    below = np.mean(expected.bootstrap_distribution <= 0)
    assert pair.bootstrap_p == pytest.approx(2 * min(below, 1 - below), abs=0.03)


@pytest.mark.slow
def test_equal_systems_are_called_different_about_5_percent_of_the_time():
    p_values = []
    for seed in range(300):
        equals = systems({"a": 0.6, "b": 0.6}, n_rows=600, seed=seed)
        [pair] = compare(equals, metric="macro_f1", resamples=400, seed=seed).pairs
        p_values.append([pair.mcnemar_p, pair.mcnemar_chi2_p, pair.bootstrap_p])
    # Two standard errors of 300 trials are 0.025.
    assert np.mean(np.less(p_values, 0.05), axis=0) == pytest.approx([0.05] * 3, abs=0.025)


def test_identical_predictions_give_p_1_even_with_the_rows_reordered():
    [a] = systems({"a": 0.6})
    b = System("b", a.gold_labels[::-1], a.predicted_labels[::-1], a.text_hashes[::-1])
    c = System("c", b.gold_labels, b.predicted_labels)
    for pair in compare([c, a, b], metric="macro_f1", resamples=200).pairs:
        assert (pair.mcnemar_p, pair.mcnemar_chi2_p, pair.bootstrap_p) == (1, 1, 1)
        assert pair.interval == pytest.approx((-0.0076, 0.0076), abs=1e-4)
        assert "identical" in pair.verdict


def test_four_differing_rows_are_never_significant():
    gold = ["x", "y"] * 50
    pair = [System("a", gold, gold), System("b", gold, ["y", "x", "y", "x", *gold[4:]])]
    assert compare(pair, metric="macro_f1").pairs[0].bootstrap_p == 2 / 2**4


def test_multilabel_rows_are_right_only_on_an_exact_match():
    gold = [["x", "y"], ["x"], []]
    a, b = System("a", gold, [["y", "x"], ["x"], []]), System("b", gold, [["x"], ["x"], ["y"]])
    [pair] = compare([a, b], resamples=0).pairs
    assert (pair.both_right, pair.only_a_right, pair.only_b_right) == (1, 2, 0)
    assert pair.differences["micro_f1"].value == pytest.approx(1 - 2 / 3)


def test_different_rows_are_never_paired():
    a, b = systems({"a": 0.6, "b": 0.6})
    gold, predicted = b.gold_labels, b.predicted_labels
    for other, message in [
        (System("b", gold[::-1], predicted, [f"b{row}" for row in range(500)]), "different texts"),
        (System("b", predicted, predicted, b.text_hashes), "different true labels"),
        (System("b", gold[1:], predicted[1:]), "500 rows.*499"),
        (System("b", [7, *gold[1:]], predicted), "row 1"),
    ]:
        with pytest.raises(InputError, match=message):
            compare([a, other])


def with_other_texts(system, name, source=None):
    hashes = [f"{name}{text}"[::-1] for text in system.text_hashes]
    return System(name, system.gold_labels, system.predicted_labels, hashes, source=source)


def backwards(system, name):
    columns = system.gold_labels, system.predicted_labels, system.text_hashes
    return System(name, *(column[::-1] for column in columns))


def test_runs_on_other_text_columns_of_one_source_are_paired_with_a_note():
    a, b = systems({"a": 0.7, "b": 0.6})
    a = replace(a, source="test.csv")
    titles = with_other_texts(b, "titles", source="test.csv")
    with pytest.warns(DataWarning, match="titles and a .*different texts"):
        comparison = compare([a, backwards(titles, "c"), titles, unhashed(b)], resamples=0)
    [expected] = compare([a, b], resamples=0).pairs
    counts = [(pair.only_a_right, pair.only_b_right) for pair in comparison.pairs]
    assert counts == [(expected.only_a_right, expected.only_b_right)] * 3 + [(0, 0)] * 3
    assert "different texts" in comparison_summary(comparison)


def test_the_same_labels_in_the_same_order_do_not_pair_different_texts():
    [a] = systems({"a": 0.6})
    b = with_other_texts(a, "b", source="other.csv")
    with pytest.raises(InputError, match=r"a and b .*different texts.*label and predicted.*source"):
        compare([a, b])
    with pytest.raises(InputError, match=r"c has no text_hash.*a and b"):
        compare([a, b, System("c", a.gold_labels, a.gold_labels)])


def test_series_are_read_by_position_whatever_their_index():
    plain = systems({"a": 0.7, "b": 0.6})
    index = np.random.default_rng(0).permutation(500) + 7
    series = [
        System(name, *(pd.Series(column, index) for column in columns))
        for name, *columns in (list(vars(system).values())[:4] for system in plain)
    ]
    expected = compare(plain, resamples=50).to_dict()
    assert compare(pd.Series(series, [5, 3]), resamples=50).to_dict() == expected


def test_a_system_without_a_partner_is_reported():
    a, b = systems({"a": 0.6, "b": 0.6})
    with pytest.warns(DataWarning, match="^c "):
        comparison = compare([a, unhashed(b), *systems({"c": 0.6}, seed=1)], resamples=0)
    assert comparison.unpaired == ["c"]
    assert "b has no text hashes" in comparison_summary(comparison)


def test_predictions_in_another_spelling_are_noticed():
    gold = ["neg", "pos"]
    with pytest.warns(DataWarning, match="same names"):
        compare([System("a", gold, gold), System("b", gold, [0, 1])], resamples=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "f1"}, "macro_f1"),
        ({"correction": "fdr"}, "holm"),
        ({"alpha": 5}, "`alpha=5`.*between 0 and 1"),
        ({"metric": "micro_f1", "resamples": 0}, "`resamples` above 0"),
    ],
)
def test_bad_settings_name_the_fix(settings, message):
    with pytest.raises(InputError, match=message):
        compare(systems({"a": 0.6, "b": 0.6}), **settings)


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1"])
@pytest.mark.parametrize("n_systems", [2, 4])
def test_a_corrected_interval_excludes_zero_exactly_if_the_pair_is_significant(metric, n_systems):
    random, verdicts = np.random.default_rng(0), []
    for _ in range(25):
        gold = random.integers(3, size=80)
        systems = [
            System(
                str(n), gold, np.where(random.random(80) < 0.03 + 0.06 * n, (gold + 1) % 3, gold)
            )
            for n in range(n_systems)
        ]
        for pair in compare(systems, metric=metric, resamples=500).pairs:
            _, _, gain, (low, high) = pair.lead
            assert (low > 0) == pair.significant and low <= gain <= high
            verdicts.append(pair.significant)
    assert 0 < sum(verdicts) < len(verdicts)
