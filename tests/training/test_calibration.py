import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from textclf_torch import LinearClassifier, TextClassifier, load
from textclf_torch._core.labels import LabelSet
from textclf_torch.errors import DataWarning
from textclf_torch.model.decision import Decision
from textclf_torch.settings.fit import FitSettings
from textclf_torch.training.thresholds import HeldOut, ThresholdTuner


@pytest.fixture(scope="module")
def rows(corpus):
    return corpus(900), corpus(3000, seed=1)


def scores(model, rows):
    return model.evaluate(*rows, resamples=0).to_dict()


@pytest.mark.parametrize("name", ["logistic", "ovr", "svm", "nbsvm", "naive_bayes"])
def test_calibrated_probabilities_come_true(rows, name, tmp_path):
    train, test = rows
    before = scores(TextClassifier(model=name).fit(*train), test)
    TextClassifier(model=name, calibrate=True).fit(*train).save(tmp_path)
    after = scores(load(tmp_path), test)
    assert after["calibration_error"] < min(0.06, before["calibration_error"])
    assert after["log_loss"] < before["log_loss"]
    assert after["accuracy"] > before["accuracy"] - 0.015


def test_two_classes_get_platts_scaling_on_the_validation_rows(problem):
    X, y = problem(2, 6000)
    train, held = (X[:300], y[:300]), (X[300:], y[300:])
    margins = LinearClassifier(model="svm").fit(*train).decision_function(held[0])[:, None]
    expected = LogisticRegression(C=1e6).fit(margins, held[1]).predict_proba(margins)
    model = LinearClassifier(model="svm", calibrate=True).fit(*train, validation=held)
    assert model.predict_proba(held[0]) == pytest.approx(expected, abs=0.01)


def test_several_labels_are_calibrated_before_their_thresholds_are_tuned(problem):
    X, y = problem(4, 4000, multilabel=True)
    before, after = (
        scores(
            LinearClassifier(model="svm", calibrate=on).fit(X[:800], y[:800]), (X[800:], y[800:])
        )
        for on in (False, True)
    )
    assert after["calibration_error"] < min(0.02, before["calibration_error"])
    assert after["micro_f1"] > before["micro_f1"] - 0.01


def test_classes_of_one_row_and_unseen_validation_labels_do_no_harm(rows):
    texts, labels = ["good", "bad", "so so"], ["yes", "no", "maybe"]
    with pytest.warns(DataWarning, match="target_accuracy"):
        tiny = TextClassifier(features=None, calibrate=True, target_accuracy=0.9)
        tiny.fit([f"it is {text}" for text in texts], labels)
    assert np.isfinite(tiny.predict_proba(texts)).all()
    train, (texts, labels) = rows
    held = texts[:900], ["new"] * 300 + labels[300:900]
    model = TextClassifier(calibrate=True).fit(*train, validation=held)
    assert scores(model, rows[1])["calibration_error"] < 0.05


@pytest.mark.parametrize("settings", [{}, {"model": "svm", "calibrate": True}, {"model": "auto"}])
def test_the_answers_to_new_rows_reach_the_target(rows, settings, tmp_path):
    train, (texts, labels) = rows
    TextClassifier(target_accuracy=0.85, **settings).fit(*train).save(tmp_path)
    model = load(tmp_path)
    pairs = zip(model.predict(texts), labels, strict=True)
    right = [given == label for given, label in pairs if given is not None]
    assert np.mean(right) == pytest.approx(0.85, abs=0.05) and model.score(texts, labels) < 0.8
    answered = scores(model, rows[1])["answered"]
    assert (answered["rows"], answered["accuracy"]) == (len(right), np.mean(right))
    assert None not in model.predict(texts, min_confidence=0).tolist()


def test_the_level_is_the_lowest_that_supports_the_target():
    def level(link, held, target):
        labels = LabelSet.of([[0], [1]] if link == "multilabel" else [0, 1])
        tuner = ThresholdTuner(FitSettings(target_accuracy=target, threshold=0.5), labels)
        return tuner.apply(Decision(link), held)[0].min_confidence

    confidence = np.repeat([0.95, 0.9, 0.8, 0.7, 0.6, 0.55], 500)
    gold, weights = np.repeat([1, 1, 0, 1, 0, 0], 500), np.ones(3000)
    held = HeldOut(np.c_[1 - confidence, confidence], gold, weights)
    assert level("binary", held, 0.7) == pytest.approx(0.65)
    assert level("binary", held, 0.75) == pytest.approx(0.85)
    heavy = held._replace(weights=np.repeat([1, 1, 5, 1, 1, 1], 500))
    assert level("binary", heavy, 0.7) == pytest.approx(0.85)
    tags = np.repeat([[0.9, 0.1], [0.8, 0.7]], 1500, 0), np.repeat([[True, False]], 3000, 0)
    assert level("multilabel", HeldOut(*tags, weights), 0.9) == pytest.approx(0.8)
