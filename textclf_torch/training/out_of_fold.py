"""The one out-of-fold loop, under cross-validation, threshold tuning and `model=auto`."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

from textclf_torch.data import Split, folds
from textclf_torch.errors import InputError
from textclf_torch.training.rows import Rows

T = TypeVar("T")


def splits_of(rows: Rows, n_folds: int, seed: int, stratified: bool = True) -> list[Split]:
    return folds(rows.targets, n_folds, seed, stratified)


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
