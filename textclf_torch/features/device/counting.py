"""Count n-grams on a GPU, and keep the counts there to compute each fold's TF-IDF or the like.

`count` learns the vocabulary as it counts, for training. `count_known` counts only the terms of a
fitted model. Both return `DeviceCounts`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from textclf_torch._core.device import free_memory
from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch._kernels.threads import slices_of_size
from textclf_torch.features.device import phrases
from textclf_torch.features.device.chunks import (
    Chunk,
    StringIds,
    bounds_of,
    expand_runs,
    read,
    upload,
)
from textclf_torch.features.ngrams.blocks import (
    Block,
    CharacterBlock,
    PairBlock,
    PatternBlock,
    WordBlock,
)
from textclf_torch.features.ngrams.count_matrix import check_nonzeros
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.features.ngrams.featurizer import terms_to_learn
from textclf_torch.features.ngrams.lexicon import merge, string_hashes
from textclf_torch.features.ngrams.terms import Terms, learns_terms
from textclf_torch.features.ngrams.vocabularies import Buckets
from textclf_torch.features.weighting import Scheme
from textclf_torch.settings.ngrams import NgramSettings

# The row and the column of each occurrence of a term. The column of an unknown term is -1.
Occurrences = list[tuple[Tensor, Tensor]]

# The peak memory of weighting, for each non-zero entry.
_BYTES_PER_ENTRY = 100


def count(settings: NgramSettings, texts: list[str], device: torch.device) -> DeviceCounts:
    """Learn every term of the texts, and return the raw counts on `device`, with nothing pruned."""
    terms = terms_to_learn(settings)
    chunks: Iterable[Chunk] = read(terms, texts, device)
    if any(map(learns_terms, terms.blocks)):
        chunks = list(chunks)
        terms = Terms(terms.tokenizer, _learn_blocks(terms.blocks, chunks))
    return _counts(settings, terms, chunks, device).with_copies_of(texts)


def count_known(
    settings: NgramSettings, terms: Terms, texts: Texts, device: torch.device
) -> DeviceCounts:
    """Count a fitted model's `terms` in the texts, on `device`. Other terms are ignored."""
    return _counts(settings, terms, read(terms, texts, device), device)


def _learn_blocks(blocks: list[Block], chunks: list[Chunk]) -> list[Block]:
    """Return a copy of each block of terms, with a vocabulary learnt from the chunks of texts.

    The terms get the same column order as when they are learnt on the CPU.
    """
    learnt: list[Block] = []
    tokens = None
    for block in blocks:
        terms: Any = block.terms
        if learns_terms(block) and isinstance(block, CharacterBlock):
            grams = [chunk.characters.grams.strings for chunk in chunks if chunk.characters]
            terms, _ = merge(grams)
        elif learns_terms(block) and isinstance(block, WordBlock | PairBlock):
            if tokens is None:
                tokens, token_ids = merge([_words(block, chunk).strings for chunk in chunks])

            def windows(block: Any = block, token_ids: Any = token_ids) -> Iterator[phrases.Window]:
                for chunk, chunk_ids in zip(chunks, token_ids, strict=True):
                    yield _window(block, _words(block, chunk), chunk_ids)[1]

            lengths = block.ngrams if isinstance(block, WordBlock) else (2, 2)
            terms = phrases.learn(tokens, windows, lengths)
        learnt.append(replace(block, terms=terms))
    return learnt


def _counts(
    settings: NgramSettings, terms: Terms, chunks: Iterable[Chunk], device: torch.device
) -> DeviceCounts:
    """Count the occurrences of `terms` in each chunk, and stack the chunks into one CSR matrix."""
    parts, lengths = [], []
    # A cell of the matrix is coded as one number, row * width + column, so `unique` can count it.
    width = max(len(terms), 1)
    for chunk in chunks:
        cells, totals = [], []
        for block, first in zip(terms.blocks, terms.edges.tolist(), strict=False):
            occurrences, total = _occurrences(block, chunk, device)
            for rows, columns in occurrences:
                cells.append((rows * width + columns + first)[columns >= 0])
            totals.append(total)
        distinct_cells, times = torch.cat(cells).unique(return_counts=True)
        del cells, occurrences, rows, columns
        offsets = torch.searchsorted(
            distinct_cells, torch.arange(chunk.n_texts + 1, device=device) * width
        )
        cell_columns = (distinct_cells % width).int()
        parts.append(SparseRows(offsets.int(), cell_columns, times.float(), len(terms)))
        lengths.append(torch.stack(totals, 1))
    matrix = _stacked(parts)
    on_host = torch.cat(lengths).cpu().numpy()
    return DeviceCounts(matrix, np.arange(len(matrix)), on_host, terms, settings.counting())


def _occurrences(block: Block, chunk: Chunk, device: torch.device) -> tuple[Occurrences, Tensor]:
    """Find every occurrence of one block's terms in a chunk of texts.

    Returns the occurrences as pairs of tensors (text indices, columns), where an unknown term has
    the column -1. Also returns each text's total number of terms, including the unknown ones.
    """
    if isinstance(block, PatternBlock):
        assert chunk.patterns is not None
        (times, indices, offsets), lengths = chunk.patterns
        in_rows = np.arange(chunk.n_texts).repeat(np.diff(offsets))
        rows, columns = (
            upload(array.repeat(times.astype(int)), device) for array in (in_rows, indices)
        )
        return [(rows, columns)], upload(lengths, device)
    if isinstance(block, CharacterBlock):
        assert chunk.characters is not None
        grams, ids, bounds = chunk.characters
        sizes = grams.bounds.diff()[ids]
        owners, places = expand_runs(sizes)
        columns = grams.mapped(block.terms.find(grams.strings.strings))
        rows = expand_runs(bounds.diff(), len(ids))[0][owners]
        totals = bounds_of(sizes)[bounds].diff()
        return [(rows, columns[grams.bounds[ids][owners] + places])], totals
    words = _words(block, chunk)
    if isinstance(block, PairBlock):
        spans = range(2, block.window + 2)
    else:
        spans = range(block.ngrams[0], block.ngrams[1] + 1)
    totals = torch.stack([(words.bounds.diff() - span + 1).relu() for span in spans]).sum(0)
    if isinstance(block.terms, Buckets):
        rows, window = _window(block, words, np.arange(len(words.strings)))
        # A dummy hash is appended for the token id -1, which means past the end of the text.
        hashes = np.append(string_hashes(*words.strings.strings).view(np.int64), 0)
        by_length = phrases.hash_ngrams(block.terms, upload(hashes, device), window)
    else:
        rows, window = _window(block, words, block.terms.tokens.locate(words.strings))
        by_length = phrases.find(block.terms, window)
    return [(rows, columns) for columns in list(by_length)[spans[0] - 1 :]], totals


def _words(block: WordBlock | PairBlock, chunk: Chunk) -> StringIds:
    """Return the chunk's words that a block reads: all, or only each text's first few."""
    words = chunk.words
    assert words is not None
    limit = block.tokenizer.limit
    return words.where(words.places()[1] < limit) if limit else words


def _window(
    block: WordBlock | PairBlock, words: StringIds, token_ids: np.ndarray
) -> tuple[Tensor, phrases.Window]:
    """List the candidate n-grams or word pairs of a chunk, as a `phrases.Window` of token ids.

    Also returns, first, the index of the text that each candidate is in. `token_ids` maps each of
    the chunk's distinct words to its id in the vocabulary, or to -1.
    """
    rows, places = words.places()
    tokens = words.mapped(token_ids).long()
    n_remaining = words.bounds.diff()[rows] - places

    def later(steps: int) -> Tensor:
        return tokens.roll(-steps).masked_fill_(n_remaining <= steps, -1)

    if isinstance(block, WordBlock):
        return rows, [tokens, *map(later, range(1, block.ngrams[1]))]
    firsts = tokens.repeat(block.window)
    others = torch.cat([later(steps) for steps in range(1, block.window + 1)])
    return rows.repeat(block.window), [firsts.minimum(others), firsts.maximum(others)]


@dataclass(frozen=True, eq=False)
class DeviceCounts(Counts):
    """Raw term counts whose matrix is on a GPU, where rows are selected and weighted too."""

    source: SparseRows

    @property
    def device(self) -> torch.device:
        return self.source.device

    @property
    def matrix(self) -> csr_matrix:
        return self._take_rows(self.rows).to_scipy()

    def on_host(self) -> Counts:
        """Return the counts in CPU memory.

        The whole matrix is copied, since selecting rows first would need more memory on the GPU.
        """
        return Counts(**vars(self) | {"source": self.source.to_scipy()})

    def weighted(self, columns: np.ndarray | None, idf: np.ndarray, scheme: Scheme) -> SparseRows:
        """Return the weighted features, such as TF-IDF, on the GPU. See `Counts.weighted`.

        The arithmetic has the same order and precision as the CPU's kernel, `weighting._weigh`.
        """
        columns = np.arange(len(idf), dtype=np.int32) if columns is None else columns
        scales = np.append(idf, np.float32(0))[columns]
        new_columns = upload(np.where(scales != 0, columns, -1).astype(np.int32), self.device)
        # `blocks` is -1 wherever `new_columns` is, so remapping the columns by `blocks` keeps the
        # same entries, and gives each one's block.
        blocks = upload(np.where(scales != 0, self.blocks, -1).astype(np.int32), self.device)
        factors = upload(idf, self.device)
        starts, ends = self.extents()
        entries_per_part = max(free_memory(self.device) // _BYTES_PER_ENTRY, 1)
        parts = []
        for part in slices_of_size(ends - starts, entries_per_part):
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
        return _stacked(parts)

    def _column_sums(self, dtype: type, presence: bool) -> np.ndarray:
        counts = self._take_rows(self.rows)
        weights = None if presence else counts.values.double()
        return counts.columns.bincount(weights, len(self.terms)).cpu().numpy().astype(dtype)

    def _take_rows(self, rows: np.ndarray) -> SparseRows:
        whole = np.array_equal(rows, np.arange(len(self.source)))
        return self.source if whole else self.source.take_on_device(rows)


def _stacked(parts: list[SparseRows]) -> SparseRows:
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
    """Return what to divide each block of each row by: its Euclidean norm, or its number of terms.

    A segment is one block of one row, numbered `row * n_blocks + block`. `segments` is sorted, and
    has the segment of each of the `values`. The result has one divisor for each segment.
    """
    if not scheme.unit_norm:
        return upload(lengths.ravel().clip(1).astype(np.float64), values.device)
    if not len(values):
        return values
    offsets = torch.searchsorted(segments, torch.arange(lengths.size + 1, device=values.device))
    return torch.segment_reduce(values.square(), "sum", offsets=offsets, unsafe=True).sqrt_()
