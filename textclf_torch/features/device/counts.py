"""Raw counts that stay on their device, where each fold's rows are taken and weighted."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from textclf_torch._core.device import free_memory
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch._kernels.threads import slices_of_size
from textclf_torch.features.device.strings import upload
from textclf_torch.features.ngrams.count_matrix import check_nonzeros
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.features.weighting import Scheme

# The peak memory of weighting, for each non-zero entry.
_BYTES_PER_ENTRY = 100


@dataclass(frozen=True, eq=False)
class DeviceCounts(Counts):
    source: SparseRows

    @property
    def device(self) -> torch.device:
        return self.source.device

    @property
    def matrix(self) -> csr_matrix:
        return self._take_rows(self.rows).to_scipy()

    def on_host(self) -> Counts:
        """Copy the counts whole, which needs no memory on the device."""
        return Counts(**vars(self) | {"source": self.source.to_scipy()})

    def weighted(self, columns: np.ndarray | None, idf: np.ndarray, scheme: Scheme) -> SparseRows:
        """Do the arithmetic of `weighting._weigh`, in the same order and precision."""
        columns = np.arange(len(idf), dtype=np.int32) if columns is None else columns
        scales = np.append(idf, np.float32(0))[columns]
        new_columns = upload(np.where(scales != 0, columns, -1).astype(np.int32), self.device)
        # Renumbering by `blocks` drops the same entries, and gives the block of each kept one.
        blocks = upload(np.where(scales != 0, self.blocks, -1).astype(np.int32), self.device)
        factors, (starts, ends), parts = upload(idf, self.device), self.extents(), []
        for part in slices_of_size(
            ends - starts, max(free_memory(self.device) // _BYTES_PER_ENTRY, 1)
        ):
            counts = self._take_rows(self.rows[part])
            kept = counts.remap_columns(new_columns, len(idf))
            values = kept.values.double()
            if scheme.binary:
                values.fill_(1)
            elif scheme.sublinear:
                values.log_().add_(1)
            values *= factors.index_select(0, kept.columns)
            if scheme.unit_norm or scheme.per_length:
                in_block = counts.remap_columns(blocks, len(self.terms.blocks)).columns
                segments = kept.entry_rows().long() * len(self.terms.blocks) + in_block
                divisors = _divisors(values, segments, self.lengths[part], scheme)
                values = values.float() * divisors.reciprocal_()[segments]
            parts.append(replace(kept, values=values.float()))
        return stacked(parts)

    def _with_columns(self, keep: np.ndarray) -> SparseRows:
        new_columns = upload(np.cumsum(keep, dtype=np.int32) * keep - np.int32(1), self.device)
        return self._take_rows(self.rows).remap_columns(new_columns, int(keep.sum()))

    def _column_sums(self, dtype: type, presence: bool) -> np.ndarray:
        counts = self._take_rows(self.rows)
        weights = None if presence else counts.values.double()
        return counts.columns.bincount(weights, len(self.terms)).cpu().numpy().astype(dtype)

    def _take_rows(self, rows: np.ndarray) -> SparseRows:
        whole = np.array_equal(rows, np.arange(len(self.source)))
        return self.source if whole else self.source.take_on_device(rows)


def stacked(parts: list[SparseRows]) -> SparseRows:
    """Join one or more matrices from top to bottom."""
    if len(parts) == 1:
        return parts[0]
    *firsts, total = accumulate((len(part.values) for part in parts), initial=0)
    check_nonzeros(total)
    ends = [part.offsets[1:] + first for part, first in zip(parts, firsts, strict=True)]
    return SparseRows(
        torch.cat([parts[0].offsets[:1], *ends]),
        torch.cat([part.columns for part in parts]),
        torch.cat([part.values for part in parts]),
        parts[0].n_columns,
    )


def _divisors(values: Tensor, segments: Tensor, lengths: np.ndarray, scheme: Scheme) -> Tensor:
    """Return the divisor of each (row, block). `segments` has each entry's pair, and is sorted."""
    if not scheme.unit_norm:
        return upload(lengths.ravel().clip(1).astype(np.float64), values.device)
    if not len(values):
        return values
    offsets = torch.searchsorted(segments, torch.arange(lengths.size + 1, device=values.device))
    return torch.segment_reduce(values.square(), "sum", offsets=offsets, unsafe=True).sqrt_()
