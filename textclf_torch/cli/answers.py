"""A saved model's answers to a batch of texts, as the commands write them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.estimator import TextClassifier, load
from textclf_torch.evaluation.coverage import confidence_of
from textclf_torch.features import Counts

_MAX_ROWS, _MAX_SCORES = 8192, 4_000_000


class Answers(NamedTuple):
    """`decided` is as `Decision.decide` gives it, and `predicted` the same by name."""

    probabilities: np.ndarray
    decided: np.ndarray
    predicted: list[Any]
    confidence: np.ndarray
    has_known_feature: np.ndarray


def load_text_model(folder: str, device: str) -> TextClassifier:
    model = load(Path(folder), device)
    if not isinstance(model, TextClassifier):
        raise InputError(f"{folder} holds a LinearClassifier, which takes a matrix, not text.")
    return model


def batch_rows(model: TextClassifier) -> int:
    """Return how many texts to answer at a time, so that many labels need no more memory."""
    return max(1, min(_MAX_ROWS, _MAX_SCORES // len(model.labels_)))


def thresholds_of(model: TextClassifier) -> dict[str, float]:
    """Return the probability from which each label is given, for the labels that have one."""
    thresholds, positive = model.decision_.thresholds, model.decision_.positive
    if thresholds is None:
        return {}
    labels = model.labels_.names
    labels = labels if model.labels_.multilabel or positive is None else [labels[positive]]
    return dict(zip(labels, thresholds.tolist(), strict=True))


def answer(model: TextClassifier, texts: list[str], counts: Counts | None = None) -> Answers:
    vectorizer = model.vectorizer_
    matrix = vectorizer.transform(texts) if counts is None else vectorizer.transform_counts(counts)
    terms = vectorizer.term_matrix(texts) if vectorizer.reduce else matrix
    probabilities = model.decision_.probabilities(model.linear_.scores(matrix))
    decided = model.decision_.decide(probabilities)
    names = np.array(model.labels_.names, dtype=object)
    if decided.ndim == 1:
        predicted = names[decided].tolist()
    else:
        predicted = [names[row].tolist() for row in decided]
    confidence = confidence_of(decided, probabilities)
    return Answers(probabilities, decided, predicted, confidence, np.diff(terms.indptr) > 0)
