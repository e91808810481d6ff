"""Build model.onnx, the graph that turns one row's inputs into its probabilities and labels.

The graph repeats what `Model.predict` does. Its weights are stored as float32, or as sparse
integers for a model that was rounded or pruned, and its arithmetic is in float64. In this module, a
`str` that is passed or returned is the name of a tensor in the graph.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from onnx import ModelProto
from scipy.sparse import csr_matrix

from textclf_torch.features.columns import MAX_SCORE, ColumnFeaturizer
from textclf_torch.features.encoder.gate import GATE_RAMP
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer
from textclf_torch.features.pairs import WORD_BLOCKS, PairFeaturizer
from textclf_torch.features.weighting import Scheme, scheme_of
from textclf_torch.model.decision import Decision
from textclf_torch.model.model import Model
from textclf_torch.model.packing import pack
from textclf_torch.serving.export import vocabulary
from textclf_torch.serving.export.builder import BOOL, DOUBLE, FLOAT, INT64, Graph
from textclf_torch.serving.export.terms import TermMatches, find_terms
from textclf_torch.serving.export.vocabulary import Json

if TYPE_CHECKING:
    from textclf_torch.features.encoder.featurizer import EncoderFeaturizer

# The names of the graph's inputs, besides those in `terms.py`. The export's README describes them.
VECTOR = "vector"
NONBLANK = "nonblank_ids"
NUMBERS = "numbers"
CATEGORIES = "category_ids"


class _BlockScores(NamedTuple):
    """What one featurizer adds to the graph.

    `scores` names the tensor with the featurizer's part of the scores. `known` names the boolean
    that says whether it recognises anything in the row. `tokenizers` maps each graph input that
    needs a tokenizer to that tokenizer's JSON.
    """

    scores: str
    known: str
    tokenizers: dict[str, Json]


def convert(model: Model) -> tuple[ModelProto, dict[str, Json]]:
    """Return the model's ONNX graph, and the JSON of a tokenizer for each input that needs one."""
    graph = Graph()
    blocks = zip(model.featurizers, model.weights_by_block(), strict=True)
    converters: dict[str, Callable[..., _BlockScores]] = {
        "ngrams": partial(_ngram_scores, step=model.weight_step if pack(model) else None),
        "encoder": _encoder_scores,
        "pairs": _pair_scores,
        "columns": _column_scores,
    }
    by_kind = {
        block.kind: converters[block.kind](graph, block, weights) for block, weights in blocks
    }
    parts = list(by_kind.values())
    others = [part.scores for kind, part in by_kind.items() if kind != "encoder"]
    total = graph.Add(reduce(graph.Add, others), model.bias.astype(float))
    if encoder := model.encoder_block:
        added = by_kind["encoder"].scores
        if encoder.gate is not None:
            added = graph.Mul(added, _gate_openness(graph, total, encoder.gate, len(model.bias)))
        total = graph.Add(total, added)
    known = reduce(graph.Or, [part.known for part in parts])
    probabilities = _probabilities(graph, total, model.decision)
    predicted, confidence = _decide(graph, probabilities, model.decision, len(model.labels))
    answered = graph.GreaterOrEqual(confidence, float(model.decision.min_confidence or 0))
    graph.output("predicted", predicted, INT64, ["given"] if model.labels.multilabel else [])
    graph.output("confidence", confidence, DOUBLE, [])
    graph.output("answered", answered, BOOL, [])
    graph.output("no_known_feature", graph.Not(known), BOOL, [])
    graph.output("probabilities", probabilities, DOUBLE, [len(model.labels)])
    tokenizers: dict[str, Json] = {}
    for part in parts:
        tokenizers |= part.tokenizers
    return graph.model, tokenizers


# The scores of the n-grams


def _ngram_scores(
    graph: Graph, ngrams: NgramFeaturizer, weights: np.ndarray, step: float | None
) -> _BlockScores:
    """Add the n-grams' part of the scores. `step` is the model's `weight_step`, or None."""
    matches, tokenizers = find_terms(graph, ngrams.terms)
    scheme = scheme_of(ngrams.settings)
    cuts = ngrams.terms.edges[1:-1]
    # LSA and PCA are linear, so `term_weights` merges them into the terms' weights. Only their
    # offset is left to add below.
    tables = np.split(ngrams.term_weights(weights), cuts)
    scores, squares = [], []
    for block_matches, idf, table in zip(matches, np.split(ngrams.idf, cuts), tables, strict=True):
        block_scores, block_squares = _term_scores(graph, block_matches, idf, table, scheme, step)
        scores.append(block_scores)
        squares.append(block_squares)
    if (space := ngrams.space_column) >= 0:
        # The term " " is in every text, so it does not make a text known.
        counted = np.split(np.where(np.arange(len(ngrams.idf)) == space, 0, ngrams.idf), cuts)
        squares = [
            graph.ReduceSum(_rows_of(graph, idf, block.columns), keepdims=0)
            for block, idf in zip(matches, counted, strict=True)
        ]
    total = reduce(graph.Add, scores)
    if ngrams.reduction:
        total = graph.Add(total, (ngrams.reduction.offset @ weights).astype(np.float64))
    return _BlockScores(total, graph.Greater(reduce(graph.Add, squares), 0.0), tokenizers)


def _term_scores(
    graph: Graph,
    matches: TermMatches,
    idf: np.ndarray,
    weights: np.ndarray,
    scheme: Scheme,
    step: float | None,
) -> tuple[str, str]:
    """Count one kind of term, such as word n-grams, weight the counts by `scheme`, and score them.

    Return the scores, and the sum of the squared feature values before normalisation. That sum is
    zero if the text has no known term of this kind.
    """
    columns, _, _, counts = graph.node("Unique", matches.columns, outputs=4, sorted=1)

    values = _rows_of(graph, idf, columns)
    if not scheme.binary:
        counts = graph.Cast(counts, to=DOUBLE)
        tf = graph.Add(graph.Log(counts), 1.0) if scheme.sublinear else counts
        values = graph.Mul(values, tf)
    squares = graph.ReduceSumSquare(values, keepdims=0)
    if scheme.unit_norm:
        values = graph.Div(values, graph.Max(graph.Sqrt(squares), np.finfo(np.float64).tiny))
    elif scheme.per_length:
        values = graph.Div(values, graph.Cast(graph.Max(matches.length, 1), to=DOUBLE))
    if step is None:
        return graph.MatMul(values, _rows_of(graph, weights, columns)), squares
    levels = np.rint(weights / np.float32(step))
    levels = levels.astype(np.min_scalar_type(-int(np.abs(levels).max(initial=0)) - 1))
    return graph.Mul(_sparse_product(graph, columns, values, csr_matrix(levels)), step), squares


def _rows_of(graph: Graph, table: np.ndarray, columns: str) -> str:
    """Add nodes that pick the terms' rows from a table, in float64."""
    # Positions with no term point one past the last column, so add a row of zeros there.
    padded = np.concatenate([table, np.zeros((1, *table.shape[1:]), table.dtype)])
    return graph.Cast(graph.Gather(padded, columns), to=DOUBLE)


def _sparse_product(graph: Graph, rows: str, values: str, table: csr_matrix) -> str:
    """Add nodes that compute values @ table[rows], where the CSR `table` stays sparse in the graph.

    A row index one past the table's end stands for a row of zeros.
    """
    n_outputs = table.shape[1]
    offsets = np.append(table.indptr, table.nnz).astype(np.int32)
    starts, ends = (
        graph.Unsqueeze(graph.Cast(graph.Gather(offsets, row), to=INT64), [1])
        for row in (rows, graph.Add(rows, 1))
    )
    # Pad each row to the longest row's length, with the index of an extra entry that is zero.
    entries = graph.Add(starts, np.arange(np.diff(offsets).max(initial=1)))
    entries = graph.Where(graph.Less(entries, ends), entries, table.nnz)
    outputs = np.append(table.indices, 0).astype(np.min_scalar_type(n_outputs))
    levels = graph.Cast(graph.Gather(np.append(table.data, np.int8(0)), entries), to=DOUBLE)
    return graph.ScatterElements(
        np.zeros(n_outputs),
        graph.Reshape(graph.Cast(graph.Gather(outputs, entries), to=INT64), [-1]),
        graph.Reshape(graph.Mul(levels, graph.Unsqueeze(values, [1])), [-1]),
        reduction="add",
    )


# The scores of a pair of texts


def _pair_scores(graph: Graph, block: PairFeaturizer, weights: np.ndarray) -> _BlockScores:
    """Add nodes that compute `PairFeaturizer.transform` @ weights for one row."""
    terms = block.vocabulary.terms
    firsts, tokenizers = find_terms(graph, terms, "first_")
    seconds, more = find_terms(graph, terms, "second_")
    *word_tables, measure_table = np.split(weights, block.n_words * np.arange(1, 4))
    scores, measures = [], []
    n_known: list[str] = []
    for first, second, idf in zip(
        firsts, seconds, np.split(block.vocabulary.idf, terms.edges[1:-1]), strict=True
    ):
        columns, (shared, only_first, only_second) = _sides(graph, first, second, len(idf))
        n_shared, n_only_first, n_only_second = sizes = list(
            map(graph.ReduceSum, (shared, only_first, only_second))
        )
        squares = _rows_of(graph, np.square(idf, dtype=float), columns)
        common, *own = (
            graph.ReduceSum(graph.Mul(squares, mask)) for mask in (shared, only_first, only_second)
        )
        norms = graph.Sqrt(graph.Mul(*(graph.Add(common, part) for part in own)))
        measures.append(graph.Div(common, graph.Max(norms, 1.0)))
        for n_own in n_only_first, n_only_second:
            measures.append(graph.Div(n_shared, graph.Max(graph.Add(n_shared, n_own), 1.0)))
        measures += [graph.Log(graph.Add(n_own, 1.0)) for n_own in (n_only_first, n_only_second)]
        if n_known:  # Only the first kind of term, the words, has blocks of its own.
            continue
        n_known = sizes
        masks = shared, only_first, only_second
        for mask, size, length, table in zip(
            masks, sizes, WORD_BLOCKS.values(), word_tables, strict=True
        ):
            values = graph.Mul(mask, graph.Div(length, graph.Sqrt(graph.Max(size, 1.0))))
            scores.append(graph.MatMul(values, _rows_of(graph, table, columns)))
    scaled = graph.Mul(graph.Sub(graph.Concat(*measures, axis=0), block.centre), block.scale)
    scores.append(graph.MatMul(scaled, measure_table.astype(float)))
    known = graph.Greater(graph.ReduceSum(graph.Concat(*n_known, axis=0), keepdims=0), 0.0)
    return _BlockScores(reduce(graph.Add, scores), known, tokenizers | more)


def _sides(
    graph: Graph, first: TermMatches, second: TermMatches, n_terms: int
) -> tuple[str, list[str]]:
    """List each text's distinct terms, one text after the other, with three 0/1 masks of that list.

    The masks mark each known term that is in both texts, only in the first, and only in the second.
    """
    own = [graph.node("Unique", side.columns, outputs=4, sorted=1)[0] for side in (first, second)]
    columns = graph.Concat(*own, axis=0)
    _, _, places, counts = graph.node("Unique", columns, outputs=4, sorted=1)
    in_both = graph.Greater(graph.Gather(counts, places), 1)
    in_first = graph.Less(graph.Range(0, graph.Size(columns), 1), graph.Size(own[0]))
    masks = [
        graph.And(in_both, in_first),
        graph.And(graph.Not(in_both), in_first),
        graph.Not(graph.Or(in_both, in_first)),
    ]
    known = graph.Less(columns, n_terms)
    return columns, [graph.Cast(graph.And(mask, known), to=DOUBLE) for mask in masks]


# The scores of an encoder's vector, and of the numeric and categorical columns


def _encoder_scores(graph: Graph, block: "EncoderFeaturizer", weights: np.ndarray) -> _BlockScores:
    """Add nodes that centre and scale the vector from encoder.onnx, and apply `weights` to it."""
    vector = graph.input(VECTOR, FLOAT, [block.n_features])
    scale = np.broadcast_to(block.scale, block.centre.shape).ravel()
    features = graph.Mul(graph.Sub(vector, block.centre.ravel()), scale)
    scores = graph.MatMul(graph.Cast(features, to=DOUBLE), graph.Cast(weights, to=DOUBLE))
    known = graph.Greater(graph.Size(graph.input(NONBLANK, INT64, ["nonblank"])), 0)
    return _BlockScores(scores, known, {NONBLANK: vocabulary.nonblank_tokenizer()})


def _gate_openness(graph: Graph, scores: str, limit: float, n_outputs: int) -> str:
    """Add nodes that compute `gate_openness` for one row's scores."""
    if not limit:
        return graph.Identity(np.zeros(1))
    if n_outputs == 1:
        margin = graph.Abs(scores)
    else:
        highest, _ = graph.node("TopK", scores, [2], outputs=2)
        margin = graph.Sub(graph.Gather(highest, [0]), graph.Gather(highest, [1]))
    openness = graph.Div(graph.Sub(1.0, graph.Div(margin, limit)), GATE_RAMP)
    return graph.Max(graph.Min(openness, 1.0), 0.0)


def _column_scores(graph: Graph, block: ColumnFeaturizer, weights: np.ndarray) -> _BlockScores:
    """Add nodes that compute `ColumnFeaturizer.transform` @ weights for one row.

    Each input column gives at most one non-zero feature, so the graph finds that feature's index
    and value, and never builds the whole feature vector.
    """
    parts = []
    tokenizers = {}
    if block.numeric:
        parts.append(_numbers(graph, block))
    if block.categorical:
        category_features, tokenizers[CATEGORIES] = _categories(graph, block)
        parts.append((category_features, graph.Identity(np.ones(len(block.categorical)))))
    features, values = (graph.Concat(*columns, axis=0) for columns in zip(*parts, strict=True))
    # An unseen category points one past the last feature, so add a row of zeros there.
    table = np.concatenate([weights, np.zeros((1, weights.shape[1]), weights.dtype)])
    scores = graph.MatMul(values, graph.Cast(graph.Gather(table, features), to=DOUBLE))
    scores = graph.Div(scores, (len(block.numeric) + len(block.categorical)) ** 0.5)
    filled = graph.Cast(graph.Gather(np.append(block.filled, False), features), to=DOUBLE)
    known = graph.Greater(graph.ReduceSum(graph.Mul(graph.Abs(values), filled), keepdims=0), 0.0)
    return _BlockScores(scores, known, tokenizers)


def _numbers(graph: Graph, block: ColumnFeaturizer) -> tuple[str, str]:
    """Return two tensors: the index and the value of each numeric column's non-zero feature.

    Column i has feature 2i for its clipped standard score, and feature 2i + 1 for "is empty".
    """
    numbers = graph.input(NUMBERS, DOUBLE, [len(block.numeric)])
    means, deviations = np.array(list(block.numeric.values()), np.float64).T
    scores = graph.Div(graph.Sub(numbers, means), np.where(deviations, deviations, np.inf))
    empty = graph.IsNaN(numbers)
    features = graph.Add(2 * np.arange(len(means)), graph.Cast(empty, to=INT64))
    return features, graph.Where(empty, 1.0, graph.Max(graph.Min(scores, MAX_SCORE), -MAX_SCORE))


def _categories(graph: Graph, block: ColumnFeaturizer) -> tuple[str, Json]:
    """Return a tensor of each categorical column's feature index, and the tokenizer for cells."""
    pairs = [
        (column, vocabulary.category_key(category, block.folded))
        for column, categories in enumerate(block.categorical.values())
        for category in categories
    ]
    spellings = [vocabulary.UNKNOWN_CATEGORY, *sorted({key for _, key in pairs} - {""})]
    ids = {key: number for number, key in enumerate(spellings)}
    n_columns = len(block.categorical)
    # One hash table serves all the columns. Its key is category_id * n_columns + column. The
    # tokenizer gives an empty cell no id, and the program that runs the graph then passes -1.
    feature_of = {
        ids.get(key, -1) * n_columns + column: feature
        for feature, (column, key) in enumerate(pairs, 2 * len(block.numeric))
    }
    cells = graph.input(CATEGORIES, INT64, [n_columns])
    queries = graph.Add(graph.Mul(cells, n_columns), np.arange(n_columns))
    keys = np.fromiter(feature_of.keys(), np.int64)
    values = np.fromiter(feature_of.values(), np.int64)
    features = graph.look_up(queries, keys, values, block.n_features)
    return features, vocabulary.category_tokenizer(ids, block.folded)


# From scores to labels


def _probabilities(graph: Graph, scores: str, decision: Decision) -> str:
    """Add nodes that turn scores into probabilities, as `Decision.probabilities` does."""
    z = graph.Div(scores, float(decision.temperature))
    if decision.link == "binary":
        z = graph.Mul(z, [-1.0, 1.0])
    if decision.link != "softmax":
        # Compute the log sigmoid directly, because ONNX Runtime's Sigmoid is an approximation.
        tail = graph.Log(graph.Add(graph.Exp(graph.Neg(graph.Abs(z))), 1.0))
        z = graph.Sub(graph.Min(z, 0.0), tail)
    if decision.link in ("binary", "multilabel"):
        return graph.Exp(z)
    odds = graph.Exp(graph.Sub(z, graph.ReduceMax(z)))
    return graph.Div(odds, graph.ReduceSum(odds))


def _decide(graph: Graph, probabilities: str, decision: Decision, n_labels: int) -> tuple[str, str]:
    """Add nodes that choose the labels, as `Decision.decide` does.

    Return two tensors: the index or indices of the predicted labels, and the row's confidence.
    """
    thresholds = decision.thresholds
    if decision.link == "multilabel":
        chosen = graph.GreaterOrEqual(probabilities, 0.5 if thresholds is None else thresholds)
        predicted = graph.Compress(np.arange(n_labels), chosen, axis=0)
        lowest = graph.ReduceMin(graph.Where(chosen, probabilities, 1.0), keepdims=0)
        if_no_label = graph.Sub(1.0, graph.ReduceMax(probabilities, keepdims=0))
        return predicted, graph.Where(graph.Greater(graph.Size(predicted), 0), lowest, if_no_label)
    if decision.median:
        below = graph.Cast(graph.Less(graph.CumSum(probabilities, 0), 0.5), to=INT64)
        predicted = graph.ReduceSum(below, keepdims=0)
        return predicted, graph.Gather(probabilities, predicted)
    forced = probabilities
    if thresholds is not None:
        reached = graph.GreaterOrEqual(graph.Gather(forced, decision.positive), thresholds[0])
        is_positive = np.arange(n_labels) == decision.positive
        forced = graph.Where(is_positive, graph.Where(reached, 2.0, -1.0), forced)
    predicted = graph.ArgMax(forced, keepdims=0)
    return predicted, graph.Gather(probabilities, predicted)
