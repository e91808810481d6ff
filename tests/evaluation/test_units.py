"""Intervals and targets count independent units, and repeated rows add no certainty."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import fbeta_score
from statsmodels.stats.proportion import proportion_confint

from textclf_torch import TextClassifier
from textclf_torch._core.copies import text_hash
from textclf_torch.evaluation import System, compare, encode, evaluate
from textclf_torch.evaluation.units import Units
from textclf_torch.training import target_thresholds


def width(interval):
    return interval[1] - interval[0]


@pytest.fixture(scope="module")
def repeated(noisy):
    """A model, and 100 test texts that each come 20 times with another number."""
    model = TextClassifier().fit(*noisy(300))
    texts, labels = noisy(100, seed=1)
    rows = [
        (f"{text} #{n}", label)
        for n in range(20)
        for text, label in zip(texts, labels, strict=True)
    ]
    n_right = round(100 * model.score(texts, labels))
    return model, rows, width(proportion_confint(n_right, 100, method="wilson"))


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_test_file_of_repeats_gets_the_interval_of_its_distinct_texts(
    run, repeated, write_csv, streaming
):
    model, rows, expected = repeated
    model.save("model")
    settings = f"data.test={write_csv('test.csv', rows)}", f"data.streaming={streaming}"
    test = run("evaluate", "model=model", *settings, folder="scored").metrics["test"]
    assert test["rows"] == 2000
    assert width(test["intervals"]["accuracy"]) == pytest.approx(expected, rel=0.2)


def test_an_estimator_and_a_comparison_count_repeats_once_too(repeated):
    model, rows, expected = repeated
    texts, labels = map(list, zip(*rows, strict=True))
    assert width(model.evaluate(texts, labels).intervals["accuracy"]) == pytest.approx(
        expected, rel=0.2
    )
    systems = [System(name, labels, model.predict(texts), texts=texts) for name in "ab"]
    interval = compare(systems, resamples=1000).systems[0].intervals["accuracy"]
    assert width(interval) == pytest.approx(expected, rel=0.2)


def test_a_few_copies_leave_rows_as_the_units():
    keys = np.arange(1, 1001, dtype=np.uint64)
    assert Units.of(1000, None, keys.clip(max=998)).are_rows
    assert len(Units.of(1000, None, keys.clip(max=900))) == 900


@pytest.mark.parametrize("grouped", [True, False])
def test_a_recall_target_holds_when_each_author_has_thirty_rows(grouped):
    random, n_missed = np.random.default_rng(0), 0
    for _ in range(300):
        authors = np.repeat(np.arange(60), 30)
        scores = 0.95 * random.normal(size=60)[authors] + 0.31 * random.normal(size=1800)
        arrays = norm.cdf(scores), np.ones(1800, bool), np.ones(1800)
        choice = target_thresholds.for_recall(*arrays, 0.9, authors if grouped else None)
        n_missed += 1 - choice.threshold < 0.9
    # A margin of one standard error misses 16% of the time.
    assert n_missed / 300 < 0.22 if grouped else n_missed / 300 > 0.35


@pytest.mark.slow
def test_f2_gets_its_own_interval():
    gold = np.repeat([1, 1, 0, 0], [90, 10, 200, 300])
    predicted = np.repeat([1, 0, 1, 0], [90, 10, 200, 300])
    result = evaluate(gold, predicted, ["0", "1"], beta=2, resamples=2000)
    random = np.random.default_rng(0)
    draws = random.integers(600, size=(400, 600))
    for interval, average in (
        (result.per_class[1].intervals["fbeta"], "binary"),
        (result.intervals["macro_fbeta"], "macro"),
    ):
        scores = [fbeta_score(gold[i], predicted[i], beta=2, average=average) for i in draws]
        assert interval == pytest.approx(np.quantile(scores, [0.025, 0.975]), abs=0.015)


def test_a_multilabel_abstention_is_wrong_even_if_no_label_is_true():
    gold, answers = [["a"], [], []], [["a"], [], None]
    assert evaluate(*encode(gold, answers)).scores["accuracy"] == pytest.approx(2 / 3)
    result = compare([System("sure", gold, gold), System("unsure", gold, answers)])
    assert result.systems[1].scores["accuracy"] == pytest.approx(2 / 3)


def test_compare_counts_copies_as_units_if_they_are_coarser_than_the_groups():
    gold, texts = ["a", "b"] * 50, ["first text", "second one", "a third", "the fourth"] * 25
    systems = [
        System(name, gold, predicted, list(map(text_hash, texts)), range(100), texts)
        for name, predicted in (("old", gold), ("new", ["a"] * 100))
    ]
    assert not compare(systems).pairs[0].significant
