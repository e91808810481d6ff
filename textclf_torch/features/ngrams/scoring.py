"""Multiply each text's weighted terms by a model's weights, without building a matrix.

A text's terms are counted in a small hash table, which needs no sorting. Sums are in float64, and
in the order in which the terms first occur, so a score does not depend on the rest of the batch.
"""

from functools import cache

import numpy as np

from textclf_torch._kernels.intrinsics import prefetch
from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.threads import kernel
from textclf_torch.features.ngrams.terms import Terms
from textclf_torch.features.weighting import Scheme, term_frequency

_LOW_HALF = np.uint64(0xFFFFFFFF)


def score(
    terms: Terms, idf: np.ndarray, scheme: Scheme, weights: np.ndarray, space: int, texts: Texts
) -> tuple[np.ndarray, np.ndarray]:
    """Return X @ weights, where X is the texts' weighted terms, without ever building X.

    `weights` has shape (n_terms, k), and the scores are float32 of shape (texts, k). The second
    result says whether each text has any known term, besides the one in the column `space`.
    """
    _keep_freed_memory()
    scores, known = np.zeros((len(texts), weights.shape[1])), np.zeros(len(texts), bool)
    for block, first, last in zip(terms.blocks, terms.edges, terms.edges[1:], strict=False):
        own = idf[first:last], weights[first:last]
        _add_block(*block.find(texts), *own, *scheme, space - first, scores, known)
    return scores.astype(np.float32), known


@cache
def _keep_freed_memory() -> None:
    """Make glibc's malloc keep freed memory for reuse, rather than return it to the system.

    Getting fresh pages for every batch can double the time of scoring. glibc raises its trim
    threshold to twice the largest allocation freed so far, so allocating and freeing 16 MB once
    makes it keep up to 32 MB.
    """
    np.empty(1 << 24, np.uint8)


@kernel
def _add_block(
    columns: np.ndarray,
    bounds: np.ndarray,
    lengths: np.ndarray,
    idf: np.ndarray,
    weights: np.ndarray,
    binary: bool,
    sublinear: bool,
    per_length: bool,
    unit_norm: bool,
    space: int,
    scores: np.ndarray,
    known: np.ndarray,
) -> None:
    """Add the contribution of one block of terms, such as the words, to `scores`, shape (texts, k).

    `columns`, `bounds` and `lengths` are the block's `FoundTerms`. `idf` and `weights` cover only
    the block's columns, and the four flags are a `Scheme`. The weighting is the same as in
    `weighting._weigh`. `known[i]` is set to true if text i has a known term other than
    `space`.
    """
    width, most = weights.shape[1], 0
    for row in range(len(scores)):
        most = max(most, min(bounds[row + 1] - bounds[row], len(idf) + 1))
    # A slot holds the count in its high half, and a column plus 2 in its low half. Unknown terms
    # share a slot, which spares a branch. At most a quarter of the slots are used.
    bits = 13
    while 1 << bits < 4 * most:
        bits += 1
    slots, used = np.zeros(1 << bits, np.uint64), np.empty(most + 1, np.uint32)
    sums, mask = np.empty(width), np.uint64(len(slots) - 1)
    for row in range(len(scores)):
        n_used = np.uint64(0)
        for i in range(np.uint64(bounds[row]), np.uint64(bounds[row + 1])):
            column = np.int64(columns[i])
            prefetch(idf, column)
            prefetch(weights, column * width)
            key = np.uint64(column + 2)
            slot = key * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)
            # Skip the slots that other terms hold. The `min` tests for a free slot and for this
            # term's slot in one branch, which the CPU predicts better than two.
            while min(slots[slot], slots[slot] & _LOW_HALF ^ key) != 0:
                slot = (slot + np.uint64(1)) & mask
            entry = slots[slot]
            used[n_used], slots[slot] = slot, (entry | key) + (_LOW_HALF + np.uint64(1))
            n_used += np.uint64(entry == 0)
        squares = total = 0.0
        is_known = False
        sums[:] = 0
        for i in range(n_used):
            entry, slots[used[i]] = slots[used[i]], 0
            if entry & _LOW_HALF == 1:
                continue
            term, times = (entry & _LOW_HALF) - np.uint64(2), entry >> np.uint64(32)
            value = term_frequency(np.int64(times), binary, sublinear) * idf[term]
            squares += value * value
            is_known |= (value != 0) & (np.int64(term) != space)
            if width == 1:
                total += value * weights[term, 0]
            else:
                for output in range(width):
                    sums[output] += value * weights[term, output]
        if squares > 0:
            known[row] |= is_known
            sums[0] += total
            divisor = np.sqrt(squares) if unit_norm else max(lengths[row], 1) if per_length else 1
            for output in range(width):
                scores[row, output] += sums[output] / divisor
