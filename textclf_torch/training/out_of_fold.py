"""The one out-of-fold loop, under cross-validation, threshold tuning and `model=auto`."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from textclf_torch.data import Split, folds
from textclf_torch.errors import InputError
from textclf_torch.training.rows import Rows

T = TypeVar("T")


def splits_of(rows: Rows, n_folds: int, seed: int, stratified: bool = True) -> list[Split]:
    """Return up to `n_folds` splits. With times, the earliest rows are held out in none."""
    return folds(rows.targets, n_folds, seed, stratified, groups=rows.groups, times=rows.times)


def class_was_seen(rows: Rows, splits: Sequence[Split]) -> np.ndarray:
    """Return, for each split's held-out rows in turn, whether it trains on that row's class."""
    if rows.targets.ndim == 2:
        return np.ones(sum(len(split.held) for split in splits), bool)
    return np.concatenate([np.isin(rows.targets[held], rows.targets[own]) for own, held in splits])


def out_of_fold(
    rows: Rows,
    splits: Sequence[Split],
    work: Callable[[Rows, Rows], T],
    purpose: str,
    verbose: bool,
) -> Iterator[T]:
    """Yield work(training rows, held-out rows) for each split. A caller may stop early."""
    bar = tqdm(splits, purpose, leave=False, disable=None if verbose else True)
    for number, (train, held) in enumerate(bar, start=1):
        try:
            yield work(rows.take(train), rows.take(held))
        except InputError as error:
            # Its figures are those of the fold, not of all the user's rows.
            raise type(error)(f"In fold {number} of {purpose}: {error}") from None
