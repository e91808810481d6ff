"""Build the parts of the graph that score an encoder's vector and a row's other columns."""

from typing import Any, NamedTuple

import numpy as np

from textclf_torch.features.columns import MAX_SCORE, ColumnFeaturizer
from textclf_torch.serving.export import vocabulary
from textclf_torch.serving.export.builder import DOUBLE, FLOAT, INT64, Graph
from textclf_torch.serving.export.vocabulary import Json

# The graph's inputs.
VECTOR, NONBLANK, NUMBERS, CATEGORIES = "vector", "nonblank_ids", "numbers", "category_ids"


class BlockScores(NamedTuple):
    """A featurizer's part of the scores, its `is_known`, and its tokenizers by graph input."""

    scores: str
    known: str
    tokenizers: dict[str, Json]


def encoder_scores(graph: Graph, block: Any, weights: np.ndarray) -> BlockScores:
    """Compute `EncoderFeaturizer.transform` @ weights, from the vector that encoder.onnx gives."""
    vector = graph.input(VECTOR, FLOAT, [block.n_features])
    scale = np.broadcast_to(block.scale, block.centre.shape).ravel()
    features = graph.Mul(graph.Sub(vector, block.centre.ravel()), scale)
    scores = graph.MatMul(graph.Cast(features, to=DOUBLE), graph.Cast(weights, to=DOUBLE))
    known = graph.Greater(graph.Size(graph.input(NONBLANK, INT64, ["nonblank"])), 0)
    return BlockScores(scores, known, {NONBLANK: vocabulary.nonblank_tokenizer()})


def column_scores(graph: Graph, block: ColumnFeaturizer, weights: np.ndarray) -> BlockScores:
    """Compute `ColumnFeaturizer.transform` @ weights. Each column sets at most one feature."""
    parts, tokenizers = [], {}
    if block.numeric:
        parts.append(_numbers(graph, block))
    if block.categorical:
        found, tokenizers[CATEGORIES] = _categories(graph, block)
        parts.append((found, graph.Identity(np.ones(len(block.categorical)))))
    features, values = (graph.Concat(*columns, axis=0) for columns in zip(*parts, strict=True))
    # An unseen category points one past the last feature, so add a row of zeros there.
    table = np.concatenate([weights, np.zeros((1, weights.shape[1]), weights.dtype)])
    scores = graph.MatMul(values, graph.Cast(graph.Gather(table, features), to=DOUBLE))
    scores = graph.Div(scores, (len(block.numeric) + len(block.categorical)) ** 0.5)
    filled = graph.Cast(graph.Gather(np.append(block.filled, False), features), to=DOUBLE)
    known = graph.Greater(graph.ReduceSum(graph.Mul(graph.Abs(values), filled), keepdims=0), 0.0)
    return BlockScores(scores, known, tokenizers)


def _numbers(graph: Graph, block: ColumnFeaturizer) -> tuple[str, str]:
    """Return each numeric column's feature and its value."""
    numbers = graph.input(NUMBERS, DOUBLE, [len(block.numeric)])
    means, deviations = np.array(list(block.numeric.values()), np.float64).T
    scores = graph.Div(graph.Sub(numbers, means), np.where(deviations, deviations, np.inf))
    empty = graph.IsNaN(numbers)
    features = graph.Add(2 * np.arange(len(means)), graph.Cast(empty, to=INT64))
    return features, graph.Where(empty, 1.0, graph.Max(graph.Min(scores, MAX_SCORE), -MAX_SCORE))


def _categories(graph: Graph, block: ColumnFeaturizer) -> tuple[str, Json]:
    """Return each categorical column's feature, and the tokenizer of the cells."""
    pairs = [
        (column, vocabulary.category_key(category, block.folded))
        for column, categories in enumerate(block.categorical.values())
        for category in categories
    ]
    spellings = [vocabulary.UNKNOWN_CATEGORY, *sorted({key for _, key in pairs} - {""})]
    ids = {key: number for number, key in enumerate(spellings)}
    # The tokenizer gives an empty cell no id, and its caller then passes -1.
    n_columns = len(block.categorical)
    feature_of = {
        ids.get(key, -1) * n_columns + column: feature
        for feature, (column, key) in enumerate(pairs, 2 * len(block.numeric))
    }
    cells = graph.input(CATEGORIES, INT64, [n_columns])
    queries = graph.Add(graph.Mul(cells, n_columns), np.arange(n_columns))
    keys, values = (np.fromiter(side, np.int64) for side in (feature_of, feature_of.values()))
    features = graph.look_up(queries, keys, values, block.n_features)
    return features, vocabulary.category_tokenizer(ids, block.folded)
