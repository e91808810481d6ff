"""Move texts to a device in chunks, as ids of words and of character n-grams."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textclf_torch._core.device import free_memory
from textclf_torch._kernels.packed_texts import Texts, sizes_of
from textclf_torch._kernels.threads import map_prefetched, slices_of_size
from textclf_torch.features.device.scanner import Characters
from textclf_torch.features.device.strings import Spans, distinct, expand_runs, positions, upload
from textclf_torch.features.ngrams.blocks import Terms, count_block
from textclf_torch.features.ngrams.characters import CharacterBlock
from textclf_torch.features.ngrams.count_matrix import BlockCounts
from textclf_torch.features.ngrams.lexicon import Lexicon
from textclf_torch.features.ngrams.pairs import PairBlock
from textclf_torch.features.ngrams.patterns import PatternBlock
from textclf_torch.features.ngrams.scanner import Tokens
from textclf_torch.features.ngrams.words import WordBlock

# At its peak, counting needs about this many bytes for each term that can start at a character.
_BYTES_PER_TERM = 100
# With larger chunks, the device would stand idle while the host prepares the first.
_MAX_CHUNK_CHARACTERS = 1 << 25


class StringIds(NamedTuple):
    """Runs of strings, such as the words of each text. Run i is `ids[bounds[i]:bounds[i + 1]]`.

    An id is an index into the distinct `strings`, which are on the host.
    """

    strings: Lexicon
    ids: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, spans: Spans, bounds: Tensor) -> "StringIds":
        strings, ids = distinct(spans)
        return cls(Lexicon(*(part.cpu().numpy() for part in strings.packed())), ids.int(), bounds)

    def places(self) -> tuple[Tensor, Tensor]:
        """Return the run that each string is in, and its position in that run."""
        return expand_runs(self.bounds.diff(), len(self.ids))

    def where(self, keep: Tensor) -> "StringIds":
        kept = positions(keep)
        return StringIds(self.strings, self.ids[kept], torch.searchsorted(kept, self.bounds))

    def mapped(self, values: np.ndarray) -> Tensor:
        """Return `values[ids]` on the device. `values` has one item per distinct string."""
        return upload(values, self.ids.device).index_select(0, self.ids)


class CharacterGrams(NamedTuple):
    """`grams` has one run per distinct word. Text i is `words[bounds[i]:bounds[i + 1]]`."""

    grams: StringIds
    words: Tensor
    bounds: Tensor


class Chunk(NamedTuple):
    """Some texts in the form that each block counts. Python's `re` has counted the patterns."""

    n_texts: int
    words: StringIds | None
    characters: CharacterGrams | None
    patterns: BlockCounts | None


class _HostChunk(NamedTuple):
    """A chunk before its upload. `tokens` is set only if there is a `token_pattern`."""

    texts: Lexicon
    tokens: Tokens | None
    patterns: BlockCounts | None


def read(terms: Terms, texts: Texts, device: torch.device) -> Iterator[Chunk]:
    """Yield one or more chunks. The host prepares the next while the device works on this one."""
    bytes_per_character = _BYTES_PER_TERM * _terms_per_character(terms)
    size = min(_MAX_CHUNK_CHARACTERS, free_memory(device) // bytes_per_character)
    parts = [texts[rows] for rows in slices_of_size(sizes_of(texts) + 1, max(size, 1))]
    for prepared in map_prefetched(partial(_prepare, terms), parts):
        yield _on_device(terms, prepared, device)


def _terms_per_character(terms: Terms) -> int:
    """Return how many terms can begin at one character, plus two for the memory of the scan."""
    longest = (getattr(block, "ngrams", (1, 0))[1] for block in terms.blocks)
    return 2 + sum(longest) + sum(getattr(block, "window", 0) for block in terms.blocks)


def _has_words(terms: Terms) -> bool:
    return any(isinstance(block, WordBlock | PairBlock) for block in terms.blocks)


def _prepare(terms: Terms, texts: Texts) -> _HostChunk:
    tokenizer = terms.tokenizer
    tokens = tokenizer.tokens(texts) if tokenizer.pattern and _has_words(terms) else None
    patterns = (
        count_block(block, texts) for block in terms.blocks if isinstance(block, PatternBlock)
    )
    return _HostChunk(tokenizer.encode(texts), tokens, next(patterns, None))


def _on_device(terms: Terms, host: _HostChunk, device: torch.device) -> Chunk:
    tokenizer, words, grams = terms.tokenizer, None, None
    texts = Characters.of(host.texts, device)
    if host.tokens is not None:
        spans = Spans(*(upload(part, device) for part in host.tokens.strings))
        words = StringIds.of(spans, upload(host.tokens.bounds, device))
    elif _has_words(terms):
        words = StringIds.of(*texts.tokens(tokenizer.name))
        if tokenizer.stop_words:
            words = words.where(words.mapped(tokenizer.is_kept(words.strings.strings)))
    for block in terms.blocks:
        if isinstance(block, CharacterBlock):
            grams = _character_grams(texts, *block.ngrams)
    return Chunk(len(host.texts), words, grams, host.patterns)


def _character_grams(texts: Characters, shortest: int, longest: int) -> CharacterGrams:
    """Split each distinct word into n-grams once, after padding it with a space on both sides."""
    spans, bounds = texts.tokens("whitespace")
    distinct_words, ids = distinct(spans)
    words = Characters(*distinct_words.packed(margin=1))
    sizes = words.bounds.diff()
    owners, places = expand_runs(sizes, len(words.edges) - 1)
    lengths = torch.arange(shortest, longest + 1, device=ids.device).repeat(len(owners), 1)
    # A word with fewer than `shortest` characters is one n-gram.
    lengths[:, 0] = sizes.clamp(max=shortest)[owners]
    first, which = (places[:, None] + lengths <= sizes[owners, None]).nonzero().T.contiguous()
    grams = Spans(words.data, words.edges[first], words.edges[first + lengths[first, which]])
    gram_ids = StringIds.of(grams, torch.searchsorted(first, words.bounds))
    return CharacterGrams(gram_ids, ids.int(), bounds)
