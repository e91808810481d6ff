"""Features that compare two texts, such as a claim and its evidence.

A linear model of the two texts joined cannot tell what they share. So the features are three blocks
of words: those in both texts, those only in the first, and those only in the second. After them
come five measures of overlap for each kind of term: words, adjacent words, and character n-grams.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from textclf_torch.features.base import Arrays, Contributions, Inputs, Matrix, as_texts
from textclf_torch.features.ngrams import featurizer as ngrams
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer
from textclf_torch.settings.ngrams import NgramSettings

# Each block of words, with the length that it has in a row.
WORD_BLOCKS = {"both": 0.5, "first only": 1.0, "second only": 1.0}
_MEASURES = (
    "cosine",
    "share of the first",
    "share of the second",
    "number only in the first",
    "number only in the second",
)
# The standard deviation of each measure, which gives all of them together a length of about 1.
_SPREAD = 0.25
_TERMS = NgramSettings(word_ngrams=(1, 1), char_ngrams=(3, 5), word_pairs=1, norm=None)
_PREFIX = "pairs."


def second_texts(inputs: Inputs, column: str) -> list[str]:
    return as_texts(list(inputs.columns[column])) if len(inputs) else []


@dataclass(frozen=True, eq=False)
class PairFeaturizer:
    """Compares each row's text with the one in `column`, by the terms in `vocabulary`.

    The measures of overlap become `(measures - centre) * scale`.
    """

    kind: ClassVar[str] = "pairs"
    column: str
    vocabulary: NgramFeaturizer
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, inputs: Inputs, column: str) -> tuple[Self, Matrix]:
        """Return the fitted featurizer, and the features of the rows that it was fitted on."""
        counts = ngrams.count(_TERMS, inputs.texts + second_texts(inputs, column))
        vocabulary, both = ngrams.fit_counts(counts, None, _TERMS)
        words, measures = _compare(vocabulary, both[: len(inputs)], both[len(inputs) :])
        deviations = measures.std(0)
        scale = _SPREAD / np.where(deviations > 1e-6, deviations, np.inf)
        fitted = cls(column, vocabulary, measures.mean(0), scale)
        return fitted, fitted._joined(words, measures)

    @property
    def n_words(self) -> int:
        return int(self.vocabulary.terms.edges[1])

    @property
    def n_features(self) -> int:
        return len(WORD_BLOCKS) * self.n_words + len(self.centre)

    def transform(self, inputs: Inputs) -> sparse.csr_matrix:
        texts = list(inputs.any_texts), second_texts(inputs, self.column)
        first, second = (self.vocabulary.term_matrix(Inputs(side)) for side in texts)
        return self._joined(*_compare(self.vocabulary, first, second))

    def _joined(self, words: sparse.csr_matrix, measures: np.ndarray) -> sparse.csr_matrix:
        scaled = sparse.csr_matrix((measures - self.centre) * self.scale)
        return sparse.hstack([words, scaled], "csr", np.float32)

    def is_known(self, inputs: Inputs, block: Matrix) -> np.ndarray:
        return self.transform(inputs)[:, : -len(self.centre)].getnnz(1) > 0

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        features = self.transform(row)
        shares = (weights[features.indices] * features.data).tolist()
        return Contributions(list(zip(self.term_names(features.indices), shares, strict=True)), [])

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def term_names(self, terms: np.ndarray) -> list[str]:
        """Name words as in "second only: not", and measures as in "[words: cosine]"."""
        sides = list(WORD_BLOCKS)
        kinds = (block.name.replace("_", " ") for block in self.vocabulary.terms.blocks)
        measures = [f"[{kind}: {measure}]" for kind in kinds for measure in _MEASURES]
        first_measure = len(sides) * self.n_words
        words = self.vocabulary.term_names(terms % max(self.n_words, 1))
        return [
            measures[term - first_measure]
            if term >= first_measure
            else f"{sides[term // self.n_words]}: {word}"
            for term, word in zip(terms.tolist(), words, strict=True)
        ]

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        description, arrays = self.vocabulary.state()
        arrays |= {"centre": self.centre, "scale": self.scale}
        renamed = {_PREFIX + name: array for name, array in arrays.items()}
        return {"column": self.column, "vocabulary": description}, renamed

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self:
        own = {
            name.removeprefix(_PREFIX): arrays[name] for name in arrays if name.startswith(_PREFIX)
        }
        vocabulary = NgramFeaturizer.from_state(description["vocabulary"], own)
        return cls(description["column"], vocabulary, own["centre"], own["scale"])


def _compare(
    vocabulary: NgramFeaturizer, first: Any, second: Any
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return the blocks of words and the raw measures, from the two sides' matrices of terms.

    Only whether a text has a term matters. The cosine weights each term by its IDF.
    """
    first, second = first.sign(), second.sign()
    shared = first.multiply(second).tocsr()
    # For each kind of term, one column counts a row's terms, and another sums their squared IDF.
    edges = vocabulary.terms.edges
    kinds = np.eye(len(edges) - 1)[vocabulary.terms.per_column(np.arange(len(edges) - 1))]
    summing = np.hstack([kinds, kinds * np.square(vocabulary.idf, dtype=float)[:, None]])
    (n_first, squares_first), (n_second, squares_second), (n_shared, squares_shared) = (
        np.hsplit(matrix @ summing, 2) for matrix in (first, second, shared)
    )
    measures = [
        squares_shared / np.sqrt(squares_first * squares_second).clip(1),
        n_shared / n_first.clip(1),
        n_shared / n_second.clip(1),
        np.log1p(n_first - n_shared),
        np.log1p(n_second - n_shared),
    ]
    first, second, shared = (matrix[:, : edges[1]] for matrix in (first, second, shared))
    blocks = [shared, first - shared, second - shared]
    for block, length in zip(blocks, WORD_BLOCKS.values(), strict=True):
        sizes = np.diff(block.indptr)
        block.data *= (length / np.sqrt(sizes.clip(1))).repeat(sizes)
    by_kind = np.stack(measures, axis=2)
    return sparse.hstack(blocks, "csr"), by_kind.reshape(
        len(by_kind), by_kind.shape[1] * len(_MEASURES)
    )
