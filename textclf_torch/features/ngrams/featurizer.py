"""The n-gram featurizer: using a fitted one, fitting one, and restoring a saved one.

Fitting has two steps. `count` tokenizes the texts and counts every term. `fit_counts` then prunes
terms by frequency, weights them, and optionally applies feature selection and LSA or PCA. Folds can
share the first step, which is the slow one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import scipy

from textclf_torch._kernels.packed_texts import PADDING, Texts
from textclf_torch._kernels.threads import map_threads, text_chunks
from textclf_torch.errors import InputError
from textclf_torch.features.base import Arrays, Contributions, Inputs, Matrix
from textclf_torch.features.ngrams import scoring
from textclf_torch.features.ngrams.blocks import Block, PatternBlock
from textclf_torch.features.ngrams.count_matrix import CsrArrays, stack
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.features.ngrams.lexicon import Lexicon
from textclf_torch.features.ngrams.terms import OPTIONAL_BLOCKS, Terms, initial_terms
from textclf_torch.features.ngrams.vocabularies import Buckets, Phrases
from textclf_torch.features.reduction import (
    DEFAULT_SELECT_K,
    Reduction,
    fit_reduction,
    relevance,
    top_k,
    within_frequency_limits,
)
from textclf_torch.features.weighting import inverse_frequencies, scheme_of, weigh_rows
from textclf_torch.settings.ngrams import NgramSettings, restore_ngram_settings

# Scoring takes texts in jobs of this size, so that their tokens stay in the CPU's cache.
_SCORING_JOB_SIZE = 1 << 18

# The version of the saved form of the features.
FORMAT = 4


@dataclass(frozen=True, eq=False)
class NgramFeaturizer:
    """A fitted vocabulary and weighting, which turn texts into n-gram features such as TF-IDF.

    `idf` has one factor for each term. With hashing, a bucket outside the frequency limits keeps
    its column and gets the factor 0. `reduction` is the fitted LSA or PCA, if the settings ask for
    one.
    """

    kind: ClassVar[str] = "ngrams"
    settings: NgramSettings
    terms: Terms
    idf: np.ndarray
    reduction: Reduction | None = None

    @property
    def n_features(self) -> int:
        return len(self.reduction.offset if self.reduction else self.idf)

    @cached_property
    def space_column(self) -> int:
        """The column of the character 1-gram " ", or -1 if there is none.

        Every word is padded with spaces, so that term says nothing about a text. It is the one term
        that two unrelated characters have in common.
        """
        if not self.settings.char_ngrams or self.settings.char_ngrams[0] > 1:
            return -1
        first, second = (set(self.term_matrix(Inputs([text])).indices.tolist()) for text in "𐀀𒀀")
        return max(first & second, default=-1)

    def transform(self, inputs: Inputs) -> Matrix:
        matrix = self.term_matrix(inputs)
        return self.reduction.apply(matrix) if self.reduction else matrix

    def term_matrix(self, inputs: Inputs) -> scipy.sparse.csr_matrix:
        """Return the weighted terms before any LSA or PCA, as CSR of shape (rows, n_terms)."""
        scheme = scheme_of(self.settings)
        counts = inputs.prepared.get(self.kind)
        if counts is not None:
            return _on_host(self.weighted(counts))

        def weigh(chunk: Texts) -> list[CsrArrays]:
            return [weigh_rows(*self.terms.count(chunk), self.terms.edges, self.idf, scheme)]

        return stack(map_threads(weigh, text_chunks(inputs.any_texts)), [0]).to_csr(len(self.idf))

    def score(self, texts: Texts, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Multiply the texts' features by `weights`, without building the feature matrix.

        This is the fast path of prediction. `weights` has shape (n_features, k). Returns the
        scores, shape (texts, k), and whether each text has any known term, shape (texts,).
        """
        reduction = self.reduction
        table = reduction.projection if reduction else weights
        work = partial(
            scoring.score, self.terms, self.idf, scheme_of(self.settings), table, self.space_column
        )
        parts = map_threads(work, text_chunks(texts, _SCORING_JOB_SIZE))
        if len(parts) == 1:
            scores, known = parts[0]
        else:
            scores, known = map(np.concatenate, zip(*parts, strict=True))
        if reduction:
            scores = (scores + reduction.offset) @ weights
        return scores, known

    def weighted(self, counts: Counts) -> Any:
        """Apply the fitted vocabulary and weighting to raw counts, before any LSA or PCA.

        The result is a CSR matrix on the same device as the counts.
        """
        _require_same_counting(counts, self.settings)
        columns = None if counts.terms is self.terms else self.terms.locate(counts.terms)
        return counts.weighted(columns, self.idf, scheme_of(self.settings))

    def is_known(self, inputs: Inputs, block: Any) -> np.ndarray:
        matrix = self.term_matrix(inputs) if self.reduction else block
        sizes = np.diff(matrix.indptr)
        if self.space_column >= 0:
            sizes = sizes - matrix[:, self.space_column].getnnz(1)
        return sizes > 0

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        reduction = self.reduction
        matrix = self.term_matrix(row)
        columns = matrix.indices
        per_term = reduction.projection[columns] @ weights if reduction else weights[columns]
        shares = dict(zip(columns.tolist(), (per_term * matrix.data).tolist(), strict=True))
        terms = list(zip(self.term_names(columns), shares.values(), strict=True))
        # A term's contribution is divided equally among its occurrences.
        occurrences = self.spans(row.texts[0])
        times = Counter(column for column, _, _ in occurrences)
        spans = [
            (start, end, shares.get(term, 0.0) / times[term]) for term, start, end in occurrences
        ]
        return Contributions(terms, spans, float(reduction.offset @ weights) if reduction else 0.0)

    def spans(self, text: str) -> list[tuple[int, int, int]]:
        """Return (column, start, end) for each occurrence of a known term in the text.

        The columns are those of `term_matrix`, and `text[start:end]` is the occurrence.
        """
        spans = self.terms.spans(text)
        return list(map(tuple, spans[self.idf[spans[:, 0]] != 0].tolist()))

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        return self.reduction.projection @ weights if self.reduction else weights

    def term_names(self, terms: np.ndarray) -> list[str]:
        return self.terms.names(terms.astype(np.int64)).tolist()

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the JSON values and the arrays to save. See docs/reference/model-format.md."""
        settings = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self.settings).items()
        }
        arrays = {"idf": self.idf}
        if self.reduction:
            arrays |= self.reduction._asdict()
        for block in self.terms.blocks:
            for name, array in block.terms.arrays().items():
                arrays[f"{block.name}.{name}"] = array
        stop_words = list(self.terms.tokenizer.stop_words)
        return {"format": FORMAT, "settings": settings, "stop_words": stop_words}, arrays

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self:
        """Rebuild a featurizer from the results of `state`. Damaged data raises InputError."""
        version = description.get("format") if isinstance(description, Mapping) else None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(
                f"The features were saved in format {version}, but this version of textclf_torch "
                f"reads only formats up to {FORMAT}. Upgrade textclf_torch."
            )
        try:
            _require_valid(version in range(1, FORMAT + 1), "the format number")
            settings = restore_ngram_settings(description["settings"])
            scheme_of(settings)  # This refuses an unknown weighting.
            terms = _restore_terms(settings, description["stop_words"], arrays)
            # NumPy's own copy is on huge pages, which make random reads faster.
            idf = _saved_array(arrays, "idf", np.float32, 1).copy()
            _require_valid(len(idf) == len(terms) > 0 and idf.min() >= 0, "idf")
            reduction = _restore_reduction(arrays, len(terms)) if settings.reduce else None
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise InputError(
                f"The saved features are damaged ({cause}). Copy the model again from its source, "
                "or train it again."
            ) from error
        return cls(settings, terms, idf, reduction)


def terms_to_learn(settings: NgramSettings) -> Terms:
    """Return `initial_terms(settings)`, after checking the weighting and the stop words."""
    scheme_of(settings)
    terms = initial_terms(settings)
    if isinstance(settings.stop_words, list):
        terms.tokenizer.warn_of_split_stop_words()
    return terms


def count(settings: NgramSettings, texts: list[str]) -> Counts:
    """Learn every term of the texts, and return the raw counts, with nothing pruned or weighted."""
    terms, rows, lengths = terms_to_learn(settings).learn(texts)
    matrix = rows.to_csr(len(terms))
    counts = Counts(matrix, np.arange(len(lengths)), lengths, terms, settings.counting())
    return counts.with_copies_of(texts)


def fit_counts(
    counts: Counts, y: Any, settings: NgramSettings, weights: np.ndarray | None = None
) -> tuple[NgramFeaturizer, Matrix]:
    """Fit a featurizer on raw counts. Return it, and the features of the counted rows.

    The encoded labels `y` and the row `weights` are used only by `select`, to choose terms. If the
    counts have word pairs or first words and the settings do not, those blocks are left out.
    """
    _require_same_counting(counts, settings)
    df = counts.document_frequencies()
    # `max_features` keeps the terms with the highest totals. Binary features count once per text.
    if settings.max_features and settings.weighting != "binary":
        totals = counts.term_frequencies()
    else:
        totals = df
    unused = _unused_blocks(settings)
    barred = counts.terms.per_column([name in unused for name in counts.block_names])
    barred |= _rare_phrases(counts, df, settings)
    keep, idf = _prune(counts.terms, df, totals, len(counts), settings, barred)
    matrix = _weigh_kept(counts, keep, idf, settings)
    if settings.select:
        scores = relevance(_on_host(matrix), y, settings.select, weights)
        k = settings.select_k or DEFAULT_SELECT_K
        keep[keep] = top_k(scores, idf[keep] != 0, k)
        _require_terms(keep, len(counts))
        matrix = _weigh_kept(counts, keep, idf, settings)
    reduction = None
    if settings.reduce:
        matrix = _on_host(matrix)
        reduction = fit_reduction(matrix, settings)
        matrix = reduction.apply(matrix)
    terms = counts.terms.subset(keep).without(unused)
    return NgramFeaturizer(settings, terms, idf[keep], reduction), matrix


def fit_document_frequencies(
    df: np.ndarray, n_documents: int, settings: NgramSettings
) -> NgramFeaturizer:
    """Fit a hashed featurizer from `df`, the number of texts that have each bucket.

    Streaming uses this, since document frequencies can be summed over batches of texts.
    """
    terms = initial_terms(settings)
    for name in ("select", "reduce", "max_features"):
        if getattr(settings, name):
            raise InputError(
                f"`{name}` needs all the texts in memory, so it cannot be used when streaming. "
                "Remove it."
            )
    if df.shape != (len(terms),) or not ((df >= 0) & (df <= n_documents)).all():
        raise InputError(
            f"Expected {len(terms):,} document frequencies, each from 0 to {n_documents:,}. "
            "Sum Counts.document_frequencies() over the batches."
        )
    _, idf = _prune(terms, df, df, n_documents, settings)
    return NgramFeaturizer(settings, terms, idf)


def _unused_blocks(settings: NgramSettings) -> list[str]:
    return [name for name in OPTIONAL_BLOCKS if not getattr(settings, name)]


def _require_same_counting(counts: Counts, settings: NgramSettings) -> None:
    for name, value in settings.counting().items():
        if counts.settings[name] != value and name not in _unused_blocks(settings):
            raise InputError(
                f"These counts were made with a different value of `{name}`. Count the texts "
                "again with the current settings."
            )


def _rare_phrases(counts: Counts, df: np.ndarray, settings: NgramSettings) -> np.ndarray:
    """Return a mask of the multi-word terms found in fewer than `min_phrase_df` distinct texts.

    They are dropped for privacy. Phrases that are unique to one text all get equal weights, so
    someone with the model could pick them out and rebuild the text from their overlaps: "my pin"
    and "pin is" give "my pin is".
    """
    if settings.min_phrase_df == 1 or not counts.terms.may_learn_phrases:
        return np.zeros(len(df), bool)
    distinct_texts = df - counts.frequencies_among_copies()
    return (distinct_texts < settings.min_phrase_df) & counts.terms.is_learnt_phrase


def _prune(
    terms: Terms,
    df: np.ndarray,
    totals: np.ndarray,
    n_documents: int,
    settings: NgramSettings,
    barred: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `min_df`, `max_df` and `max_features`. Return a mask of kept columns, and the IDF.

    Both results have an item for every term, kept or not. `max_features` keeps the terms with the
    highest `totals`, their counts over all texts. Terms in the mask `barred` are dropped too. With
    hashing, every column is kept, and a pruned one gets IDF 0.
    """
    if n_documents == 0:
        raise InputError("There are no texts to fit the features on.")
    fixed = terms.per_column([block.fixed for block in terms.blocks])
    keep = within_frequency_limits(df, n_documents, settings) & ~fixed
    if barred is not None:
        keep &= ~barred
    if settings.max_features:
        keep = top_k(totals, keep, settings.max_features)
    keep |= fixed
    _require_terms(keep, n_documents, pruned=bool(df.any()))
    idf = inverse_frequencies(df, n_documents, settings)
    if settings.n_buckets:
        return np.ones_like(keep), idf * keep
    return keep, idf


def _require_terms(keep: np.ndarray, n_documents: int, pruned: bool = True) -> None:
    """Raise InputError if no term is kept. `pruned` is false if the texts had no terms at all."""
    if keep.any():
        return
    if pruned:
        cause = (
            "no term is left within the frequency limits. Lower `min_df` or `min_phrase_df`, or "
            "raise `max_df`"
        )
    else:
        cause = (
            "they are empty, or hold only stop words and characters that the tokenizer skips. "
            "Check the text column, `stop_words`, `token_pattern` and `word_ngrams`"
        )
    raise InputError(f"The {n_documents:,} training texts give an empty vocabulary: {cause}.")


def _on_host(matrix: Any) -> scipy.sparse.csr_matrix:
    return matrix if isinstance(matrix, scipy.sparse.csr_matrix) else matrix.to_scipy()


def _weigh_kept(counts: Counts, keep: np.ndarray, idf: np.ndarray, settings: NgramSettings) -> Any:
    """Return the weighted features of only the columns where the mask `keep` is true."""
    columns = None if keep.all() else np.cumsum(keep, dtype=np.int32) * keep - np.int32(1)
    return counts.weighted(columns, idf[keep], scheme_of(settings))


def _restore_terms(settings: NgramSettings, stop_words: Any, arrays: Arrays) -> Terms:
    """Rebuild a saved vocabulary from its arrays, raising ValueError if they are inconsistent.

    The kernels do not check their indices, so every saved array must be checked before use.
    """
    is_list_of_words = type(stop_words) is list and set(map(type, stop_words)) <= {str}
    _require_valid(is_list_of_words, "the stop words")
    initial = initial_terms(settings, stop_words)
    blocks = [replace(block, terms=_restore_vocabulary(block, arrays)) for block in initial.blocks]
    return Terms(initial.tokenizer, blocks)


def _restore_reduction(arrays: Arrays, n_terms: int) -> Reduction:
    projection = _saved_array(arrays, "projection", np.float32, 2)
    offset = _saved_array(arrays, "offset", np.float32, 1)
    _require_valid(projection.shape == (n_terms, len(offset)), "projection")
    return Reduction(projection, offset)


def _restore_vocabulary(block: Block, arrays: Arrays) -> Any:
    """Return one block's saved vocabulary, which is `Buckets`, a `Lexicon` or `Phrases`."""
    if isinstance(block.terms, Buckets):
        name = f"{block.name}.kept"
        if name not in arrays:
            return block.terms
        kept = _saved_array(arrays, name, np.int32, 1)
        edges = np.concatenate([[-1], kept, [block.terms.n_buckets]])
        _require_valid((np.diff(edges) > 0).all(), name)
        return Buckets(block.terms.n_buckets, kept)
    strings = _restore_lexicon(arrays, block.name)
    if isinstance(block, PatternBlock):
        _require_valid(set(strings.strings.decode()) <= set(block.patterns), "the pattern names")
    if not isinstance(block.terms, Phrases):
        return strings
    name = f"{block.name}.grams"
    grams = _saved_array(arrays, name, np.int32, 2)
    _require_valid(grams.shape[1] == block.terms.grams.shape[1], name)
    in_range = grams.min(initial=0) >= -1 and grams.max(initial=-1) < len(strings)
    _require_valid(in_range and grams[:, 0].min(initial=0) >= 0, name)
    return Phrases(strings, grams)


def _restore_lexicon(arrays: Arrays, block: str) -> Lexicon:
    """Return a block's saved strings, after checking that the offsets cut them into valid UTF-8."""
    utf8 = _saved_array(arrays, f"{block}.utf8", np.uint8, 1)
    offsets = _saved_array(arrays, f"{block}.offsets", np.int64, 1)
    covers = len(offsets) > 0 and offsets[0] == 0 and offsets[-1] == len(utf8)
    _require_valid(covers and (offsets[1:] >= offsets[:-1]).all(), f"{block}.offsets")
    data = np.concatenate([utf8, np.zeros(PADDING, np.uint8)])
    _require_valid((data[offsets] & 0xC0 != 0x80).all(), f"{block}.offsets")
    utf8.tobytes().decode("utf-8", "surrogatepass")  # This raises a ValueError for invalid bytes.
    return Lexicon(data, offsets)


def _saved_array(arrays: Arrays, name: str, dtype: type, ndim: int) -> np.ndarray:
    """Return a saved array in a form that kernels accept, after checking its type and values."""
    array = np.require(arrays[name], requirements=["C", "A", "W"])
    _require_valid(array.dtype == dtype and array.ndim == ndim, f"the type or shape of {name}")
    _require_valid(array.dtype.kind != "f" or np.isfinite(array).all(), name)
    return array


def _require_valid(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} did not pass validation")
