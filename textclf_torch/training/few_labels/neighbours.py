"""Build the nearest-neighbour graph of texts from their vectors, on the vectors' own device.

Up to `_EXACT_ROWS` texts, every pair is compared. Above that the search is approximate, and uses a
few random trees. Each tree repeatedly halves the texts along their direction of greatest variance,
and only texts in the same leaf are compared. Time then grows as n log n, and memory as n.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_matrix
from torch import Tensor

from textclf_torch._kernels.sparse import SparseRows

_EXACT_ROWS, _LEAF_ROWS, _TREES = 20_000, 4096, 3
# The exact search keeps at most this many similarities in memory at a time.
_BLOCK = 1 << 24
# A tree finds the direction of each split by a few power iterations on a random sample of rows.
# So the trees differ, and each finds neighbours that the others missed.
_SAMPLE, _ITERATIONS = 256, 2
# Whitening adds this multiple of the mean variance to each direction's variance, so only the few
# largest are shrunk. The classes are only a model's predictions, so full whitening would do harm.
_SHRINKAGE = 4.0


def whitened_within_classes(vectors: Tensor, classes: Tensor) -> Tensor:
    """Return `vectors` with the directions of high within-class variance scaled down.

    `classes` has each vector's predicted class. Texts of one class differ mostly in phrasing, so
    after this step a text's nearest neighbours are more likely to share its class.
    """
    members = (classes[:, None] == classes.unique()).to(vectors.dtype)
    sums = members.T @ vectors
    scatter = vectors.T @ vectors - sums.T @ (sums / members.sum(0)[:, None])
    variances, directions = torch.linalg.eigh(scatter.cpu().double())
    # If each class has only one distinct text, the variances are just rounding error. The small
    # constant keeps that error from being magnified.
    variances = variances.clamp(min=0) + 1e-6 * len(vectors)
    whitening = directions / (variances / variances.mean() + _SHRINKAGE).sqrt()
    return vectors @ whitening.to(vectors.device, vectors.dtype)


def neighbour_graph(vectors: Tensor, n_neighbours: int, seed: int) -> SparseRows:
    """Return a sparse (n, n) matrix G such that `G @ x` averages x over each row's neighbours.

    Two rows are neighbours if either is among the other's `n_neighbours` nearest. There must be at
    least two vectors.
    """
    nearest = nearest_neighbours(vectors, n_neighbours, seed).cpu().numpy()
    n_rows, k = nearest.shape
    offsets = np.arange(0, n_rows * k + 1, k)
    links = csr_matrix((np.ones(n_rows * k, np.float32), nearest.ravel(), offsets), (n_rows,) * 2)
    links = links.maximum(links.T).tocsr()
    degrees = np.diff(links.indptr)
    links.data /= degrees.repeat(degrees)
    return SparseRows.from_scipy(links, vectors.device)


def nearest_neighbours(vectors: Tensor, n_neighbours: int, seed: int) -> Tensor:
    """Return the indices of each row's nearest other rows by cosine similarity.

    The shape is (n, k), where k is `n_neighbours`, or n - 1 if that is smaller.
    """
    n_rows = len(vectors)
    k = min(n_neighbours, n_rows - 1)
    if n_rows <= _EXACT_ROWS:
        return _exact(vectors, k)[1]
    random = np.random.default_rng(seed)
    everything = torch.arange(n_rows, device=vectors.device)
    # A cosine is at least -1, so any real neighbour replaces these placeholders.
    similarities = vectors.new_full((n_rows, k), -2.0)
    nearest = everything[:, None].repeat(1, k)
    for _ in range(_TREES):
        for leaf in _leaves(vectors, everything, random):
            values, places = _exact(vectors[leaf], k)
            known, candidates = nearest[leaf], leaf[places]
            # Rule out the neighbours that an earlier tree found, so that none is listed twice.
            values.masked_fill_((candidates[:, :, None] == known[:, None, :]).any(2), -3.0)
            similarities[leaf], best = torch.cat([similarities[leaf], values], 1).topk(k)
            nearest[leaf] = torch.cat([known, candidates], 1).gather(1, best)
    return nearest


def _exact(vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the similarities and the indices of each row's k nearest other rows."""
    unit = F.normalize(vectors)
    size = max(1, _BLOCK // len(vectors))
    parts = []
    for start in range(0, len(unit), size):
        block = unit[start : start + size] @ unit.T
        block.diagonal(start).fill_(-2.0)
        parts.append(block.topk(k))
    values, indices = zip(*parts, strict=True)
    return torch.cat(values), torch.cat(indices)


def _leaves(vectors: Tensor, rows: Tensor, random: np.random.Generator) -> Iterator[Tensor]:
    """Build one random tree over `rows`, and yield the row indices in each of its leaves."""
    if len(rows) <= _LEAF_ROWS:
        yield rows
        return
    chosen = torch.from_numpy(random.integers(len(rows), size=_SAMPLE)).to(rows.device)
    sample = vectors[rows[chosen]]
    sample -= sample.mean(0)
    direction = sample[0]
    for _ in range(_ITERATIONS):
        direction = F.normalize(sample.T @ (sample @ direction), dim=0)
    positions = torch.cat([vectors[part] @ direction for part in rows.split(_LEAF_ROWS)])
    for half in rows[positions.argsort(stable=True)].tensor_split(2):
        yield from _leaves(vectors, half, random)
