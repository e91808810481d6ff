"""The block of character n-grams within words, as scikit-learn's `char_wb` defines them.

A word is a run between white space, with a space added on both sides. Each distinct word of a
chunk of texts is split into n-grams and looked up once, however often it occurs.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.features.ngrams.buckets import Buckets
from textclf_torch.features.ngrams.count_matrix import BlockCounts, FoundTerms
from textclf_torch.features.ngrams.lexicon import Lexicon, Strings, distinct, merge, pack
from textclf_torch.features.ngrams.scanner import scan
from textclf_torch.features.ngrams.tokenizer import Tokenizer


class _WordIndex(NamedTuple):
    """`text_bounds` cuts the ids in `words` by text, and `word_bounds` cuts the n-grams by word."""

    words: np.ndarray
    text_bounds: np.ndarray
    word_bounds: np.ndarray


@dataclass(frozen=True)
class CharacterBlock:
    name: ClassVar[str] = "characters"
    prefix: ClassVar[str] = "char:"
    fixed: ClassVar[bool] = False

    tokenizer: Tokenizer
    ngrams: tuple[int, int]
    terms: Lexicon | Buckets

    def find(self, texts: Texts) -> FoundTerms:
        grams, index = self._split(texts)
        return _found(self.terms.find(grams), index)

    def learn(self, chunks: list[Texts]) -> tuple[Self, list[BlockCounts]]:
        lexicons, ids, indexes = zip(*map_threads(self._distinct_ngrams, chunks), strict=True)
        terms, renumberings = merge(lexicons)
        block = replace(self, terms=terms)
        return block, map_threads(
            lambda new, old, index: _found(new[old], index).counted(len(terms)),
            renumberings,
            ids,
            indexes,
        )

    def spans(self, text: str) -> np.ndarray:
        words = scan(self.tokenizer.encode([text]), "whitespace").strings
        padded = pack(words, margin=1)
        first, last, bounds = _ngrams(padded.data, padded.offsets, *self.ngrams)
        columns = self.terms.find(Strings(padded.data, first, last))
        word = np.repeat(np.arange(len(padded)), np.diff(bounds))
        shift = words.starts[word] - padded.offsets[word] - 1
        low, high = words.starts[word], words.ends[word] - 1
        starts, ends = self.tokenizer.origins(text)
        first, last = np.clip(first + shift, low, high), np.clip(last - 1 + shift, low, high)
        return np.column_stack([columns, starts[first], ends[last]])[columns >= 0]

    def _split(self, texts: Texts) -> tuple[Strings, _WordIndex]:
        tokens = scan(self.tokenizer.encode(texts), "whitespace")
        words, ids = distinct(tokens.strings)
        padded = pack(words, margin=1)
        starts, ends, bounds = _ngrams(padded.data, padded.offsets, *self.ngrams)
        return Strings(padded.data, starts, ends), _WordIndex(ids, tokens.bounds, bounds)

    def _distinct_ngrams(self, texts: Texts) -> tuple[Lexicon, np.ndarray, _WordIndex]:
        grams, index = self._split(texts)
        terms, ids = distinct(grams)
        return pack(terms), ids, index


def _found(gram_columns: np.ndarray, index: _WordIndex) -> FoundTerms:
    columns, bounds = _expand(gram_columns, *index)
    return FoundTerms(columns, bounds, bounds[1:] - bounds[:-1])


@kernel
def _ngrams(
    data: np.ndarray, offsets: np.ndarray, shortest: int, longest: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the byte ranges of each word's n-grams. A word below `shortest` is one n-gram."""
    starts = np.empty(len(data) * (longest - shortest + 1), np.int64)
    ends = np.empty(len(starts), np.int64)
    bounds = np.empty(len(offsets), np.int64)
    edges = np.empty(len(data), np.int64)
    bounds[0] = count = 0
    for word in range(len(offsets) - 1):
        size = 0
        for position in range(offsets[word], offsets[word + 1]):
            edges[size] = position
            size += data[position] & 0xC0 != 0x80
        edges[size] = offsets[word + 1]
        for n in range(min(shortest, size), min(longest, size) + 1):
            for first in range(size - n + 1):
                starts[count], ends[count] = edges[first], edges[first + n]
                count += 1
        bounds[word + 1] = count
    return starts[:count], ends[:count], bounds


@kernel
def _expand(
    gram_columns: np.ndarray, words: np.ndarray, text_bounds: np.ndarray, word_bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns of all n-grams of all words, text by text, and each text's bounds."""
    total = 0
    for word in words:
        total += word_bounds[word + 1] - word_bounds[word]
    columns = np.empty(total, np.int32)
    bounds = np.empty(len(text_bounds), np.int64)
    bounds[0] = count = 0
    for text in range(len(text_bounds) - 1):
        for i in range(text_bounds[text], text_bounds[text + 1]):
            for gram in range(word_bounds[words[i]], word_bounds[words[i] + 1]):
                columns[np.uint64(count)] = gram_columns[np.uint64(gram)]
                count += 1
        bounds[text + 1] = count
    return columns, bounds
