"""Split rows into training and held-out rows, optionally by group or time, without leaking copies.

`labels` is a label for each row, a list of labels for each row, or a 0/1 matrix (dense or sparse).
Splits are stratified: each stratum is spread evenly over the parts. A row's stratum is its class
or, in multilabel data, its rarest label. Private functions take `strata` and `groups` as integers
from 0, and `times` as numbers.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from textclf_torch._core.copies import first_copies
from textclf_torch._core.formatting import count_of
from textclf_torch._core.groups_and_times import group_numbers, time_numbers
from textclf_torch.data.copies import as_keys
from textclf_torch.errors import InputError

if TYPE_CHECKING:
    from scipy import sparse

Indices = NDArray[np.int64]
# Boolean masks of the training rows and of the held-out rows.
Masks = tuple[np.ndarray, np.ndarray]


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
    """Make a stratified train/test split, which leaves every class at least one training row.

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
        numbers, punctuation or a few words. No copy of a training row is held out. If several
        held-out rows are copies of each other, only the first is kept.

    Examples
    --------
    >>> split = holdout(["a", "b"] * 5, 0.2, seed=0)
    >>> len(split.train), len(split.held)
    (8, 2)
    """
    if not 0 < fraction < 1:
        raise InputError(f"The share of rows to hold out must be between 0 and 1, not {fraction}.")
    strata = _strata(labels)
    rng = _generator(seed)
    if copies is not None:
        split = partial(holdout, fraction=fraction, seed=seed, groups=groups, times=times)
        return _split_copies(strata, copies, groups, times, lambda y: [split(y)])[0]
    if times is not None:
        return _split_by_time(len(strata), groups, times, np.array([1 - fraction]))[0]
    if groups is not None:
        held = _hold_out_groups(strata, group_numbers(groups, len(strata)), fraction, rng)
        return Split(np.flatnonzero(~held), np.flatnonzero(held))
    sizes = np.bincount(strata)
    quotas = _quotas(sizes, fraction, rng)
    if not quotas.any():
        raise InputError("No row can be held out, since no class has two rows. Add more rows.")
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
    """Return cross-validation splits that hold each row out once, in folds of equal size.

    Parameters
    ----------
    labels, seed, copies
        As for `holdout`. With `copies`, there may be fewer than `n_folds` splits if there are few
        distinct texts.
    n_folds
        The number of splits, from 2 to the number of rows.
    stratified
        Spread each class evenly over the folds.
    groups
        A value for each row. Rows with the same value share a fold, so sizes differ more.
    times
        A number or a date for each row. The rows are cut into `n_folds + 1` periods. Each split
        tests on one period and trains on the earlier periods. There are fewer than `n_folds` splits
        if there are too few distinct groups or times.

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
    if not stratified:
        strata = np.zeros_like(strata)
    rng = _generator(seed)
    if groups is None:
        fold = np.empty_like(strata)
        fold[_shuffle_within(strata, rng)] = np.arange(len(strata)) % n_folds
    else:
        fold = _group_folds(strata, group_numbers(groups, len(strata)), n_folds, rng)
        if (n_folds := int(fold.max()) + 1) < 2:
            raise InputError(
                f"All {len(fold):,} rows have the same group, so none can be held out."
            )
    return [Split(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(n_folds)]


def without_hard_rows(split: Split, hard: Any, *, structured: bool) -> Split:
    """Remove the `hard` rows from a split's held-out side, since they would bias its score down.

    Hard rows were picked for labelling because a model was unsure of them. They move to the
    training side, unless the split is `structured`, meaning by groups or times. They are then
    dropped, because they could share a group or a time with the held-out rows.
    """
    if hard is None or not np.any(hard):
        return split
    barred = np.asarray(hard)[split.held]
    train = split.train if structured else np.union1d(split.train, split.held[barred])
    return Split(train, split.held[~barred])


def too_few_to_test(labels: Any, copies: Any, least: int) -> str | None:
    """Return a message that says why the data is too small for a test set, or None if it is not.

    It is too small if the typical class has fewer than `least` distinct rows. The typical size is
    the median over rows of their class's size: classes of 2, 3 and 20 rows give 20. `copies` are
    the rows' duplicate keys, or None to count every row.
    """
    if getattr(labels, "ndim", 1) == 2:
        labels = [row.nonzero()[0] for row in labels]
    rows = range(len(labels)) if copies is None else np.unique(first_copies(copies)).tolist()
    # A multilabel row counts once for each of its labels.
    lists = isinstance(labels[0], list | np.ndarray)
    listed = (labels[row] if lists else [labels[row]] for row in rows)
    sizes = np.array(sorted(Counter(chain.from_iterable(listed)).values()) or [0])
    typical = int(sizes[np.searchsorted(sizes.cumsum(), sizes.sum() / 2)])
    if typical >= least:
        return None
    reason = (
        f"There are too few rows to test: the typical class has {count_of(typical, 'distinct row')}"
        f". With fewer than {least} rows in a class, a held-out score would be far below the "
        "model's real score."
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
    """Split with the function `split`, and keep all the copies of a text on the same side.

    Every copy of a training text is kept, but only the first copy of a held-out text.
    """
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
    # Merging all the groups that share a text could leave a single group. So we split by group or
    # time first, and then drop the held-out rows that are copies of training rows.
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
    groups = None if groups is None else group_numbers(groups, n_rows)
    masks = _forward_splits(time_numbers(times, n_rows), groups, cuts)
    return [Split(np.flatnonzero(train), np.flatnonzero(held)) for train, held in masks]


def _generator(seed: int) -> np.random.Generator:
    if seed < 0:
        raise InputError(f"A seed must be 0 or more, not {seed}.")
    return np.random.default_rng(seed)


def _shuffle_within(strata: Indices, rng: np.random.Generator) -> Indices:
    shuffled = rng.permutation(len(strata))
    return shuffled[np.argsort(strata[shuffled], kind="stable")]


def _quotas(sizes: Indices, fraction: float, rng: np.random.Generator) -> Indices:
    """Return how many rows to hold out from each stratum, given the strata's `sizes`.

    Fractions are rounded by the largest remainder method, with ties broken at random. Every stratum
    keeps at least one training row.
    """
    exact = sizes * fraction
    quotas = np.minimum(exact.astype(np.int64), sizes - 1)
    spare = max(1, round(float(exact.sum()))) - int(quotas.sum())
    order = np.lexsort((rng.random(len(sizes)), quotas - exact))
    quotas[order[(quotas < sizes - 1)[order]][:spare]] += 1
    return quotas


def _strata(labels: Any) -> Indices:
    """Return each row's stratum: its class or, in multilabel data, its rarest label.

    Strata are numbered in order of first appearance, so that renaming the labels does not change a
    split.
    """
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
    """Return the frequency rank of each row's rarest label, where rank 0 is the rarest of all.

    `rows` and `columns` are the positions of the ones in the label matrix. Rows with no label get
    the last rank.
    """
    ranks = np.argsort(np.argsort(np.bincount(columns), kind="stable"))
    rarest = np.full(n_rows, len(ranks))
    np.minimum.at(rarest, rows, ranks[columns])
    return rarest


def _hold_out_groups(
    strata: np.ndarray, groups: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of the rows to hold out, made of whole groups.

    It covers about `fraction` of each stratum, and never all the rows of a stratum.
    """
    counts, order, main = _shuffle_groups(strata, groups, rng)
    sizes = counts.sum(axis=1)
    remaining = counts.sum(axis=0)
    quotas = fraction * np.bincount(main, sizes)
    held = np.zeros(len(sizes), bool)
    pending = 0.0  # The number of rows that are still to be held out, for the strata so far.
    current = None

    def take(group: int) -> bool:
        cells = slice(*counts.indptr[group : group + 2])
        if (remaining[counts.indices[cells]] > counts.data[cells]).all():
            remaining[counts.indices[cells]] -= counts.data[cells]
            held[group] = True
        return held[group]

    for group, size, stratum in np.column_stack((order, sizes[order], main[order])).tolist():
        if stratum != current:
            pending, current = pending + quotas[stratum], stratum
        if size < 2 * pending and take(group):
            pending -= size
    if not held.any() and not any(map(take, order[np.argsort(sizes[order], kind="stable")])):
        raise InputError(
            f"None of the {len(sizes):,} groups can be held out, since holding out any one would "
            "leave some label with no training rows. Give more groups, or a separate file of test "
            "rows."
        )
    return held[groups]


def _group_folds(
    strata: np.ndarray, groups: np.ndarray, n_folds: int, rng: np.random.Generator
) -> np.ndarray:
    """Assign whole groups to folds, and return each row's fold.

    Each group joins the fold that so far has the fewest rows of the group's main stratum.
    """
    counts, order, main = _shuffle_groups(strata, groups, rng)
    sizes = counts.sum(axis=1)
    # Small groups come last, to even out the folds. Among groups within a factor of 4 in size, the
    # order stays random.
    order = order[np.lexsort((-np.log2(sizes[order]).astype(int) // 2, main[order]))]
    folds = np.empty(len(sizes), np.int64)
    totals = [0] * n_folds  # Each fold's number of rows.
    loads = [0] * n_folds  # Each fold's number of rows from groups of the current stratum.
    current = None
    for group, size, stratum in np.column_stack((order, sizes[order], main[order])).tolist():
        if stratum != current:
            loads, current = [0] * n_folds, stratum
        # A tie goes to the fold with the fewest rows in all.
        folds[group] = fold = min(zip(loads, totals, range(n_folds), strict=True))[2]
        loads[fold] += size
        totals[fold] += size
    return folds[groups]


def _shuffle_groups(
    strata: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> tuple["sparse.csr_array", np.ndarray, np.ndarray]:
    """Return row counts by (group, stratum), an order of the groups, and their main strata.

    A group's main stratum maximizes (the group's rows in the stratum) / (all rows in the stratum).
    The order sorts the groups by main stratum, and breaks ties at random.
    """
    from scipy import sparse  # This is slow to import, and only splits by group need it.

    counts = sparse.csr_array((np.ones_like(groups), (groups, strata)))
    shares = counts.data / counts.sum(axis=0)[counts.indices]
    entry_groups = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    main = counts.indices[np.lexsort((-shares, entry_groups))[counts.indptr[:-1]]]
    order = rng.permutation(len(main))
    return counts, order[np.argsort(main[order], kind="stable")], main


def _forward_splits(times: np.ndarray, groups: np.ndarray | None, cuts: np.ndarray) -> list[Masks]:
    """Sort the rows by time, and cut them into periods at the fractions in `cuts`.

    Each split tests on one period and trains on the earlier periods. A cut never separates rows
    with equal times. With `groups`, it never separates a group, and groups are sorted by their mean
    time. Cuts that coincide count once.
    """
    units = np.unique(times, return_inverse=True)[1] if groups is None else groups
    sizes = np.bincount(units)
    order = np.arange(len(sizes))
    if groups is not None:
        order = np.argsort(np.bincount(units, times - times.min()) / sizes, kind="stable")
    if len(order) < 2:
        same = "time" if groups is None else "group"
        raise InputError(f"All {len(times):,} rows have the same {same}, so none can be held out.")
    ends = sizes[order].cumsum()[:-1]
    edges = np.unique([np.abs(ends - cut * len(times)).argmin() for cut in cuts])
    periods = np.empty_like(order)
    periods[order] = np.searchsorted(edges, np.arange(len(order)))
    periods = periods[units]
    masks = [_drop_overlap(times, periods < k, periods == k) for k in range(1, len(edges) + 1)]
    if not (masks := [(train, held) for train, held in masks if train.any() and held.any()]):
        raise InputError(
            "The groups overlap so much in time that no group can be held out as later than the "
            "training rows. Split by group alone, or by time alone."
        )
    return masks


def _drop_overlap(times: np.ndarray, train: np.ndarray, held: np.ndarray) -> Masks:
    """Drop rows until every training row is earlier than every held-out row.

    The boundary time is chosen to maximize the product of the two sides' remaining sizes.
    """
    early, late = np.sort(times[train]), np.sort(times[held])
    kept = np.searchsorted(early, late) * (len(late) - np.searchsorted(late, late))
    start = late[kept.argmax()]
    return train & (times < start), held & (times >= start)
