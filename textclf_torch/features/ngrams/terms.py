"""The whole vocabulary of an n-gram featurizer: its blocks of terms, side by side.

The blocks come in the order words, characters, word pairs, first words and patterns. Only the
blocks that the settings ask for are present. `blocks.py` defines them.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.threads import map_threads, release_freed_memory, text_chunks
from textclf_torch.features.ngrams.blocks import (
    Block,
    CharacterBlock,
    FirstWordBlock,
    PairBlock,
    PatternBlock,
    WordBlock,
    fixed_words,
)
from textclf_torch.features.ngrams.count_matrix import BlockCounts, CsrArrays, stack
from textclf_torch.features.ngrams.lexicon import encode
from textclf_torch.features.ngrams.scanner import scan
from textclf_torch.features.ngrams.tokenizer import Tokenizer, listed_stop_words
from textclf_torch.features.ngrams.vocabularies import Buckets, Phrases
from textclf_torch.settings.ngrams import NgramSettings

# These blocks can be dropped after counting, so `model="auto"` tries with and without each.
OPTIONAL_BLOCKS = ("word_pairs", "first_words")
# With more chunks of text than this, learning their terms leaves much freed memory behind.
_MANY_CHUNKS = 8


class Terms:
    """The vocabulary of an n-gram featurizer, which says what term each column stands for.

    It is a list of blocks, one for each kind of term, such as words or character n-grams. Block i
    has the columns from `edges[i]` to `edges[i + 1]`.
    """

    def __init__(self, tokenizer: Tokenizer, blocks: list[Block]) -> None:
        self.tokenizer = tokenizer
        self.blocks = blocks
        self.edges = np.array([0, *accumulate(len(block.terms) for block in blocks)])

    def __len__(self) -> int:
        return int(self.edges[-1])

    def per_column(self, values: ArrayLike) -> np.ndarray:
        """Expand an array with one value for each block into one with a value for each column."""
        return np.repeat(values, np.diff(self.edges))

    @property
    def may_learn_phrases(self) -> bool:
        """Whether the vocabulary can gain terms of several tokens from the training texts.

        It cannot if every block has only single words, hashed terms or terms that the user listed.
        """
        return any(
            learns_terms(block) and (not isinstance(block, WordBlock) or block.ngrams[1] > 1)
            for block in self.blocks
        )

    @cached_property
    def is_learnt_phrase(self) -> np.ndarray:
        """A mask of the terms that came from the training texts and span several tokens.

        A character n-gram spans several tokens if it crosses punctuation, or if it is in a script
        without spaces, such as Chinese, where each character is a token.
        """
        masks = []
        for block in self.blocks:
            terms: Any = block.terms
            if not learns_terms(block):
                masks.append(np.zeros(len(terms), bool))
            elif isinstance(block, CharacterBlock):
                masks.append(np.diff(scan(terms, "unicode").bounds) > 1)
            else:
                masks.append((terms.grams[:, 1:2] >= 0).any(1))
        return np.concatenate(masks)

    def count(self, texts: Texts) -> tuple[CsrArrays, np.ndarray]:
        """Count this vocabulary's terms in the texts.

        Returns the CSR counts, shape (n_texts, n_terms), and each text's total number of terms in
        each block, shape (n_texts, n_blocks). The totals include terms that are not in the
        vocabulary.
        """
        return self._join([[count_block(block, texts) for block in self.blocks]])

    def learn(self, texts: list[str]) -> tuple["Terms", CsrArrays, np.ndarray]:
        """Build the vocabulary of every term in the texts, and count the terms in the same pass.

        Returns the new vocabulary, followed by the counts and the totals that `count` would give.
        """
        chunks = text_chunks(texts)
        blocks, counts = zip(*(_learn(block, chunks) for block in self.blocks), strict=True)
        terms = Terms(self.tokenizer, list(blocks))
        if len(chunks) > _MANY_CHUNKS:
            release_freed_memory()
        return terms, *terms._join(list(zip(*counts, strict=True)))

    def subset(self, keep: np.ndarray) -> "Terms":
        """Return a vocabulary of only the columns where the mask `keep` is true, in order."""
        blocks = []
        for block, mask in zip(self.blocks, np.split(keep, self.edges[1:-1]), strict=True):
            terms: Any = block.terms if mask.all() else block.terms.subset(np.flatnonzero(mask))
            blocks.append(replace(block, terms=terms))
        return Terms(self.tokenizer, blocks)

    def without(self, names: Collection[str]) -> "Terms":
        """Return the vocabulary without the named blocks."""
        return Terms(self.tokenizer, [block for block in self.blocks if block.name not in names])

    def locate(self, other: "Terms") -> np.ndarray:
        """Return, for each column of `other`, the column of the same term in `self`, or -1.

        `other` must have every block that `self` has, and may have more.
        """
        parts = {block.name: np.full(len(block.terms), -1, np.int32) for block in other.blocks}
        other_terms: dict[str, Any] = {block.name: block.terms for block in other.blocks}
        for block, first in zip(self.blocks, self.edges, strict=False):
            columns = block.terms.locate(other_terms[block.name])
            parts[block.name] = np.where(columns < 0, columns, columns + np.int32(first))
        return np.concatenate(list(parts.values()))

    def names(self, columns: np.ndarray) -> np.ndarray:
        names = np.empty(len(columns), object)
        for block, first, last in zip(self.blocks, self.edges, self.edges[1:], strict=False):
            here = np.flatnonzero((first <= columns) & (columns < last))
            names[here] = [block.prefix + name for name in block.terms.names(columns[here] - first)]
        return names

    def spans(self, text: str) -> np.ndarray:
        """Locate the vocabulary's terms in one text, as rows of (column, start, end), shape (n, 3).

        There is a row for each occurrence. `start` and `end` are character offsets in the original
        text.
        """
        blocks = zip(self.blocks, self.edges, strict=False)
        return np.vstack([block.spans(text) + np.array([first, 0, 0]) for block, first in blocks])

    def _join(self, chunks: Sequence[Sequence[BlockCounts]]) -> tuple[CsrArrays, np.ndarray]:
        """Join counts, given as `chunks[chunk][block]`, into the two results of `count`."""
        rows = stack([[block.rows for block in chunk] for chunk in chunks], self.edges)
        lengths = [np.array([block.lengths for block in chunk]).T for chunk in chunks]
        return rows, np.concatenate(lengths).copy()


def learns_terms(block: Block) -> bool:
    """Tell whether a block learns its vocabulary in training, and is neither hashed nor fixed."""
    return not (block.fixed or isinstance(block.terms, Buckets))


def count_block(block: Block, texts: Texts) -> BlockCounts:
    return block.find(texts).counted(len(block.terms))


def _learn(block: Block, chunks: list[Texts]) -> tuple[Block, list[BlockCounts]]:
    if isinstance(block, PatternBlock) or not learns_terms(block):
        return block, map_threads(partial(count_block, block), chunks)
    return block.learn(chunks)


def initial_terms(settings: NgramSettings, stop_words: list[str] | None = None) -> Terms:
    """Return the vocabulary that the settings describe, as it is before any text has been read.

    Blocks that are hashed or listed by the user are complete, and the others are empty. A saved
    model passes its own `stop_words`, in place of the list that the settings name.
    """
    stop_words = listed_stop_words(settings) if stop_words is None else stop_words
    tokenizer = Tokenizer(settings, stop_words)
    buckets = Buckets(settings.n_buckets) if settings.n_buckets else None
    blocks: list[Block] = []
    if settings.vocabulary:
        blocks.append(fixed_words(tokenizer, settings.vocabulary))
    elif settings.word_ngrams:
        empty = _no_phrases(settings.word_ngrams[1])
        blocks.append(WordBlock(tokenizer, settings.word_ngrams, buckets or empty))
    if settings.char_ngrams:
        blocks.append(CharacterBlock(tokenizer, settings.char_ngrams, buckets or encode([])))
    if settings.word_pairs:
        blocks.append(PairBlock(tokenizer, settings.word_pairs, _no_phrases(2)))
    if settings.first_words:
        opening = Tokenizer(settings, stop_words, limit=settings.first_words)
        blocks.append(FirstWordBlock(opening, (1, 1), _no_phrases(1)))
    if settings.patterns:
        compiled = {name: re.compile(pattern) for name, pattern in settings.patterns.items()}
        blocks.append(PatternBlock(compiled, encode(compiled)))
    return Terms(tokenizer, blocks)


def _no_phrases(longest: int) -> Phrases:
    return Phrases(encode([]), np.empty((0, longest), np.int32))
