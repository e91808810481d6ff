"""The n-gram block: its fitted terms and weights, and how they are learnt from counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import scipy

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.threads import map_threads, text_chunks
from textclf_torch.errors import InputError
from textclf_torch.features import selection
from textclf_torch.features.base import Arrays, Contributions, Inputs, Matrix
from textclf_torch.features.ngrams import scoring, state
from textclf_torch.features.ngrams.blocks import OPTIONAL_BLOCKS, Terms, initial_terms
from textclf_torch.features.ngrams.count_matrix import CsrArrays, stack
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.features.reduction import Reduction, fit_reduction
from textclf_torch.features.weighting import inverse_frequencies, scheme_of, weigh_rows
from textclf_torch.settings.ngrams import NgramSettings

# Scoring takes texts in jobs of this size, so that their tokens stay in the cache.
_SCORING_JOB_SIZE = 1 << 19


@dataclass(frozen=True, eq=False)
class NgramFeaturizer:
    """`idf` has one factor per term. A factor of 0 empties the column, which prunes a bucket."""

    kind: ClassVar[str] = "ngrams"
    settings: NgramSettings
    terms: Terms
    idf: np.ndarray
    reduction: Reduction | None = None

    @property
    def n_features(self) -> int:
        return len(self.reduction.offset if self.reduction else self.idf)

    def transform(self, inputs: Inputs) -> Matrix:
        matrix = self.term_matrix(inputs)
        return self.reduction.apply(matrix) if self.reduction else matrix

    def term_matrix(self, inputs: Inputs) -> scipy.sparse.csr_matrix:
        """Return the weighted, selected terms before any reduction."""
        scheme, counts = scheme_of(self.settings), inputs.prepared.get(self.kind)
        if counts is not None:
            return _on_host(self.weighted(counts))

        def weigh(chunk: Texts) -> list[CsrArrays]:
            return [weigh_rows(*self.terms.count(chunk), self.terms.edges, self.idf, scheme)]

        return stack(map_threads(weigh, text_chunks(inputs.any_texts)), [0]).to_csr(len(self.idf))

    def score(self, texts: Texts, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `transform` times the weights, and `is_known`, without a matrix of terms."""
        reduction = self.reduction
        table = reduction.projection if reduction else weights
        work = partial(scoring.score, self.terms, self.idf, scheme_of(self.settings), table)
        parts = map_threads(work, text_chunks(texts, _SCORING_JOB_SIZE))
        scores, known = (
            parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        )
        return (scores + reduction.offset) @ weights if reduction else scores, known

    def weighted(self, counts: Counts) -> Any:
        """Return `term_matrix` of texts that are already counted, on the device of the counts."""
        counts = counts.without([b for b in OPTIONAL_BLOCKS if not getattr(self.settings, b)])
        _require_same_counting(counts, self.settings)
        columns = None if counts.terms is self.terms else self.terms.locate(counts.terms)
        return counts.weighted(columns, self.idf, scheme_of(self.settings))

    def is_known(self, inputs: Inputs, block: Any) -> np.ndarray:
        return np.diff((self.term_matrix(inputs) if self.reduction else block).indptr) > 0

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        matrix, reduction = self.term_matrix(row), self.reduction
        columns = matrix.indices
        per_term = reduction.projection[columns] @ weights if reduction else weights[columns]
        shares = dict(zip(columns.tolist(), (per_term * matrix.data).tolist(), strict=True))
        terms = list(zip(self.term_names(columns), shares.values(), strict=True))
        # A term's contribution is divided equally among its occurrences.
        found = self.spans(row.texts[0])
        times = Counter(column for column, _, _ in found)
        spans = [(start, end, shares.get(term, 0.0) / times[term]) for term, start, end in found]
        return Contributions(terms, spans, float(reduction.offset @ weights) if reduction else 0.0)

    def spans(self, text: str) -> list[tuple[int, int, int]]:
        """Return (column of `term_matrix`, start, end) for each term found in a text."""
        spans = self.terms.spans(text)
        return list(map(tuple, spans[self.idf[spans[:, 0]] != 0].tolist()))

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        return self.reduction.projection @ weights if self.reduction else weights

    def term_names(self, terms: np.ndarray) -> list[str]:
        return self.terms.names(terms.astype(np.int64)).tolist()

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return state.dump(self.settings, self.terms, self.idf, self.reduction)

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls(*state.restore(description, arrays))


def terms_to_learn(settings: NgramSettings) -> Terms:
    """Check the weighting and the stop words, and return the blocks that counting starts from."""
    scheme_of(settings)
    terms = initial_terms(settings)
    if isinstance(settings.stop_words, list):
        terms.tokenizer.warn_of_split_stop_words()
    return terms


def count(settings: NgramSettings, texts: list[str]) -> Counts:
    """Return the unpruned counts of every term in the texts."""
    terms, rows, lengths = terms_to_learn(settings).learn(texts)
    matrix = rows.to_csr(len(terms))
    counts = Counts(matrix, np.arange(len(lengths)), lengths, terms, settings.counting())
    return counts.with_copies_of(texts)


def fit_counts(
    counts: Counts, y: Any, settings: NgramSettings, weights: np.ndarray | None = None
) -> tuple[NgramFeaturizer, Matrix]:
    """Return a fitted featurizer and the rows' features. `y` and `weights` guide selection."""
    _require_same_counting(counts, settings)
    df = counts.document_frequencies()
    by_count = settings.max_features and settings.weighting != "binary"
    totals = counts.term_frequencies() if by_count else df
    keep, idf = _prune(
        counts.terms, df, totals, len(counts), settings, _rare_phrases(counts, df, settings)
    )
    matrix = _weigh_kept(counts, keep, idf, settings)
    if settings.select:
        scores = selection.relevance(_on_host(matrix), y, settings.select, weights)
        k = settings.select_k or selection.DEFAULT_SELECT_K
        keep[keep] = selection.top_k(scores, idf[keep] != 0, k)
        _require_terms(keep, len(counts))
        matrix = _weigh_kept(counts, keep, idf, settings)
    matrix = _on_host(matrix) if settings.reduce else matrix
    reduction = fit_reduction(matrix, settings) if settings.reduce else None
    fitted = NgramFeaturizer(settings, counts.terms.subset(keep), idf[keep], reduction)
    return fitted, reduction.apply(matrix) if reduction else matrix


def fit_document_frequencies(
    df: np.ndarray, n_documents: int, settings: NgramSettings
) -> NgramFeaturizer:
    """Fit hashed terms from their document frequencies alone."""
    terms = initial_terms(settings)
    for name in ("select", "reduce", "max_features"):
        if getattr(settings, name):
            raise InputError(f"`{name}` needs all the texts in memory. Drop it to stream.")
    if df.shape != (len(terms),) or not ((df >= 0) & (df <= n_documents)).all():
        raise InputError(
            f"Expected {len(terms):,} document frequencies, each from 0 to {n_documents:,}. "
            "Sum Counts.document_frequencies() over the batches."
        )
    return NgramFeaturizer(settings, terms, _prune(terms, df, df, n_documents, settings)[1])


def _require_same_counting(counts: Counts, settings: NgramSettings) -> None:
    for name, value in settings.counting().items():
        if counts.settings[name] != value:
            raise InputError(f"These counts were made with another {name}. Count the texts again.")


def _rare_phrases(counts: Counts, df: np.ndarray, settings: NgramSettings) -> np.ndarray | None:
    """Return a mask of the terms of several words that too few distinct texts have.

    The phrases that only one text has get equal weights, and can be chained to recover that text.
    """
    if settings.min_phrase_df == 1 or not counts.terms.may_learn_phrases:
        return None
    distinct_texts = df - counts.frequencies_among_copies()
    return (distinct_texts < settings.min_phrase_df) & counts.terms.is_learnt_phrase()


def _prune(
    terms: Terms,
    df: np.ndarray,
    totals: np.ndarray,
    n_documents: int,
    settings: NgramSettings,
    barred: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the raw columns to keep, and every raw column's IDF."""
    if n_documents == 0:
        raise InputError("There are no texts to fit the features on.")
    fixed = terms.per_column([block.fixed for block in terms.blocks])
    keep = selection.within_frequency_limits(df, n_documents, settings) & ~fixed
    if barred is not None:
        keep &= ~barred
    if settings.max_features:
        keep = selection.top_k(totals, keep, settings.max_features)
    keep |= fixed
    _require_terms(keep, n_documents, pruned=bool(df.any()))
    idf = inverse_frequencies(df, n_documents, settings)
    if settings.n_buckets:
        return np.ones_like(keep), idf * keep
    return keep, idf


def _require_terms(keep: np.ndarray, n_documents: int, pruned: bool = True) -> None:
    if keep.any():
        return
    cause = (
        "no term is left within the frequency limits. Lower `min_df` or `min_phrase_df`, or raise "
        "`max_df`"
        if pruned
        else "they are empty, or hold only stop words and what the tokenizer skips. Check the "
        "text column, `stop_words`, `token_pattern` and `word_ngrams`"
    )
    raise InputError(f"The {n_documents:,} training texts give an empty vocabulary: {cause}.")


def _on_host(matrix: Any) -> scipy.sparse.csr_matrix:
    return matrix if isinstance(matrix, scipy.sparse.csr_matrix) else matrix.to_scipy()


def _weigh_kept(counts: Counts, keep: np.ndarray, idf: np.ndarray, settings: NgramSettings) -> Any:
    columns = None if keep.all() else np.cumsum(keep, dtype=np.int32) * keep - np.int32(1)
    return counts.weighted(columns, idf[keep], scheme_of(settings))
