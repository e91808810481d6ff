"""Split rows with a seed, using only their labels and any groups, times and copies.

`labels` is a label for each row, a list of labels for each row, or a 0/1 matrix (dense or sparse).
A multilabel row is stratified by its rarest label.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from textclf_torch._core.copies import first_copies
from textclf_torch._core.formatting import count_of
from textclf_torch._core.groups import group_numbers
from textclf_torch._core.times import time_numbers
from textclf_torch.data.copies import as_keys
from textclf_torch.errors import InputError

Indices = NDArray[np.int64]


class Split(NamedTuple):
    """The indices of the training rows and of the held-out rows, each in ascending order."""

    train: Indices
    held: Indices


def holdout(
    labels: Any,
    fraction: float,
    seed: int,
    *,
    groups: Any = None,
    times: Any = None,
    copies: Any = None,
) -> Split:
    """Hold out a share of each class, and always leave a class one row to train on.

    Parameters
    ----------
    labels
        A label or a list of labels for each row, or a 0/1 matrix.
    fraction
        The share of rows to hold out, between 0 and 1.
    seed
        The seed that chooses the held-out rows.
    groups
        A value for each row. Rows with the same value stay on one side.
    times
        A number or a date for each row. The latest rows are held out, whatever their classes.
        With `groups` too, rows are dropped until every training row precedes every held-out row.
    copies
        Each row's text. Texts are copies if they differ only in case, spacing, links, handles,
        numbers, punctuation or a few words. No copy of a training row is held out, and of a
        held-out row's copies only the first is kept.

    Examples
    --------
    >>> split = holdout(["a", "b"] * 5, 0.2, seed=0)
    >>> len(split.train), len(split.held)
    (8, 2)
    """
    if not 0 < fraction < 1:
        raise InputError(f"The share of rows to hold out must be between 0 and 1, not {fraction}.")
    strata, rng = _strata(labels), _generator(seed)
    if copies is not None:
        split = partial(holdout, fraction=fraction, seed=seed, groups=groups, times=times)
        return _split_copies(strata, copies, groups, times, lambda y: [split(y)])[0]
    if times is not None:
        return _split_by_time(len(strata), groups, times, np.array([1 - fraction]))[0]
    if groups is not None:
        from textclf_torch.data.structured_splits import hold_out_groups

        held = hold_out_groups(strata, group_numbers(groups, len(strata)), fraction, rng)
        return Split(np.flatnonzero(~held), np.flatnonzero(held))
    sizes = np.bincount(strata)
    quotas = _quotas(sizes, fraction, rng)
    if not quotas.any():
        raise InputError("No row can be held out, since no class has two. Add more rows.")
    order = _shuffle_within(strata, rng)
    ranks = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    held = ranks < np.repeat(quotas, sizes)
    return Split(np.sort(order[~held]), np.sort(order[held]))


def folds(
    labels: Any,
    n_folds: int,
    seed: int,
    stratified: bool = True,
    *,
    groups: Any = None,
    times: Any = None,
    copies: Any = None,
) -> list[Split]:
    """Return splits that hold each row out once, and differ in size by at most one row.

    Parameters
    ----------
    labels, seed, copies
        As for `holdout`. With `copies`, too few distinct rows give fewer splits.
    n_folds
        The number of splits, from 2 to the number of rows.
    stratified
        Spread each class evenly over the folds.
    groups
        A value for each row. Rows with the same value share a fold, so sizes differ more.
    times
        A number or a date for each row. The rows are cut into `n_folds + 1` periods. Each split
        tests on one and trains on the earlier ones. Too few groups or times give fewer splits.

    Examples
    --------
    >>> [len(split.held) for split in folds(["a", "b"] * 5, 3, seed=0)]
    [4, 3, 3]
    """
    strata = _strata(labels)
    if not 2 <= n_folds <= len(strata):
        raise InputError(
            f"Cannot make {n_folds} folds of {len(strata):,} rows. "
            "Set `n_folds=` to at least 2, and at most the number of rows."
        )
    if copies is not None:
        split = partial(folds, seed=seed, stratified=stratified, groups=groups, times=times)
        return _split_copies(
            strata, copies, groups, times, lambda y: split(y, min(n_folds, len(y)))
        )
    if times is not None:
        return _split_by_time(len(strata), groups, times, np.arange(1, n_folds + 1) / (n_folds + 1))
    strata, rng = strata if stratified else np.zeros_like(strata), _generator(seed)
    if groups is None:
        fold = np.empty_like(strata)
        fold[_shuffle_within(strata, rng)] = np.arange(len(strata)) % n_folds
    else:
        from textclf_torch.data.structured_splits import group_folds

        fold = group_folds(strata, group_numbers(groups, len(strata)), n_folds, rng)
        if (n_folds := int(fold.max()) + 1) < 2:
            raise InputError(
                f"All {len(fold):,} rows have the same group, so none can be held out."
            )
    return [Split(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(n_folds)]


def without_hard_rows(split: Split, hard: Any, *, structured: bool) -> Split:
    """Take the rows that were chosen for being hard out of the held-out side. They score too low.

    They train instead, unless the split is `structured` by groups or times. They may then share a
    group or a time with the held-out rows, and are left out.
    """
    if hard is None or not np.any(hard):
        return split
    barred = np.asarray(hard)[split.held]
    train = split.train if structured else np.union1d(split.train, split.held[barred])
    return Split(train, split.held[~barred])


def too_few_to_test(labels: Any, copies: Any, least: int) -> str | None:
    """Return a reason not to test, if the median row's class has under `least` distinct rows."""
    if getattr(labels, "ndim", 1) == 2:
        labels = [row.nonzero()[0] for row in labels]
    rows = range(len(labels)) if copies is None else np.unique(first_copies(copies)).tolist()
    # A multilabel row counts once for each of its labels.
    lists = isinstance(labels[0], list | np.ndarray)
    listed = (labels[row] if lists else [labels[row]] for row in rows)
    sizes = np.array(sorted(Counter(chain.from_iterable(listed)).values()) or [0])
    if (typical := int(sizes[np.searchsorted(sizes.cumsum(), sizes.sum() / 2)])) >= least:
        return None
    reason = (
        f"There are too few rows to test: the typical class has {count_of(typical, 'distinct row')}"
        f", and with fewer than {least} the score of held-out rows is far too low."
    )
    if 2 * len(rows) > len(labels):
        return reason
    return (
        f"{reason} The {len(labels):,} rows are copies or near-copies of only "
        f"{count_of(len(rows), 'text')}, as happens with texts made from a few templates. If the "
        "details in which they differ decide the label, set `group_near_duplicates=False`."
    )


def _split_copies(
    strata: Indices, copies: Any, groups: Any, times: Any, split: Callable[[Indices], list[Split]]
) -> list[Split]:
    """Call `split` on the strata, and keep all copies of a text on one side of each result."""
    if len(copies) != len(strata):
        raise InputError(f"`copies` must have a value for each of the {len(strata):,} rows.")
    firsts = first_copies(as_keys(copies))
    if len(distinct := np.unique(firsts)) in (1, len(strata)):
        return split(strata)
    if groups is None and times is None:
        return [
            Split(np.flatnonzero(np.isin(firsts, distinct[train])), distinct[held])
            for train, held in split(strata[distinct])
        ]
    # Merging the groups that share a text could leave one group, so held-out copies are dropped.
    splits = []
    for train, held in split(strata):
        held = held[~np.isin(firsts[held], firsts[train])]
        if len(held):
            once = np.unique(firsts[held], return_index=True)[1]
            splits.append(Split(train, np.sort(held[once])))
    if not splits:
        raise InputError(
            "Every row that could be held out is a copy of a training row. Give more varied texts, "
            "or set `group_duplicates=False` to test on copies."
        )
    return splits


def _split_by_time(n_rows: int, groups: Any, times: Any, cuts: np.ndarray) -> list[Split]:
    from textclf_torch.data.structured_splits import forward_splits

    groups = None if groups is None else group_numbers(groups, n_rows)
    masks = forward_splits(time_numbers(times, n_rows), groups, cuts)
    return [Split(np.flatnonzero(train), np.flatnonzero(held)) for train, held in masks]


def _generator(seed: int) -> np.random.Generator:
    if seed < 0:
        raise InputError(f"A seed must be 0 or more, not {seed}.")
    return np.random.default_rng(seed)


def _shuffle_within(strata: Indices, rng: np.random.Generator) -> Indices:
    shuffled = rng.permutation(len(strata))
    return shuffled[np.argsort(strata[shuffled], kind="stable")]


def _quotas(sizes: Indices, fraction: float, rng: np.random.Generator) -> Indices:
    """Share the held-out rows among strata by largest remainder, with ties drawn at random."""
    exact = sizes * fraction
    quotas = np.minimum(exact.astype(np.int64), sizes - 1)
    spare = max(1, round(float(exact.sum()))) - int(quotas.sum())
    order = np.lexsort((rng.random(len(sizes)), quotas - exact))
    quotas[order[(quotas < sizes - 1)[order]][:spare]] += 1
    return quotas


def _strata(labels: Any) -> Indices:
    """Number the strata by first appearance, so that recoding the labels gives the same split."""
    if getattr(labels, "ndim", 1) == 2:
        matrix = labels if hasattr(labels, "tocsr") else np.asarray(labels)
        rows, columns = matrix.nonzero()
        return _factorize(_rarest(rows, columns, matrix.shape[0]).tolist())
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if not values or not isinstance(values[0], list | tuple | set | frozenset | np.ndarray):
        return _factorize(values)
    rows = np.repeat(np.arange(len(values)), [len(row) for row in values])
    columns = np.unique(list(chain.from_iterable(values)), return_inverse=True)[1]
    return _factorize(_rarest(rows, columns, len(values)).tolist())


def _factorize(values: list[Any]) -> Indices:
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return np.fromiter(map(codes.__getitem__, values), np.int64, len(values))


def _rarest(rows: Indices, columns: Indices, n_rows: int) -> Indices:
    """Return the frequency rank of each row's rarest label. Rows with none share a last rank."""
    ranks = np.argsort(np.argsort(np.bincount(columns), kind="stable"))
    rarest = np.full(n_rows, len(ranks))
    np.minimum.at(rarest, rows, ranks[columns])
    return rarest
