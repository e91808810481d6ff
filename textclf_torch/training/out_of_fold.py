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
    """Return up to `n_folds` splits.

    Only the first copy of a row is ever held out. With times, the earliest rows never are.
    """
    rules = {"groups": rows.groups, "times": rows.times, "copies": rows.copy_keys(settings)}
    return folds(rows.targets, n_folds, seed, stratified, **rules)


def scored_splits(rows: LabelledRows, splits: Sequence[Split]) -> list[Split]:
    """Return the splits for a score that will be reported, which hold out no hard rows."""
    structured = rows.groups is not None or rows.times is not None
    fair = (without_hard_rows(split, rows.hard, structured=structured) for split in splits)
    return [split for split in fair if len(split.held)]


def class_was_seen(rows: LabelledRows, splits: Sequence[Split]) -> np.ndarray:
    """Return whether each held-out row's class is among its split's training rows, by split."""
    if rows.targets.ndim == 2:
        return np.ones(sum(len(split.held) for split in splits), bool)
    return np.concatenate([np.isin(rows.targets[s.held], rows.targets[s.train]) for s in splits])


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
            # The message's numbers describe this fold, and not all the user's rows.
            raise type(error)(f"In fold {number} of {purpose}: {error}") from None
