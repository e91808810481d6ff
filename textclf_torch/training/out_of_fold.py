"""The one out-of-fold loop, under cross-validation, tuning, the audit and `model=auto`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from textclf_torch.data.splits import Split, folds
from textclf_torch.errors import InputError
from textclf_torch.settings.fit import FitSettings
from textclf_torch.training.rows import LabelledRows

T = TypeVar("T")


class Fold(NamedTuple, Generic[T]):
    """What was `fitted` on the `train` rows of a split, and the rows that it has not seen."""

    split: Split
    train: LabelledRows
    held: LabelledRows
    fitted: T


def splits_of(
    rows: LabelledRows, settings: FitSettings, n_folds: int, seed: int, stratified: bool = True
) -> list[Split]:
    """Return up to `n_folds` splits.

    A row's later copies are held out in none. With times, neither are the earliest rows.
    """
    apart = {"groups": rows.groups, "times": rows.times, "copies": copies_of(rows, settings)}
    return folds(rows.targets, n_folds, seed, stratified, **apart)


def copies_of(rows: LabelledRows, settings: FitSettings) -> np.ndarray | None:
    """Return the keys by which splits keep copies together, unless the settings turn that off."""
    return rows.copy_keys if settings.group_duplicates else None


def class_was_seen(rows: LabelledRows, splits: Sequence[Split]) -> np.ndarray:
    """Return, for each split's held-out rows in turn, whether it trains on that row's class."""
    if rows.targets.ndim == 2:
        return np.ones(sum(len(split.held) for split in splits), bool)
    return np.concatenate([np.isin(rows.targets[held], rows.targets[own]) for own, held in splits])


def out_of_fold(
    rows: LabelledRows,
    splits: Sequence[Split],
    fit: Callable[[LabelledRows], T],
    purpose: str,
    verbose: bool,
) -> Iterator[Fold[T]]:
    """Fit on each split's training rows alone, so a fold learns its own vocabulary and IDF.

    A fold is fitted only when it is asked for, so a caller may stop early.
    """
    bar = tqdm(splits, purpose, leave=False, disable=None if verbose else True)
    for number, split in enumerate(bar, start=1):
        train, held = rows.take(split.train), rows.take(split.held)
        try:
            yield Fold(split, train, held, fit(train))
        except InputError as error:
            # Its figures are those of the fold, not of all the user's rows.
            raise type(error)(f"In fold {number} of {purpose}: {error}") from None
