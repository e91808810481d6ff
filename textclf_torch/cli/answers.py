"""A saved model's answers to a batch of texts, as the commands write them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.estimator import TextClassifier, load
from textclf_torch.features import Counts

_MAX_ROWS, _MAX_SCORES = 8192, 4_000_000


class Answers(NamedTuple):
    """`decided` is as `Decision.decide` gives it, and `predicted` the same by name.

    Confidence is the probability of the predicted label. With several labels it is the lowest of
    theirs, and with none it is one less the highest probability.
    """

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


def answer(model: TextClassifier, texts: list[str], counts: Counts | None = None) -> Answers:
    vectorizer = model.vectorizer_
    matrix = vectorizer.transform(texts) if counts is None else vectorizer.transform_counts(counts)
    terms = vectorizer.term_matrix(texts) if vectorizer.reduce else matrix
    probabilities = model.decision_.probabilities(model.linear_.scores(matrix))
    decided = model.decision_.decide(probabilities)
    names = np.array(model.labels_.names, dtype=object)
    if decided.ndim == 1:
        predicted = names[decided].tolist()
        confidence = probabilities[np.arange(len(texts)), decided]
    else:
        predicted = [names[row].tolist() for row in decided]
        lowest = np.where(decided, probabilities, 1).min(1)
        confidence = np.where(decided.any(1), lowest, 1 - probabilities.max(1))
    return Answers(probabilities, decided, predicted, confidence, np.diff(terms.indptr) > 0)
