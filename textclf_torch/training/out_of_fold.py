"""The out-of-fold loop that cross-validation, tuning, the audit and `model=auto` all use."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from textclf_torch.data.splits import Split, folds, without_hard_rows
from textclf_torch.errors import InputError
from textclf_torch.settings.fit import FitSettings
from textclf_torch.training.rows import LabelledRows

T = TypeVar("T")


class Fold(NamedTuple, Generic[T]):
    """A split's training rows, its held-out rows, and the result of fitting the training rows."""

    split: Split
    train: LabelledRows
    held: LabelledRows
    fitted: T


def splits_of(
    rows: LabelledRows, settings: FitSettings, n_folds: int, seed: int, stratified: bool = True
) -> list[Split]:
    """Split the rows into at most `n_folds` cross-validation folds.

    Groups and copies of a text stay on one side of each split, and only a text's first copy is ever
    held out. If the rows have times, each fold holds out rows later than those it trains on.
    """
    copies = rows.copy_keys(settings)
    return folds(
        rows.targets, n_folds, seed, stratified, groups=rows.groups, times=rows.times, copies=copies
    )


def scored_splits(rows: LabelledRows, splits: Sequence[Split]) -> list[Split]:
    """Remove the `hard` rows from each split's held-out part, and drop splits that have none left.

    Those rows were chosen for labelling because a model found them difficult, so they would make a
    reported score too low.
    """
    structured = rows.groups is not None or rows.times is not None
    fair = (without_hard_rows(split, rows.hard, structured=structured) for split in splits)
    return [split for split in fair if len(split.held)]


def class_was_seen(rows: LabelledRows, splits: Sequence[Split]) -> np.ndarray:
    """Return whether the class of each held-out row occurs in the training rows of its split.

    The mask covers the held-out rows of all splits, in order. It is all true for multilabel data.
    """
    if rows.targets.ndim == 2:
        return np.ones(sum(len(split.held) for split in splits), bool)
    return np.concatenate(
        [np.isin(rows.targets[split.held], rows.targets[split.train]) for split in splits]
    )


def out_of_fold(
    rows: LabelledRows,
    splits: Sequence[Split],
    fit: Callable[[LabelledRows], T],
    purpose: str,
    verbose: bool,
) -> Iterator[Fold[T]]:
    """Call `fit` on each split's training rows, and yield the result with the held-out rows.

    A fold is fitted only when the caller asks for it, so the caller may stop early. `purpose`, such
    as "cross-validation", names the work in the progress bar and in error messages.
    """
    bar = tqdm(splits, purpose, leave=False, disable=None if verbose else True)
    for number, split in enumerate(bar, start=1):
        train, held = rows.take(split.train), rows.take(split.held)
        try:
            yield Fold(split, train, held, fit(train))
        except InputError as error:
            # The message's numbers describe this fold, and not all the user's rows.
            raise type(error)(f"In fold {number} of {purpose}: {error}") from None
