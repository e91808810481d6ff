"""Cross-validation of an estimator, with its features fitted again in each fold."""

from typing import Any

from textclf_torch.estimators.base import Classifier
from textclf_torch.training import cross_validation
from textclf_torch.training.cross_validation import CrossValidation
from textclf_torch.training.rows import Rows

__all__ = ["CrossValidation", "cross_validate"]


def cross_validate(
    model: Classifier,
    texts: Any,
    labels: Any,
    n_folds: int = 5,
    *,
    stratified: bool = True,
    seed: int = 0,
    validation: tuple[Any, ...] | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    times: Any = None,
) -> CrossValidation:
    """Fit without each fold in turn, and score on that fold. The texts are counted once.

    Parameters
    ----------
    model : TextClassifier
        Gives the settings, and is not changed.
    texts, labels, sample_weight : as X, y and sample_weight are for `fit`
        The weights also weigh each fold's scores.
    groups, times : arrays of shape (n_rows,), optional
        The folds keep each group whole, and hold out later times, as `data.folds` makes them.
    n_folds : int
    stratified : bool
        Keep each class's share in every fold.
    seed : int
        The seed of the folds.
    validation : (texts, labels), optional
        Rows that every fit stops early by.

    Examples
    --------
    >>> cross_validate(TextClassifier(), texts * 3, labels * 3, n_folds=3).mean("accuracy")
    1.0
    """
    rows = Rows.of(model._inputs(texts, None), labels, sample_weight, groups=groups, times=times)
    held = model._validation(validation, rows.labels, rows.inputs)
    return cross_validation.cross_validate(model._settings(), rows, n_folds, stratified, seed, held)
