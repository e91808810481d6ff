"""A chunk of texts on a device, as numbered words and character n-grams."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textclf_torch._core.device import free_memory
from textclf_torch._kernels.threads import one_ahead, runs
from textclf_torch.features.device.scanner import Characters, encode
from textclf_torch.features.device.strings import Spans, distinct, positions, spread, upload
from textclf_torch.features.ngrams.blocks import Terms
from textclf_torch.features.ngrams.characters import CharacterBlock
from textclf_torch.features.ngrams.count_matrix import BlockCounts
from textclf_torch.features.ngrams.lexicon import Lexicon
from textclf_torch.features.ngrams.pairs import PairBlock
from textclf_torch.features.ngrams.patterns import PatternBlock
from textclf_torch.features.ngrams.scanner import Tokens
from textclf_torch.features.ngrams.words import WordBlock

# At its peak, counting holds about this many bytes for each term that a character can begin.
_BYTES_A_TERM = 100
# With larger chunks, the device would stand idle while the host prepares the first.
_MOST_CHARACTERS = 1 << 25


class Numbered(NamedTuple):
    """Runs of strings, such as texts' words. Run i has those from `bounds[i]` to `bounds[i + 1]`.

    Each is given by its number among the distinct `strings`, which are on the host.
    """

    strings: Lexicon
    ids: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, spans: Spans, bounds: Tensor) -> "Numbered":
        strings, ids = distinct(spans)
        return cls(strings.on_host(), ids.int(), bounds)

    def places(self) -> tuple[Tensor, Tensor]:
        """Return each string's run, and its place in that."""
        return spread(self.bounds.diff(), len(self.ids))

    def where(self, keep: Tensor) -> "Numbered":
        kept = positions(keep)
        return Numbered(self.strings, self.ids[kept], torch.searchsorted(kept, self.bounds))

    def mapped(self, values: np.ndarray) -> Tensor:
        """Return for each string the item of `values`, which has one for each distinct string."""
        return upload(values, self.ids.device).index_select(0, self.ids)


class CharacterGrams(NamedTuple):
    """`grams` has a run for each distinct word. Texts have the `words` between their `bounds`."""

    grams: Numbered
    words: Tensor
    bounds: Tensor


class Chunk(NamedTuple):
    """What the blocks need of some texts. Patterns have been counted already, by Python's `re`."""

    n_texts: int
    words: Numbered | None
    characters: CharacterGrams | None
    patterns: BlockCounts | None


class _OnHost(NamedTuple):
    """`tokens` are those of a `token_pattern`."""

    texts: Lexicon
    tokens: Tokens | None
    patterns: BlockCounts | None


def read(terms: Terms, texts: list[str], device: torch.device) -> Iterator[Chunk]:
    """Yield one or more chunks. The host prepares the next while the device works on this one."""
    size = min(_MOST_CHARACTERS, free_memory(device) // (_BYTES_A_TERM * _terms_a_start(terms)))
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    parts = [texts[rows] for rows in runs(lengths + 1, max(size, 1))]
    for prepared in one_ahead(partial(_prepare, terms), parts):
        yield _on_device(terms, prepared, device)


def _terms_a_start(terms: Terms) -> int:
    """Return how many terms can begin at one character, and two more for the scan itself."""
    longest = (getattr(block, "ngrams", (1, 0))[1] for block in terms.blocks)
    return 2 + sum(longest) + sum(getattr(block, "window", 0) for block in terms.blocks)


def _has_words(terms: Terms) -> bool:
    return any(isinstance(block, WordBlock | PairBlock) for block in terms.blocks)


def _prepare(terms: Terms, texts: list[str]) -> _OnHost:
    tokenizer = terms.tokenizer
    tokens = tokenizer.tokens(texts) if tokenizer.pattern and _has_words(terms) else None
    patterns = (block.count(texts) for block in terms.blocks if isinstance(block, PatternBlock))
    return _OnHost(encode(tokenizer, texts), tokens, next(patterns, None))


def _on_device(terms: Terms, host: _OnHost, device: torch.device) -> Chunk:
    tokenizer, words, grams = terms.tokenizer, None, None
    texts = Characters.of(host.texts, tokenizer.lowercase, device)
    if host.tokens is not None:
        spans = Spans(*(upload(part, device) for part in host.tokens.strings))
        words = Numbered.of(spans, upload(host.tokens.bounds, device))
    elif _has_words(terms):
        words = Numbered.of(*texts.tokens(tokenizer.name))
        if tokenizer.stop_words:
            words = words.where(words.mapped(tokenizer.is_kept(words.strings.strings)))
    for block in terms.blocks:
        if isinstance(block, CharacterBlock):
            grams = _character_grams(texts, *block.ngrams)
    return Chunk(len(host.texts), words, grams, host.patterns)


def _character_grams(texts: Characters, shortest: int, longest: int) -> CharacterGrams:
    """Cut up each distinct word once, with a space on both sides of it."""
    spans, bounds = texts.tokens("whitespace")
    distinct_words, ids = distinct(spans)
    words = Characters(*distinct_words.packed(margin=1))
    sizes = words.bounds.diff()
    owners, places = spread(sizes, len(words.edges) - 1)
    lengths = torch.arange(shortest, longest + 1, device=ids.device).repeat(len(owners), 1)
    # A word under `shortest` counts once, whole.
    lengths[:, 0] = sizes.clamp(max=shortest)[owners]
    first, which = (places[:, None] + lengths <= sizes[owners, None]).nonzero().T.contiguous()
    grams = Spans(words.data, words.edges[first], words.edges[first + lengths[first, which]])
    numbered = Numbered.of(grams, torch.searchsorted(first, words.bounds))
    return CharacterGrams(numbered, ids.int(), bounds)
