"""Join the blocks of terms side by side: words, characters, word pairs, first words, patterns.

Every block has `find`, which lists each text's columns, and `spans`, which locates them in a text.
A block's `learn` returns a copy that has every term of the texts, and each chunk's counts.
"""

import re
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.threads import map_threads, text_chunks
from textclf_torch.features.ngrams.buckets import Buckets
from textclf_torch.features.ngrams.characters import CharacterBlock
from textclf_torch.features.ngrams.count_matrix import BlockCounts, CsrArrays, stack
from textclf_torch.features.ngrams.lexicon import encode
from textclf_torch.features.ngrams.pairs import PairBlock
from textclf_torch.features.ngrams.patterns import PatternBlock
from textclf_torch.features.ngrams.phrases import Phrases
from textclf_torch.features.ngrams.scanner import scan
from textclf_torch.features.ngrams.tokenizer import Tokenizer, listed_stop_words
from textclf_torch.features.ngrams.words import FirstWordBlock, WordBlock, fixed_words
from textclf_torch.settings.ngrams import NgramSettings

Block = WordBlock | CharacterBlock | PairBlock | PatternBlock
# These blocks can be dropped after counting, so `model="auto"` tries with and without each.
OPTIONAL_BLOCKS = ("word_pairs", "first_words")


class Terms:
    """The term of each column. Block i has the columns from `edges[i]` to `edges[i + 1]`."""

    def __init__(self, tokenizer: Tokenizer, blocks: list[Block]) -> None:
        self.tokenizer = tokenizer
        self.blocks = blocks
        self.edges = np.array([0, *accumulate(len(block.terms) for block in blocks)])

    def __len__(self) -> int:
        return int(self.edges[-1])

    def per_column(self, values: Any) -> np.ndarray:
        """Take one value per block, and repeat it for each of that block's columns."""
        return np.repeat(values, np.diff(self.edges))

    @property
    def may_learn_phrases(self) -> bool:
        """Whether some block learns terms of several words from the training texts."""
        return any(
            learns_terms(block) and (not isinstance(block, WordBlock) or block.ngrams[1] > 1)
            for block in self.blocks
        )

    def is_learnt_phrase(self) -> np.ndarray:
        """Return a mask of the terms that were learnt from the texts and have several tokens.

        A character n-gram has several if it crosses punctuation, or is in a script with no spaces.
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
        """Return the counts of known terms, and each text's total of terms, (n_texts, n_blocks)."""
        return self._join([[count_block(block, texts) for block in self.blocks]])

    def learn(self, texts: list[str]) -> tuple["Terms", CsrArrays, np.ndarray]:
        """Return every term of these texts, followed by the two results of `count`."""
        chunks = text_chunks(texts)
        blocks, counts = zip(*(_learn(block, chunks) for block in self.blocks), strict=True)
        terms = Terms(self.tokenizer, list(blocks))
        return terms, *terms._join(list(zip(*counts, strict=True)))

    def subset(self, keep: np.ndarray) -> "Terms":
        """Return the terms where the mask is true, in the same order."""
        blocks = []
        for block, mask in zip(self.blocks, np.split(keep, self.edges[1:-1]), strict=True):
            terms: Any = block.terms if mask.all() else block.terms.subset(np.flatnonzero(mask))
            blocks.append(replace(block, terms=terms))
        return Terms(self.tokenizer, blocks)

    def locate(self, other: "Terms") -> np.ndarray:
        """Return, for each column of `other`, the column of the same term in `self`, or -1."""
        parts = []
        for block, theirs, first in zip(self.blocks, other.blocks, self.edges, strict=False):
            terms: Any = theirs.terms
            found = block.terms.locate(terms)
            parts.append(np.where(found < 0, found, found + np.int32(first)))
        return np.concatenate(parts)

    def names(self, columns: np.ndarray) -> np.ndarray:
        names = np.empty(len(columns), object)
        for block, first, last in zip(self.blocks, self.edges, self.edges[1:], strict=False):
            here = np.flatnonzero((first <= columns) & (columns < last))
            names[here] = [block.prefix + name for name in block.terms.names(columns[here] - first)]
        return names

    def spans(self, text: str) -> np.ndarray:
        """Return (column, start, end) for each known term in the text, shape (n, 3)."""
        blocks = zip(self.blocks, self.edges, strict=False)
        return np.vstack([block.spans(text) + np.array([first, 0, 0]) for block, first in blocks])

    def _join(self, chunks: list[Any]) -> tuple[CsrArrays, np.ndarray]:
        rows = stack([[block.rows for block in chunk] for chunk in chunks], self.edges)
        lengths = [np.array([block.lengths for block in chunk]).T for chunk in chunks]
        return rows, np.concatenate(lengths).copy()


def learns_terms(block: Block) -> bool:
    """Return whether a block's terms come from the training texts."""
    return not (block.fixed or isinstance(block.terms, Buckets))


def count_block(block: Block, texts: Texts) -> BlockCounts:
    return block.find(texts).counted(len(block.terms))


def _learn(block: Block, chunks: list[Texts]) -> tuple[Block, list[BlockCounts]]:
    if isinstance(block, PatternBlock) or not learns_terms(block):
        return block, map_threads(partial(count_block, block), chunks)
    return block.learn(chunks)


def initial_terms(settings: NgramSettings, stop_words: list[str] | None = None) -> Terms:
    """Return the blocks before any text is read: hashed, fixed, or still empty."""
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
