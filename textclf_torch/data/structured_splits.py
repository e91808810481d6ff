"""Splits that keep each group whole, or that hold out the latest rows.

Rows have `strata` and `groups` numbered from 0, and `times` as numbers.
"""

import numpy as np
from scipy import sparse

from textclf_torch.errors import InputError

Masks = tuple[np.ndarray, np.ndarray]


def hold_out_groups(
    strata: np.ndarray, groups: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a row mask of whole groups, with about `fraction` of each stratum but never all."""
    counts, order, main = _shuffle_groups(strata, groups, rng)
    sizes, remaining = counts.sum(axis=1), counts.sum(axis=0)
    quotas = fraction * np.bincount(main, sizes)
    held, pending, current = np.zeros(len(sizes), bool), 0.0, None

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
            f"None of the {len(sizes):,} groups can be held out, since each has all the rows of "
            "some label. Give more groups, or test on a file of its own."
        )
    return held[groups]


def group_folds(
    strata: np.ndarray, groups: np.ndarray, n_folds: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each row's fold. A group joins the fold with the fewest rows of its stratum."""
    counts, order, main = _shuffle_groups(strata, groups, rng)
    sizes = counts.sum(axis=1)
    # Small groups come last, to even out the folds. Among groups within a factor of 4 in size, the
    # order stays random.
    order = order[np.lexsort((-np.log2(sizes[order]).astype(int) // 2, main[order]))]
    folds, totals, loads, current = np.empty(len(sizes), np.int64), [0] * n_folds, [0], None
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
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """Return the (groups, strata) counts, an order of the groups, and each group's main stratum.

    That is the stratum of which the group has the largest share. The order is by main stratum, and
    random within each.
    """
    counts = sparse.csr_array((np.ones_like(groups), (groups, strata)))
    shares = counts.data / counts.sum(axis=0)[counts.indices]
    entry_groups = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    main = counts.indices[np.lexsort((-shares, entry_groups))[counts.indptr[:-1]]]
    order = rng.permutation(len(main))
    return counts, order[np.argsort(main[order], kind="stable")], main


def forward_splits(times: np.ndarray, groups: np.ndarray | None, cuts: np.ndarray) -> list[Masks]:
    """Sort the rows by time, and cut them into periods at the fractions in `cuts`.

    Each split tests on one period and trains on the earlier ones. No cut separates equal times, or
    the rows of a group, which is sorted by its mean time. Cuts that coincide count once.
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
        raise InputError("No group has rows later than another's. Split by group or by time alone.")
    return masks


def _drop_overlap(times: np.ndarray, train: np.ndarray, held: np.ndarray) -> Masks:
    """Choose the boundary time that keeps most of both sides, and drop the rows that cross it."""
    early, late = np.sort(times[train]), np.sort(times[held])
    kept = np.searchsorted(early, late) * (len(late) - np.searchsorted(late, late))
    start = late[kept.argmax()]
    return train & (times < start), held & (times >= start)
