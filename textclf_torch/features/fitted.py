"""Everything a fit learns, and how it is learned from counts."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch.errors import InputError
from textclf_torch.features import selection
from textclf_torch.features.blocks import Terms
from textclf_torch.features.counts import Counts
from textclf_torch.features.reduction import Reduction, fit_reduction
from textclf_torch.features.rows import Rows, stack
from textclf_torch.features.settings import Settings
from textclf_torch.features.weighting import (
    inverse_frequencies,
    scheme_of,
    weigh_counts,
    weigh_rows,
)
from textclf_torch.parallel import map_threads, text_chunks


class Fitted(NamedTuple):
    settings: Settings
    terms: Terms
    idf: np.ndarray
    """One factor a term. Zero empties the column, which is how a bucket is pruned."""
    reduction: Reduction | None = None

    def weigh_texts(self, texts: list[str]) -> csr_matrix:
        scheme = scheme_of(self.settings)

        def weigh(chunk: list[str]) -> list[Rows]:
            return [weigh_rows(*self.terms.count(chunk), self.terms.edges, self.idf, scheme)]

        return stack(map_threads(weigh, text_chunks(texts)), [0]).to_csr(len(self.idf))

    def weigh_counts(self, counts: Counts) -> csr_matrix:
        columns = self.terms.locate(counts.terms)
        return weigh_counts(counts, columns, self.idf, scheme_of(self.settings))

    def reduced(self, matrix: csr_matrix) -> csr_matrix:
        return matrix if self.reduction is None else self.reduction.apply(matrix)


def fit_counts(counts: Counts, y: Any, settings: Settings) -> tuple[Fitted, csr_matrix]:
    """Return the fit, and the training matrix before any reduction."""
    df = counts.document_frequencies()
    by_count = settings.max_features and settings.weighting != "binary"
    totals = counts.term_frequencies() if by_count else df
    keep, idf = _prune(counts.terms, df, totals, len(counts), settings)
    matrix = _weigh_kept(counts, keep, idf, settings)
    if settings.select:
        scores = selection.label_scores(matrix, y, settings.select)
        k = settings.select_k or selection.DEFAULT_SELECT_K
        keep[keep] = selection.best(scores, idf[keep] != 0, k)
        _require_terms(keep, len(counts))
        matrix = _weigh_kept(counts, keep, idf, settings)
    reduction = fit_reduction(matrix, settings) if settings.reduce else None
    return Fitted(settings, counts.terms.subset(keep), idf[keep], reduction), matrix


def fit_frequencies(terms: Terms, df: np.ndarray, n_documents: int, settings: Settings) -> Fitted:
    for name in ("select", "reduce", "max_features"):
        if getattr(settings, name):
            raise InputError(f"features.{name} needs all the texts in memory. Drop it to stream.")
    if df.shape != (len(terms),) or not ((df >= 0) & (df <= n_documents)).all():
        raise InputError(
            f"Expected {len(terms):,} document frequencies, each from 0 to {n_documents:,}. "
            "Sum Counts.document_frequencies() over the batches."
        )
    return Fitted(settings, terms, _prune(terms, df, df, n_documents, settings)[1])


def _prune(
    terms: Terms, df: np.ndarray, totals: np.ndarray, n_documents: int, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Return which raw columns remain, and every raw column's IDF."""
    if n_documents == 0:
        raise InputError("There are no texts to fit the features on.")
    fixed = terms.per_column([block.fixed for block in terms.blocks])
    keep = selection.within_frequency_limits(df, n_documents, settings) & ~fixed
    if settings.max_features:
        keep = selection.best(totals, keep, settings.max_features)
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
        "no term is left within the frequency limits. Lower features.min_df or raise .max_df"
        if pruned
        else "they are empty, or hold only stop words and what the tokenizer skips. Check the "
        "text column, features.stop_words, .token_pattern and .word_ngrams"
    )
    raise InputError(f"The {n_documents:,} training texts give an empty vocabulary: {cause}.")


def _weigh_kept(
    counts: Counts, keep: np.ndarray, idf: np.ndarray, settings: Settings
) -> csr_matrix:
    columns = None if keep.all() else np.cumsum(keep, dtype=np.int32) * keep - np.int32(1)
    return weigh_counts(counts, columns, idf[keep], scheme_of(settings))
