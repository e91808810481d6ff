"""Count terms on a device: either every term of the texts, or only those that a model knows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch.features.device import phrases
from textclf_torch.features.device.chunks import Chunk, StringIds, read
from textclf_torch.features.device.counts import DeviceCounts, stacked
from textclf_torch.features.device.strings import bounds_of, expand_runs, upload
from textclf_torch.features.ngrams.blocks import Block, Terms, learns_terms
from textclf_torch.features.ngrams.buckets import Buckets
from textclf_torch.features.ngrams.characters import CharacterBlock
from textclf_torch.features.ngrams.featurizer import terms_to_learn
from textclf_torch.features.ngrams.lexicon import merge, string_hashes
from textclf_torch.features.ngrams.pairs import PairBlock
from textclf_torch.features.ngrams.patterns import PatternBlock
from textclf_torch.features.ngrams.words import WordBlock
from textclf_torch.settings.ngrams import NgramSettings

# The row and the column of each occurrence of a term. The column of an unknown term is -1.
Occurrences = list[tuple[Tensor, Tensor]]


def count(settings: NgramSettings, texts: list[str], device: torch.device) -> DeviceCounts:
    """Return the unpruned counts of every term in the texts."""
    terms = terms_to_learn(settings)
    chunks: Iterable[Chunk] = read(terms, texts, device)
    if any(map(learns_terms, terms.blocks)):
        chunks = list(chunks)
        terms = Terms(terms.tokenizer, _learn_blocks(terms.blocks, chunks))
    return _counts(settings, terms, chunks, device).with_copies_of(texts)


def count_known(
    settings: NgramSettings, terms: Terms, texts: Texts, device: torch.device
) -> DeviceCounts:
    """Return the counts of a fitted model's terms."""
    return _counts(settings, terms, read(terms, texts, device), device)


def _learn_blocks(blocks: list[Block], chunks: list[Chunk]) -> list[Block]:
    """Return the blocks with every term of the chunks, in the order that the host gives."""
    learnt: list[Block] = []
    tokens = None
    for block in blocks:
        terms: Any = block.terms
        if learns_terms(block) and isinstance(block, CharacterBlock):
            terms = merge([one.characters.grams.strings for one in chunks if one.characters])[0]
        elif learns_terms(block) and isinstance(block, WordBlock | PairBlock):
            if tokens is None:
                tokens, token_ids = merge([_words(block, chunk).strings for chunk in chunks])

            def windows(block: Any = block, token_ids: Any = token_ids) -> Iterator[phrases.Window]:
                for chunk, chunk_ids in zip(chunks, token_ids, strict=True):
                    yield _window(block, _words(block, chunk), chunk_ids)[1]

            terms = phrases.learn(tokens, windows, getattr(block, "ngrams", (2, 2)))
        learnt.append(replace(block, terms=terms))
    return learnt


def _counts(
    settings: NgramSettings, terms: Terms, chunks: Iterable[Chunk], device: torch.device
) -> DeviceCounts:
    parts, lengths, width = [], [], max(len(terms), 1)
    for chunk in chunks:
        cells, totals = [], []
        for block, first in zip(terms.blocks, terms.edges.tolist(), strict=False):
            occurrences, total = _occurrences(block, chunk, device)
            for rows, columns in occurrences:
                cells.append((rows * width + columns + first)[columns >= 0])
            totals.append(total)
        found, times = torch.cat(cells).unique(return_counts=True)
        del cells, occurrences, rows, columns
        offsets = torch.searchsorted(found, torch.arange(chunk.n_texts + 1, device=device) * width)
        parts.append(SparseRows(offsets.int(), (found % width).int(), times.float(), len(terms)))
        lengths.append(torch.stack(totals, 1))
    matrix, on_host = stacked(parts), torch.cat(lengths).cpu().numpy()
    return DeviceCounts(matrix, np.arange(len(matrix)), on_host, terms, settings.counting())


def _occurrences(block: Block, chunk: Chunk, device: torch.device) -> tuple[Occurrences, Tensor]:
    """Return a block's terms in a chunk, and each text's number of terms, known or not."""
    if isinstance(block, PatternBlock):
        assert chunk.patterns is not None
        (times, found, offsets), lengths = chunk.patterns
        in_rows = np.arange(chunk.n_texts).repeat(np.diff(offsets))
        rows, columns = (upload(one.repeat(times.astype(int)), device) for one in (in_rows, found))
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
        # The token id -1 indexes the extra hash.
        hashes = np.append(string_hashes(*words.strings.strings).view(np.int64), 0)
        by_length = phrases.hash_ngrams(block.terms, upload(hashes, device), window)
    else:
        rows, window = _window(block, words, block.terms.tokens.locate(words.strings))
        by_length = phrases.find(block.terms, window)
    return [(rows, columns) for columns in list(by_length)[spans[0] - 1 :]], totals


def _words(block: WordBlock | PairBlock, chunk: Chunk) -> StringIds:
    words = chunk.words
    assert words is not None
    limit = block.tokenizer.limit
    return words.where(words.places()[1] < limit) if limit else words


def _window(
    block: WordBlock | PairBlock, words: StringIds, token_ids: np.ndarray
) -> tuple[Tensor, phrases.Window]:
    """Return the row and the tokens of each term that the block looks for.

    `token_ids` has the id in the vocabulary of each of the chunk's distinct words.
    """
    rows, places = words.places()
    tokens, left = words.mapped(token_ids).long(), words.bounds.diff()[rows] - places

    def later(steps: int) -> Tensor:
        return tokens.roll(-steps).masked_fill_(left <= steps, -1)

    if isinstance(block, WordBlock):
        return rows, [tokens, *map(later, range(1, block.ngrams[1]))]
    firsts = tokens.repeat(block.window)
    others = torch.cat([later(steps) for steps in range(1, block.window + 1)])
    return rows.repeat(block.window), [firsts.minimum(others), firsts.maximum(others)]
