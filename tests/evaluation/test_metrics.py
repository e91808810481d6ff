import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.calibration import calibration_curve

from textclf_torch.errors import InputError
from textclf_torch.evaluation import encode, evaluate, evaluation_summary, quick_scores
from textclf_torch.evaluation.scores import SCORE_FUNCTIONS

TASKS = [(2, False), (7, False), (6, True)]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(("n_labels", "multilabel"), TASKS)
def test_counted_scores_equal_sklearn(predictions, n_labels, multilabel):
    gold, predicted, names, _ = predictions(400, n_labels, multilabel)
    reported = evaluate(gold, predicted, names, beta=0.5, resamples=0).to_dict()
    assert reported["accuracy"] == pytest.approx(metrics.accuracy_score(gold, predicted))
    for average in ("micro", "macro", None):
        expected = metrics.precision_recall_fscore_support(
            gold, predicted, beta=0.5, average=average
        )[:3]
        expected += (metrics.f1_score(gold, predicted, average=average),)
        for key, value in zip(("precision", "recall", "fbeta", "f1"), expected, strict=True):
            each = [label[key] for label in reported["per_class"].values()]
            assert (reported[f"{average}_{key}"] if average else each) == pytest.approx(value)
    matrix = metrics.multilabel_confusion_matrix if multilabel else metrics.confusion_matrix
    assert reported["confusion_matrix"] == matrix(gold, predicted).tolist()
    quick = quick_scores(gold, predicted, n_labels)
    assert quick == pytest.approx(
        {key: reported[key] for key in ("accuracy", "micro_f1", "macro_f1")}
    )


@pytest.mark.parametrize(("n_labels", "multilabel"), TASKS)
def test_weighted_quick_scores_equal_sklearn(predictions, n_labels, multilabel):
    gold, predicted, _, _ = predictions(400, n_labels, multilabel)
    weights = np.random.default_rng(0).exponential(size=400)
    expected = {"accuracy": metrics.accuracy_score(gold, predicted, sample_weight=weights)} | {
        f"{average}_f1": metrics.f1_score(gold, predicted, average=average, sample_weight=weights)
        for average in ("micro", "macro")
    }
    assert quick_scores(gold, predicted, n_labels, weights) == pytest.approx(expected)


def test_weight_zero_equals_a_dropped_row_and_two_a_duplicated_one():
    weighted = quick_scores([0, 1, 1, 2], [0, 0, 1, 2], 3, sample_weight=[2, 1, 1, 0])
    assert weighted == pytest.approx(quick_scores([0, 0, 1, 1], [0, 0, 0, 1], 3))


@pytest.mark.parametrize("weights", [[1], [1, -1], [1, np.nan], [1, np.inf]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="sample_weight"):
        quick_scores([0, 1], [0, 1], 2, weights)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=12))
def test_macro_average_skips_absent_labels_as_sklearn_does(rows):
    gold, predicted = np.array(rows).T
    reported = evaluate(
        gold, predicted, list("abcdef"), np.eye(6)[predicted], resamples=5
    ).to_dict()
    assert reported["macro_f1"] == pytest.approx(metrics.f1_score(gold, predicted, average="macro"))
    assert reported["macro_labels"] == ["abcdef"[label] for label in np.unique(rows)]
    assert json.loads(json.dumps(reported, allow_nan=False)) == reported


@pytest.mark.parametrize(("n_labels", "multilabel"), TASKS[1:])
def test_areas_and_log_loss_equal_sklearn(predictions, n_labels, multilabel):
    gold, predicted, names, scores = predictions(400, n_labels, multilabel)
    reported = evaluate(gold, predicted, names, scores, resamples=0).to_dict()
    truth = gold if multilabel else np.eye(n_labels)[gold]
    for prefix, average in (("", "macro"), ("micro_", "micro")):
        pr = metrics.average_precision_score(truth, scores, average=average)
        roc = metrics.roc_auc_score(truth, scores, average=average)
        assert (reported[f"{prefix}pr_auc"], reported[f"{prefix}roc_auc"]) == pytest.approx(
            (pr, roc)
        )
    loss = metrics.log_loss(*((gold.ravel(), scores.ravel()) if multilabel else (gold, scores)))
    assert reported["log_loss"] == pytest.approx(loss)


@pytest.mark.parametrize(("positive", "column"), [(None, 1), ("label0", 0)])
def test_binary_curves_are_those_of_the_positive_class(predictions, positive, column):
    gold, predicted, names, scores = predictions(400, 2)
    result = evaluate(gold, predicted, names, scores, positive=positive, resamples=0)
    truth, stated, areas = gold == column, scores[:, column], result.probabilities
    assert result.positive == names[column]
    assert areas.pr_auc == pytest.approx(metrics.average_precision_score(truth, stated))
    assert areas.roc_auc == pytest.approx(metrics.roc_auc_score(truth, stated))
    precision, recall, _ = metrics.precision_recall_curve(truth, stated)
    assert set(areas.pr_curve) <= set(zip(recall, precision, strict=True))
    frequency, probability = calibration_curve(truth, stated, n_bins=10)
    np.testing.assert_allclose(np.array(areas.calibration)[:, :2], np.c_[probability, frequency])


def test_calibration_error_weighs_each_bin_by_its_rows():
    scores = np.array([[0.95, 0.05, 0]] * 3 + [[0.2, 0.55, 0.25]])
    result = evaluate([0, 0, 2, 1], scores.argmax(axis=1), list("abc"), scores, resamples=0)
    assert result.probabilities.calibration_error == pytest.approx(
        0.75 * (0.95 - 2 / 3) + 0.25 * (1 - 0.55)
    )


@pytest.mark.parametrize(("n_labels", "multilabel"), TASKS)
def test_baseline_scores_a_constant_answer(predictions, n_labels, multilabel):
    gold, predicted, names, _ = predictions(400, n_labels, multilabel)
    constant = np.zeros_like(gold)
    if multilabel:
        sets, counts = np.unique(gold, axis=0, return_counts=True)
        constant[:] = sets[counts.argmax()]
    baseline = evaluate(gold, predicted, names, resamples=0).baseline
    assert baseline.label == ("(no label)" if multilabel else "label0")
    assert baseline.accuracy == pytest.approx(metrics.accuracy_score(gold, constant))
    assert baseline.macro_f1 == pytest.approx(metrics.f1_score(gold, constant, average="macro"))


def test_unseen_label_is_appended_and_counts_as_wrong():
    encoded = encode(["spam", "ham", "eggs"], ["spam", "ham", "ham"], ["ham", "spam"])
    result = evaluate(*encoded, np.array([[0.1, 0.9], [0.8, 0.2], [0.6, 0.4]]))
    assert result.names == ["ham", "spam", "eggs"]
    assert result.positive == "spam"
    assert result.scores["accuracy"] == pytest.approx(2 / 3)
    assert result.notes[0] in evaluation_summary(result) and "training" in result.notes[0]


def test_multilabel_confusions_pair_a_missed_label_with_a_wrong_one():
    encoded = encode([["a", "b"], [], ["c", "c"]], [["a", "c"], ["b"], "c"])
    assert encoded.gold.tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]
    assert evaluate(*encoded).most_confused(5) == [("b", "c", 1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gold": [], "predicted": []}, "no test rows"),
        ({"predicted": [0]}, "one prediction for each"),
        ({"predicted": [0, 2]}, "indices below 2"),
        ({"probabilities": [[np.nan, 1], [0, 1]]}, "between 0 and 1"),
        ({"probabilities": [[0.5, 0.5]]}, "Give 2 rows"),
        ({"positive": "c"}, "not a label"),
        ({"confidence": 95}, "`confidence=95`.*a fraction such as 0.95"),
        ({"resamples": -1}, "`resamples=-1`"),
        ({"beta": 0}, "`beta=0`"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"gold": [0, 1], "predicted": [1, 1], "names": ["a", "b"]} | change)


def test_summary_aligns_chinese_and_spells_out_control_characters():
    labels = ["好评", "\x1b[2J\n", "x" * 200]
    summary = evaluation_summary(evaluate(*encode(labels, labels)))
    table = summary.split("\n\n")[3].splitlines()
    # In GBK a Chinese character takes two bytes, as it takes two columns.
    assert len(table) == 4
    assert len({len(line.encode("gbk")) for line in table}) == 1
    assert "\x1b" not in summary
    assert max(map(len, table)) < 80


def test_summary_stays_short_with_736_labels(predictions):
    result = evaluate(*predictions(300, 736, multilabel=True), resamples=20)
    assert len(evaluation_summary(result).splitlines()) < 45


@pytest.mark.parametrize(("n_labels", "multilabel"), TASKS)
def test_coverage_counts_the_rows_that_reach_each_confidence(predictions, n_labels, multilabel):
    gold, predicted, names, scores = predictions(400, n_labels, multilabel)
    rows = [
        (min(np.atleast_1d(row[guess]), default=1 - row.max()), np.array_equal(truth, guess))
        for truth, guess, row in zip(gold, predicted, scores, strict=True)
    ]
    reported = evaluate(gold, predicted, names, scores, resamples=0).to_dict()
    assert reported["coverage"][0]["accuracy"] == reported["accuracy"]
    for level in reported["coverage"]:
        kept = [right for confidence, right in rows if confidence >= level["min_confidence"]]
        assert (level["rows"], level["coverage"]) == (len(kept), len(kept) / 400)
        assert level["accuracy"] == (np.mean(kept) if kept else None)


def test_a_perfect_tiny_test_set_is_not_passed_off_as_certain():
    summary = evaluation_summary(evaluate(*encode(["a"], ["a"], ["a", "b"])))
    assert "1 row," in summary and "1.000  [0.207, 1.000]" in summary


def test_among_labels_of_one_size_the_summary_shows_the_weakest():
    gold = [f"label{number:02}" for number in range(30)]
    assert "label29" in evaluation_summary(evaluate(*encode(gold, [*gold[:29], gold[0]])))


@pytest.mark.parametrize("groups", [None, np.arange(200) // 2])
def test_a_new_score_function_gets_a_value_and_an_interval(predictions, monkeypatch, groups):
    def hamming_loss(counts):
        errors = counts.predicted + counts.support - 2 * counts.hits
        return errors.mean(axis=-1) / counts.rows

    monkeypatch.setitem(SCORE_FUNCTIONS, "hamming_loss", hamming_loss)
    gold, predicted, names, _ = predictions(200, 4, multilabel=True)
    result = evaluate(gold, predicted, names, resamples=200, groups=groups).to_dict()
    low, high = result["intervals"]["hamming_loss"]
    assert result["hamming_loss"] == pytest.approx(metrics.hamming_loss(gold, predicted))
    assert low < result["hamming_loss"] < high
