import pickle

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from textclf_torch.evaluation import Accumulator, evaluate, outcomes


def plain_scores(truth, guess):
    """Accuracy, macro F1, macro recall, micro F1 and label 0's F1, from 0/1 matrices."""
    hits, totals = (truth & guess).sum(axis=0), truth.sum(axis=0) + guess.sum(axis=0)
    f1 = 2 * hits / totals
    accuracy = (truth == guess).all(axis=1).mean()
    recall = hits / truth.sum(axis=0)
    return np.array([accuracy, f1.mean(), recall.mean(), 2 * hits.sum() / totals.sum(), f1[0]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_labels", "multilabel", "max_distinct"), [(4, False, 10**6), (8, True, 10**6), (8, True, 50)]
)
def test_intervals_agree_with_scipy(predictions, monkeypatch, n_labels, multilabel, max_distinct):
    monkeypatch.setattr(outcomes, "MAX_DISTINCT", max_distinct)
    gold, predicted, names, _ = predictions(600, n_labels, multilabel)
    result = evaluate(gold, predicted, names, confidence=0.9)
    truth, guess = (v if multilabel else np.eye(n_labels, dtype=bool)[v] for v in (gold, predicted))
    expected = stats.bootstrap(
        (np.arange(600),),
        lambda rows: plain_scores(truth[rows], guess[rows]),
        n_resamples=4000,
        confidence_level=0.9,
        method="percentile",
        rng=np.random.default_rng(1),
    ).confidence_interval
    interval = [
        result.intervals[key] for key in ("accuracy", "macro_f1", "macro_recall", "micro_f1")
    ]
    interval.append(result.per_class[0].intervals["f1"])
    np.testing.assert_allclose(interval, np.transpose(expected), atol=0.0035)
    assert any("random buckets" in note for note in result.notes) == (max_distinct == 50)


@pytest.mark.slow
def test_intervals_cover_the_truth_93_to_97_percent_of_the_time():
    joint = np.array([[40, 6, 4], [5, 21, 4], [3, 4, 13]]) / 100
    f1 = 2 * joint.diagonal() / (joint.sum(axis=0) + joint.sum(axis=1))
    truth = {"accuracy": joint.trace(), "macro_f1": f1.mean()}
    random = np.random.default_rng(0)
    covered = []
    for seed in range(1000):
        gold, predicted = np.divmod(random.choice(9, 1000, p=joint.ravel()), 3)
        intervals = evaluate(gold, predicted, list("abc"), resamples=1000, seed=seed).intervals
        covered.append(
            [intervals[key].low <= value <= intervals[key].high for key, value in truth.items()]
        )
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.02)


def test_per_class_intervals_are_wilsons(predictions):
    for label in evaluate(*predictions(60, 5), confidence=0.8, resamples=0).per_class:
        for key, trials in (("precision", label.predicted), ("recall", label.support)):
            expected = proportion_confint(label.hits, trials, alpha=0.2, method="wilson")
            assert label.intervals[key] == pytest.approx(expected)


def test_the_seed_alone_decides_the_intervals(predictions):
    gold, predicted, names, _ = predictions(300, 4)
    first = evaluate(gold, predicted, names, resamples=200).intervals
    assert evaluate(gold[::-1], predicted[::-1], names, resamples=200).intervals == first
    assert evaluate(gold, predicted, names, resamples=200, seed=1).intervals != first
    assert evaluate(gold, predicted, names, resamples=0).intervals == {}


@pytest.mark.parametrize("multilabel", [False, True])
def test_batches_equal_the_whole_even_when_a_label_appears_late(predictions, multilabel):
    gold, predicted, names, scores = predictions(900, 5, multilabel)
    order = np.argsort(gold[:, 4] if multilabel else gold, kind="stable")
    gold, scores = gold[order], scores[order, :4]
    predicted = np.c_[scores > 0.5, np.zeros(900, bool)] if multilabel else scores.argmax(axis=1)
    labels = np.array(names)
    accumulator = Accumulator(names[:4], resamples=200)
    for rows in np.array_split(np.arange(900), 7):
        named = ([labels[row] for row in column[rows]] for column in (gold, predicted))
        accumulator.update_labels(*named, scores[rows])
    reported = accumulator.result().to_dict()
    whole = evaluate(gold, predicted, names, scores, resamples=200).to_dict()
    for key in ("labels", "macro_f1", "intervals", "confusion_matrix", "majority_baseline"):
        assert reported[key] == whole[key]
    assert reported["coverage"] == whole["coverage"] != []
    for key in ("log_loss", "calibration_error"):
        assert reported[key] == pytest.approx(whole[key])
    for key in ("pr_auc", "roc_auc", "micro_pr_auc", "micro_roc_auc"):
        assert reported[key] == pytest.approx(whole[key], abs=0.001)
    assert reported["areas_binned"] and not whole["areas_binned"]


def test_memory_stops_growing_and_totals_stay_exact(predictions, monkeypatch):
    monkeypatch.setattr(outcomes, "MAX_DISTINCT", 1000)
    gold, predicted, names, _ = predictions(200_000, 10, multilabel=True)
    gold[:4000], predicted[:4000] = False, False
    accumulator, sizes = Accumulator(names, resamples=0), []
    for rows in np.split(np.arange(len(gold)), 4):
        accumulator.update(gold[rows], predicted[rows])
        sizes.append(len(pickle.dumps(accumulator)))
    assert sizes[-1] < 1.2 * sizes[0]
    scores = accumulator.result().scores
    assert [scores["accuracy"], scores["macro_f1"]] == pytest.approx(
        plain_scores(gold, predicted)[:2]
    )
