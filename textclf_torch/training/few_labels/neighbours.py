"""The graph of nearest neighbours among texts, found in blocks on the vectors' own device.

Up to `_EXACT_ROWS`, every pair of rows is compared. Above that, the rows are halved again and
again along their main direction, and only the rows in one leaf are compared. Each of a few such
trees finds neighbours that the others missed. Time then grows as n log n, and memory as n.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_matrix
from torch import Tensor

from textclf_torch._kernels.sparse import SparseRows

_EXACT_ROWS, _LEAF_ROWS, _TREES = 20_000, 4096, 3
# The most similarities that are held at one time.
_BLOCK = 1 << 24
# A split's direction comes from a few power iterations on a sample, so it differs between trees.
_SAMPLE, _ITERATIONS = 256, 2
# Whitening adds this multiple of the mean variance to every direction's, so it shrinks only the
# few that vary most. The classes are a model's guesses, so full whitening would do harm.
_SHRINKAGE = 4.0


def whitened_within_classes(vectors: Tensor, classes: Tensor) -> Tensor:
    """Shrink the directions in which texts of one class differ, such as their phrasing."""
    members = (classes[:, None] == classes.unique()).to(vectors.dtype)
    sums = members.T @ vectors
    scatter = vectors.T @ vectors - sums.T @ (sums / members.sum(0)[:, None])
    variances, directions = torch.linalg.eigh(scatter.cpu().double())
    # Where each class has only one distinct text, the scatter is just rounding error.
    variances = variances.clamp(min=0) + 1e-6 * len(vectors)
    whitening = directions / (variances / variances.mean() + _SHRINKAGE).sqrt()
    return vectors @ whitening.to(vectors.device, vectors.dtype)


def neighbour_graph(vectors: Tensor, n_neighbours: int, seed: int) -> SparseRows:
    """Return an (n, n) matrix that averages each row's neighbours. There must be two rows or more.

    Two rows are neighbours if either is among the other's nearest.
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
    """Return the indices of each row's nearest other rows by cosine, (n, k), with k below n."""
    n_rows, k = len(vectors), min(n_neighbours, len(vectors) - 1)
    if n_rows <= _EXACT_ROWS:
        return _exact(vectors, k)[1]
    random, everything = np.random.default_rng(seed), torch.arange(n_rows, device=vectors.device)
    similarities = vectors.new_full((n_rows, k), -2.0)
    nearest = everything[:, None].repeat(1, k)
    for _ in range(_TREES):
        for leaf in _leaves(vectors, everything, random):
            values, places = _exact(vectors[leaf], k)
            known, found = nearest[leaf], leaf[places]
            values.masked_fill_((found[:, :, None] == known[:, None, :]).any(2), -3.0)
            similarities[leaf], best = torch.cat([similarities[leaf], values], 1).topk(k)
            nearest[leaf] = torch.cat([known, found], 1).gather(1, best)
    return nearest


def _exact(vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the similarities and the indices of each row's k nearest other rows."""
    unit, size, parts = F.normalize(vectors), max(1, _BLOCK // len(vectors)), []
    for start in range(0, len(unit), size):
        block = unit[start : start + size] @ unit.T
        block.diagonal(start).fill_(-2.0)
        parts.append(block.topk(k))
    values, indices = zip(*parts, strict=True)
    return torch.cat(values), torch.cat(indices)


def _leaves(vectors: Tensor, rows: Tensor, random: np.random.Generator) -> Iterator[Tensor]:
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
