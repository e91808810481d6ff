"""Shuffled sparse batches and a sparse linear layer, for a training loop of your own."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from textclf_torch._core.validation import Count, Seed, checked
from textclf_torch._kernels.sparse import SparseRows, product
from textclf_torch.errors import InputError

__all__ = ["SparseBatches", "SparseLayer"]


class SparseBatches:
    """An iterable of (rows, targets) batches. Iterating over it once is one epoch.

    Parameters
    ----------
    features : sparse matrix, shape (rows, features)
        For example, the output of `TextVectorizer`.
    targets : array or tensor of numbers
        One entry for each row of `features`, such as a class index or a row of a 0/1 matrix.
    batch_size : int
        The number of rows in each batch. The last batch may be smaller.
    shuffle : bool
        Whether to put the rows in a new random order for each epoch.
    seed : int
        The seed of the shuffling.
    device : str or torch.device
        The device that holds all the rows and targets, and so the batches.

    Examples
    --------
    >>> features = TextVectorizer().fit_transform(texts)
    >>> [len(rows) for rows, targets in SparseBatches(features, [0, 1, 0, 1], batch_size=3)]
    [3, 1]
    """

    def __init__(
        self,
        features: Any,
        targets: Any,
        batch_size: int = 64,
        *,
        shuffle: bool = True,
        seed: int = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        self.batch_size = checked("batch_size", batch_size, Count)
        self.shuffle = shuffle
        self._random = np.random.default_rng(checked("seed", seed, Seed))
        self.features = _as_rows(features, device)
        if not isinstance(targets, Tensor):
            targets = np.array(targets)
            if targets.dtype.kind not in "biuf":
                raise InputError("`targets` must be numbers. Give class indices or a 0/1 matrix.")
            # PyTorch's losses expect int64 class indices, or float32 targets.
            targets = targets.astype(np.int64 if targets.dtype.kind in "iu" else np.float32)
        self.targets = torch.as_tensor(targets, device=device)
        if len(self.targets) != len(self.features):
            raise InputError(
                f"`features` has {len(self.features):,} rows, but `targets` has {len(targets):,}. "
                "Give one target for each row."
            )

    def __len__(self) -> int:
        return math.ceil(len(self.features) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[SparseRows, Tensor]]:
        features, targets = self.features, self.targets
        if self.shuffle:
            order = self._random.permutation(len(features))
            features = features.take(order)
            targets = targets[torch.from_numpy(order).to(targets.device)]
        for start in range(0, len(features), self.batch_size):
            stop = min(start + self.batch_size, len(features))
            yield features.slice(start, stop), targets[start:stop]


class SparseLayer(nn.Module):
    """A linear layer that takes a batch from `SparseBatches`, a SciPy matrix or a tensor.

    It computes rows @ weight + bias, and is initialised like `nn.Linear`. As in `nn.Embedding`,
    `weight` has shape (in_features, out_features). The input gets no gradient.

    Parameters
    ----------
    in_features : int
        The number of columns in the input, such as the size of the vocabulary.
    out_features : int
        The number of scores for each row.
    bias : bool
        Whether to add a learnt bias to the scores.
    sparse : bool
        Give the weight a sparse gradient, so that a step updates only the terms in the batch. As
        with `nn.Embedding`, that needs SGD, Adagrad or SparseAdam.

    Examples
    --------
    >>> features = TextVectorizer().fit_transform(texts)
    >>> SparseLayer(features.shape[1], 8)(features).shape
    torch.Size([4, 8])
    """

    bias: nn.Parameter | None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, sparse: bool = False
    ) -> None:
        super().__init__()
        self.in_features = checked("in_features", in_features, Count)
        self.out_features = checked("out_features", out_features, Count)
        self.sparse = sparse
        self.weight = nn.Parameter(torch.empty(in_features, out_features))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_features)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(self.in_features**-0.5), self.in_features**-0.5)

    def forward(self, input: Any) -> Tensor:
        rows = _as_rows(input, self.weight.device)
        if rows.n_columns != self.in_features:
            raise InputError(
                f"The input has {rows.n_columns:,} features, but the layer expects "
                f"{self.in_features:,}. Transform the texts with the same fitted vectorizer that "
                "you used for training."
            )
        if self.sparse:
            scores = embedding_bag(
                rows.columns.long(),
                self.weight,
                rows.offsets[:-1].long(),
                mode="sum",
                sparse=True,
                per_sample_weights=rows.values,
            )
        else:
            scores = product(rows, self.weight)
        return scores if self.bias is None else scores + self.bias

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, sparse={self.sparse}"


def _as_rows(features: Any, device: str | torch.device) -> SparseRows:
    if isinstance(features, SparseRows):
        return features
    if isinstance(features, Tensor):
        return SparseRows.from_tensor(features.detach().to(device, torch.float32))
    return SparseRows.from_scipy(sp.csr_matrix(features), device)
