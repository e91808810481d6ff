"""The blocks of word n-grams and of first words."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.errors import InputError
from textclf_torch.features.ngrams.buckets import Buckets
from textclf_torch.features.ngrams.count_matrix import BlockCounts, FoundTerms
from textclf_torch.features.ngrams.lexicon import Lexicon, distinct, merge, pack
from textclf_torch.features.ngrams.phrases import Phrases, learn_phrases
from textclf_torch.features.ngrams.tokenizer import Tokenizer
from textclf_torch.settings.ngrams import MAX_NGRAM


@dataclass(frozen=True)
class WordBlock:
    name: ClassVar[str] = "words"
    prefix: ClassVar[str] = ""

    tokenizer: Tokenizer
    ngrams: tuple[int, int]
    terms: Phrases | Buckets
    fixed: bool = False

    def find(self, texts: Texts) -> FoundTerms:
        tokens = self.tokenizer.tokens(texts)
        return self._found(self.terms.find_ngrams(tokens, self.ngrams), tokens.bounds)

    def learn(self, chunks: list[Texts]) -> tuple[Self, list[BlockCounts]]:
        tokens, ids, bounds = number_tokens(self.tokenizer, chunks)
        terms = learn_phrases(tokens, ids, bounds, self.ngrams)
        if len(terms.tokens) < len(tokens):  # Tokens in too short a text are in no n-gram.
            ids = map_threads(terms.tokens.locate(tokens).take, ids)
        block = replace(self, terms=terms)
        _ = terms.index  # Built once, before the threads ask for it.
        return block, map_threads(
            lambda i, b: block._found(terms.walk(i, b), b).counted(len(terms)), ids, bounds
        )

    def spans(self, text: str) -> np.ndarray:
        tokens = self.tokenizer.tokens([text])
        columns = self.terms.find_ngrams(tokens, self.ngrams)
        first, extra = np.nonzero(columns >= 0)
        starts, ends = self.tokenizer.origins(text)
        edges = starts[tokens.strings.starts[first]], ends[tokens.strings.ends[first + extra] - 1]
        return np.column_stack([columns[first, extra], *edges])

    def _found(self, columns: np.ndarray, bounds: np.ndarray) -> FoundTerms:
        lengths = _ngram_totals(bounds, *self.ngrams)
        return FoundTerms(columns.ravel(), bounds * columns.shape[1], lengths)


class FirstWordBlock(WordBlock):
    """Single words, from a tokenizer that stops after the first few of each text."""

    name: ClassVar[str] = "first_words"
    prefix: ClassVar[str] = "first:"


def number_tokens(
    tokenizer: Tokenizer, chunks: list[Texts]
) -> tuple[Lexicon, list[np.ndarray], list[np.ndarray]]:
    """Return the distinct tokens in order, and each chunk's token ids and text bounds."""

    def read(texts: Texts) -> tuple[Lexicon, np.ndarray, np.ndarray]:
        tokens = tokenizer.tokens(texts)
        words, ids = distinct(tokens.strings)
        return pack(words), ids, tokens.bounds

    lexicons, local_ids, bounds = zip(*map_threads(read, chunks), strict=True)
    tokens, renumberings = merge(lexicons)
    ids = map_threads(lambda new, old: new.take(old, out=old), renumberings, local_ids)
    return tokens, ids, list(bounds)


@kernel
def _ngram_totals(bounds: np.ndarray, shortest: int, longest: int) -> np.ndarray:
    totals = np.empty(len(bounds) - 1, np.int64)
    for text in range(len(totals)):
        totals[text] = 0
        for n in range(shortest, longest + 1):
            totals[text] += max(bounds[text + 1] - bounds[text] - n + 1, 0)
    return totals


def fixed_words(tokenizer: Tokenizer, vocabulary: list[str]) -> WordBlock:
    """Return a block with the user's terms, in the same order, tokenized as texts are."""
    strings, bounds = tokenizer.tokens(vocabulary)
    sizes = np.diff(bounds)
    for row in np.flatnonzero((sizes == 0) | (sizes > MAX_NGRAM)):
        raise InputError(
            f"The term {vocabulary[row]!r} in `vocabulary` has {sizes[row]} tokens under "
            f"this tokenizer and these stop words; a term needs 1 to {MAX_NGRAM}. Remove it."
        )
    tokens, (ids,) = merge([pack(strings)])
    grams = np.full((len(sizes), sizes.max()), -1, np.int32)
    grams[np.arange(sizes.max()) < sizes[:, None]] = ids
    terms = Phrases(tokens, grams)
    last = terms.locate(terms)
    for row in np.flatnonzero(last != np.arange(len(terms))):
        raise InputError(
            f"`vocabulary` lists one term twice, as {vocabulary[row]!r} and "
            f"{vocabulary[last[row]]!r}. Remove one."
        )
    return WordBlock(tokenizer, (int(sizes.min()), int(sizes.max())), terms, fixed=True)
