"""Cross-validation of an estimator, with its features fitted again in each fold."""

from typing import Any

from textclf_torch.data.splits import too_few_to_test
from textclf_torch.errors import InputError
from textclf_torch.estimators.base import BaseClassifier
from textclf_torch.settings.data import DataSettings
from textclf_torch.training import cross_validation as training
from textclf_torch.training.rows import LabelledRows

__all__ = ["cross_validate"]


def cross_validate(
    model: BaseClassifier,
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
    min_class_rows: int = DataSettings.min_class_rows,
) -> training.CrossValidation:
    """Run k-fold cross-validation. The texts are tokenized only once, for all the folds.

    Parameters
    ----------
    model : TextClassifier
        The estimator whose settings are used. It is not changed.
    texts, labels, sample_weight : the same as X, y and sample_weight of `fit`
        The weights also apply to each fold's scores.
    groups, times : arrays of shape (n_rows,), optional
        With `groups`, rows of the same group stay in one fold. With `times`, each fold's held-out
        rows are later than its training rows.
    n_folds : int
        The number of folds.
    stratified : bool
        Keep each class's share in every fold.
    seed : int
        The seed of the folds.
    validation : (texts, labels), optional
        The rows that every fold's fit uses for early stopping.
    min_class_rows : int
        Raise InputError if at least half of the distinct rows are in classes with fewer distinct
        rows than this, because the scores would then be far too low. 0 turns the check off.

    Examples
    --------
    >>> more = [f"{text} {when}" for when in ("just now", "last week", "as ever") for text in texts]
    >>> cross_validate(TextClassifier(), more, labels * 3, n_folds=3).mean("accuracy")
    1.0
    """
    inputs = model._inputs(texts, None)
    rows = LabelledRows.of(inputs, labels, sample_weight, groups=groups, times=times)
    if reason := too_few_to_test(rows.targets, rows.copy_keys(model), min_class_rows):
        raise InputError(f"{reason} Add rows, or set `min_class_rows=0`.")
    held_out = model._validation(validation, rows.labels, rows.inputs)
    return training.cross_validate(model._settings(), rows, n_folds, stratified, seed, held_out)
