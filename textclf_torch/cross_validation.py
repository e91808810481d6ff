"""Cross-validation of an estimator, with its features fitted again in each fold."""

from typing import Any

from textclf_torch.data.splits import too_few_to_test
from textclf_torch.errors import InputError
from textclf_torch.estimators.base import BaseClassifier
from textclf_torch.settings.data import DataSettings
from textclf_torch.training import cross_validation
from textclf_torch.training.cross_validation import CrossValidation
from textclf_torch.training.out_of_fold import copies_of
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
) -> CrossValidation:
    """Fit without each fold in turn, and score on that fold. The texts are counted once.

    Parameters
    ----------
    model : TextClassifier
        Gives the settings, and is not changed.
    texts, labels, sample_weight : as X, y and sample_weight are for `fit`
        The weights also weigh each fold's scores.
    groups, times : arrays of shape (n_rows,), optional
        The folds keep each group whole, and hold out later times.
    n_folds : int
    stratified : bool
        Keep each class's share in every fold.
    seed : int
        The seed of the folds.
    validation : (texts, labels), optional
        Rows that every fit stops early by.
    min_class_rows : int
        Refuse rows whose typical class has fewer distinct rows, since the score would be far off.

    Examples
    --------
    >>> more = [f"{text}, case {n}" for n in range(3) for text in texts]
    >>> cross_validate(TextClassifier(), more, labels * 3, n_folds=3).mean("accuracy")
    1.0
    """
    rows = LabelledRows.of(
        model._inputs(texts, None), labels, sample_weight, groups=groups, times=times
    )
    if few := too_few_to_test(rows.targets, copies_of(rows, model), min_class_rows):
        raise InputError(f"{few} Add rows, or set `min_class_rows=0`.")
    held = model._validation(validation, rows.labels, rows.inputs)
    return cross_validation.cross_validate(model._settings(), rows, n_folds, stratified, seed, held)
