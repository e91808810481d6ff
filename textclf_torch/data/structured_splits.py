"""Splits that keep each group whole, or that hold out the latest rows.

Rows have `strata` and `groups` numbered from 0, and `times` as numbers.
"""

import numpy as np
from scipy import sparse

from textclf_torch.errors import InputError

Masks = tuple[np.ndarray, np.ndarray]


def held_groups(
    strata: np.ndarray, groups: np.ndarray, fraction: float, random: np.random.Generator
) -> np.ndarray:
    """Return a mask of whole groups with about a share of each stratum. Each keeps some rows."""
    counts, order, own = _dealing_order(strata, groups, random)
    sizes, left = counts.sum(axis=1), counts.sum(axis=0)
    shares = fraction * np.bincount(own, sizes)
    held, wanted, stratum = np.zeros(len(sizes), bool), 0.0, None

    def take(group: int) -> bool:
        cells = slice(*counts.indptr[group : group + 2])
        if (left[counts.indices[cells]] > counts.data[cells]).all():
            left[counts.indices[cells]] -= counts.data[cells]
            held[group] = True
        return held[group]

    for group, size, its in zip(
        *(v.tolist() for v in (order, sizes[order], own[order])), strict=True
    ):
        if its != stratum:
            wanted, stratum = wanted + shares[its], its
        if size < 2 * wanted and take(group):
            wanted -= size
    if not held.any() and not any(map(take, order[np.argsort(sizes[order], kind="stable")])):
        raise InputError(
            f"None of the {len(sizes):,} groups can be held out, since each has all the rows of "
            "some label. Give more groups, or test on a file of its own."
        )
    return held[groups]


def group_folds(
    strata: np.ndarray, groups: np.ndarray, n_folds: int, random: np.random.Generator
) -> np.ndarray:
    """Return each row's fold. A group goes to the fold with least of its stratum, then of all."""
    counts, order, own = _dealing_order(strata, groups, random)
    sizes = counts.sum(axis=1)
    # Small groups come last, to even out what the large ones leave. Within a factor of 4 in size,
    # the order stays random.
    order = order[np.lexsort((-np.log2(sizes[order]).astype(int) // 2, own[order]))]
    folds, totals, loads, stratum = np.empty(len(sizes), np.int64), [0] * n_folds, [0], None
    for group, size, its in zip(
        *(v.tolist() for v in (order, sizes[order], own[order])), strict=True
    ):
        if its != stratum:
            loads, stratum = [0] * n_folds, its
        folds[group] = fold = min(zip(loads, totals, range(n_folds), strict=True))[2]
        loads[fold] += size
        totals[fold] += size
    return folds[groups]


def _dealing_order(
    strata: np.ndarray, groups: np.ndarray, random: np.random.Generator
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """Return the (groups, strata) counts, the groups shuffled within strata, and their strata.

    A group belongs to the stratum of which it has the largest share.
    """
    counts = sparse.csr_array((np.ones_like(groups), (groups, strata)))
    shares = counts.data / counts.sum(axis=0)[counts.indices]
    owners = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    own = counts.indices[np.lexsort((-shares, owners))[counts.indptr[:-1]]]
    order = random.permutation(len(own))
    return counts, order[np.argsort(own[order], kind="stable")], own


def forward_splits(times: np.ndarray, groups: np.ndarray | None, cuts: np.ndarray) -> list[Masks]:
    """Cut the rows in order of time at some shares. Each later part is held out from all before.

    A cut parts neither equal times nor a group, which stands at its mean time. Cuts that fall
    together count once.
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
    parts = np.empty_like(order)
    parts[order] = np.searchsorted(edges, np.arange(len(order)))
    parts = parts[units]
    found = [_in_order(times, parts < part, parts == part) for part in range(1, len(edges) + 1)]
    if not (found := [(train, held) for train, held in found if train.any() and held.any()]):
        raise InputError("No group has rows later than another's. Split by group or by time alone.")
    return found


def _in_order(times: np.ndarray, train: np.ndarray, held: np.ndarray) -> Masks:
    """Leave out the rows on the wrong side of the time that keeps most of both sides."""
    early, late = np.sort(times[train]), np.sort(times[held])
    kept = np.searchsorted(early, late) * (len(late) - np.searchsorted(late, late))
    start = late[kept.argmax()]
    return train & (times < start), held & (times >= start)
