"""The block of word pairs: two tokens near each other, in either order."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.features.ngrams.count_matrix import BlockCounts, FoundTerms
from textclf_torch.features.ngrams.phrases import Phrases, learn_phrases
from textclf_torch.features.ngrams.tokenizer import Tokenizer
from textclf_torch.features.ngrams.words import number_tokens


@dataclass(frozen=True)
class PairBlock:
    """A term is a phrase of two tokens in dictionary order, at most `window` tokens apart."""

    name: ClassVar[str] = "word_pairs"
    prefix: ClassVar[str] = "pair:"
    fixed: ClassVar[bool] = False

    tokenizer: Tokenizer
    window: int
    terms: Phrases

    def find(self, texts: Texts) -> FoundTerms:
        tokens = self.tokenizer.tokens(texts)
        return self._found(*self._pairs(self.terms.tokens.find(tokens.strings), tokens.bounds))

    def learn(self, chunks: list[Texts]) -> tuple[Self, list[BlockCounts]]:
        tokens, ids, bounds = number_tokens(self.tokenizer, chunks)
        pairs, edges = zip(*map_threads(self._pairs, ids, bounds), strict=True)
        terms = learn_phrases(tokens, list(pairs), [_pair_bounds(part) for part in pairs], (2, 2))
        pairs = tuple(map_threads(terms.tokens.locate(tokens).take, pairs))
        block = replace(self, terms=terms)
        _ = terms.index  # Built once, before the threads ask for it.
        return block, map_threads(lambda p, e: block._found(p, e).counted(len(terms)), pairs, edges)

    def spans(self, text: str) -> np.ndarray:
        """Return (column, start, end) for both words of each known pair, shape (n, 3)."""
        tokens = self.tokenizer.tokens([text])
        positions = _pair_positions(tokens.bounds, self.window)[0].ravel()
        pairs = self._pairs(self.terms.tokens.find(tokens.strings), tokens.bounds)[0]
        starts, ends = self.tokenizer.origins(text)
        edges = starts[tokens.strings.starts[positions]], ends[tokens.strings.ends[positions] - 1]
        spans = np.column_stack([self._columns(pairs).repeat(2), *edges])
        return spans[spans[:, 0] >= 0]

    def _pairs(self, ids: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs' token ids, flattened, and the bounds of each text's pairs."""
        positions, edges = _pair_positions(bounds, self.window)
        left, right = ids[positions[:, 0]], ids[positions[:, 1]]
        return np.column_stack([np.minimum(left, right), np.maximum(left, right)]).ravel(), edges

    def _columns(self, pairs: np.ndarray) -> np.ndarray:
        return self.terms.walk(pairs, _pair_bounds(pairs))[::2, 1].copy()

    def _found(self, pairs: np.ndarray, edges: np.ndarray) -> FoundTerms:
        return FoundTerms(self._columns(pairs), edges, np.diff(edges))


def _pair_bounds(pairs: np.ndarray) -> np.ndarray:
    """Return bounds that make each pair a two-token text, so that it is looked up as a bigram."""
    return np.arange(0, len(pairs) + 1, 2)


@kernel
def _pair_positions(bounds: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    positions = np.empty((bounds[-1] * window, 2), np.int64)
    edges = np.zeros(len(bounds), np.int64)
    count = 0
    for text in range(len(bounds) - 1):
        for left in range(bounds[text], bounds[text + 1]):
            for right in range(left + 1, min(left + window + 1, bounds[text + 1])):
                positions[count, 0], positions[count, 1] = left, right
                count += 1
        edges[text + 1] = count
    return positions[:count], edges
