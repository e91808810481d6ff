"""Find copies and near-copies of texts with MinHash, in time about linear in their length."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.sparse import coo_matrix, csr_matrix
from scipy.sparse.csgraph import connected_components

from textclf_torch._core.copies import normalize_text
from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.features.ngrams.featurizer import count
from textclf_torch.settings.ngrams import NgramSettings

# A pair right at `similarity` matches in a band one time in four, so 24 bands miss 1 in 1,000.
_BANDS, _BAND_CHANCE, _MAX_HASHES = 24, 0.25, 16


def duplicate_groups(texts: list[str], similarity: float) -> np.ndarray:
    """Return for each text the index of the first text of its group, shape (n,).

    Two texts are joined if they are exact copies, or if the Jaccard similarity of their sets of
    words and word bigrams reaches `similarity`. Each connected component of pairs is a group.
    """
    seen: dict[str, int] = {}
    copies = np.array(
        [seen.setdefault(normalize_text(text), len(seen)) for text in texts], np.int64
    )
    terms = count(NgramSettings(fold_numbers=False), list(seen)).matrix
    del seen
    terms.sort_indices()
    left, right = _candidates(terms, similarity)
    alike = _jaccard(terms.indices, terms.indptr, left, right) >= similarity
    links = coo_matrix((np.ones(alike.sum()), (left[alike], right[alike])), (terms.shape[0],) * 2)
    groups = connected_components(links, directed=False)[1][copies]
    return np.unique(groups, return_index=True)[1][groups]


def split_groups(groups: np.ndarray, keys: Sequence[Hashable]) -> np.ndarray:
    """Split each group by its rows' keys. A new group's number is the index of its first row."""
    first: dict[Hashable, int] = {}
    pairs = enumerate(zip(groups.tolist(), keys, strict=True))
    return np.array([first.setdefault(pair, row) for row, pair in pairs], np.int64)


def rows_by_group(groups: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each group of two or more, the largest group first."""
    shared = np.flatnonzero(np.bincount(groups)[groups] > 1)
    shared = shared[np.argsort(groups[shared], kind="stable")]
    parts = np.split(shared, np.flatnonzero(np.diff(groups[shared])) + 1) if len(shared) else []
    return sorted(parts, key=len, reverse=True)


def _candidates(terms: csr_matrix, similarity: float) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of rows that share a band's key. Each band adds at most two per row."""
    n_rows, filled = terms.shape[0], np.flatnonzero(np.diff(terms.indptr))
    n_hashes = max(1, round(math.log(_BAND_CHANCE) / math.log(min(similarity, 0.99))))
    salts = np.random.default_rng(0).integers(2**32, size=(_BANDS, _MAX_HASHES), dtype=np.uint32)

    def pairs(band: np.ndarray) -> np.ndarray:
        keys = _band_keys(terms.indices, terms.indptr, band[:n_hashes])[filled]
        order = np.argsort(keys, kind="stable")
        rows, same = filled[order], keys[order[1:]] == keys[order[:-1]]
        later = np.flatnonzero(same) + 1
        firsts = np.maximum.accumulate(np.where(same, 0, np.arange(1, len(rows))))[later - 1]
        # Pair each row with the previous row in its bucket, and with the bucket's first row.
        return np.unique(rows[np.stack([later - 1, firsts])] * n_rows + rows[later])

    return np.divmod(np.unique(np.concatenate(map_threads(pairs, list(salts)))), max(n_rows, 1))


@kernel
def _band_keys(indices: np.ndarray, indptr: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return a key for each row, which mixes the minimum hash of its terms under each salt."""
    keys = np.zeros(len(indptr) - 1, np.uint64)
    for row in range(len(keys)):
        terms = indices[indptr[row] : indptr[row + 1]]
        for salt in salts:
            least = np.uint32(0xFFFFFFFF)
            for i in range(len(terms)):
                mixed = np.uint32(np.uint32(np.uint32(terms[i]) ^ salt) * np.uint32(0x85EBCA6B))
                mixed = np.uint32(mixed ^ (mixed >> np.uint32(15)))
                least = min(least, np.uint32(mixed * np.uint32(0xC2B2AE35)))
            keys[row] = keys[row] * np.uint64(0x9E3779B97F4A7C15) + np.uint64(least)
    return keys


@kernel
def _jaccard(
    indices: np.ndarray, indptr: np.ndarray, left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Return |a & b| / |a | b| for each pair of rows, whose indices are sorted."""
    similarities = np.empty(len(left))
    for pair in range(len(left)):
        a = indices[indptr[left[pair]] : indptr[left[pair] + 1]]
        b = indices[indptr[right[pair]] : indptr[right[pair] + 1]]
        i = j = shared = 0
        while i < len(a) and j < len(b):
            shared += a[i] == b[j]
            i, j = i + (a[i] <= b[j]), j + (b[j] <= a[i])
        similarities[pair] = shared / (len(a) + len(b) - shared)
    return similarities
