"""Build the ONNX graph that scores one row's blocks of features, and picks its labels.

Weights are stored as float32 or, for a small model, as sparse int8. The arithmetic is float64.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import ModelProto
from scipy.sparse import csr_matrix

from textclf_torch.features.weighting import Scheme, scheme_of
from textclf_torch.model.decision import Decision
from textclf_torch.model.model import Model
from textclf_torch.model.packing import pack
from textclf_torch.serving.export.blocks import BlockScores, column_scores, encoder_scores
from textclf_torch.serving.export.builder import BOOL, DOUBLE, INT64, Graph
from textclf_torch.serving.export.terms import TermMatches, find_terms
from textclf_torch.serving.export.vocabulary import Json


def convert(model: Model) -> tuple[ModelProto, dict[str, Json]]:
    """Return a model's graph, and the tokenizer for each input of the graph that has one."""
    graph = Graph()
    blocks = zip(model.featurizers, model.weights_by_block(), strict=True)
    converters: dict[str, Callable[..., BlockScores]] = {
        "ngrams": partial(_ngram_scores, step=model.weight_step if pack(model) else None),
        "encoder": encoder_scores,
        "columns": column_scores,
    }
    parts = [converters[block.kind](graph, block, weights) for block, weights in blocks]
    total = graph.Add(reduce(graph.Add, [part.scores for part in parts]), model.bias.astype(float))
    known = reduce(graph.Or, [part.known for part in parts])
    probabilities = _probabilities(graph, total, model.decision)
    predicted, confidence = _decide(graph, probabilities, model.decision, len(model.labels))
    answered = graph.GreaterOrEqual(confidence, float(model.decision.min_confidence or 0))
    graph.output("predicted", predicted, INT64, ["given"] if model.labels.multilabel else [])
    graph.output("confidence", confidence, DOUBLE, [])
    graph.output("answered", answered, BOOL, [])
    graph.output("no_known_feature", graph.Not(known), BOOL, [])
    graph.output("probabilities", probabilities, DOUBLE, [len(model.labels)])
    return graph.model, {name: one for part in parts for name, one in part.tokenizers.items()}


def _ngram_scores(
    graph: Graph, ngrams: Any, weights: np.ndarray, step: float | None
) -> BlockScores:
    matches, tokenizers = find_terms(graph, ngrams.terms)
    cuts, scheme = ngrams.terms.edges[1:-1], scheme_of(ngrams.settings)
    # LSA and PCA are linear, so they fold into the weights and a constant.
    tables = np.split(ngrams.term_weights(weights), cuts)
    blocks = zip(matches, np.split(ngrams.idf, cuts), tables, strict=True)
    scores, squares = zip(
        *(_block_scores(graph, *block, scheme, step) for block in blocks), strict=True
    )
    total = reduce(graph.Add, scores)
    if ngrams.reduction:
        total = graph.Add(total, (ngrams.reduction.offset @ weights).astype(np.float64))
    return BlockScores(total, graph.Greater(reduce(graph.Add, squares), 0.0), tokenizers)


def _block_scores(
    graph: Graph,
    matches: TermMatches,
    idf: np.ndarray,
    weights: np.ndarray,
    scheme: Scheme,
    step: float | None,
) -> tuple[str, str]:
    """Return a block's part of the scores, and the sum of its squared features before scaling."""
    columns, _, _, counts = graph.node("Unique", matches.columns, outputs=4, sorted=1)

    def rows_of(table: np.ndarray) -> str:
        # Positions with no term point one past the last column, so add a row of zeros there.
        padded = np.concatenate([table, np.zeros((1, *table.shape[1:]), table.dtype)])
        return graph.Cast(graph.Gather(padded, columns), to=DOUBLE)

    values = rows_of(idf)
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
        return graph.MatMul(values, rows_of(weights)), squares
    levels = np.rint(weights / np.float32(step)).astype(np.int8)
    return graph.Mul(_sparse_product(graph, columns, values, csr_matrix(levels)), step), squares


def _sparse_product(graph: Graph, rows: str, values: str, table: csr_matrix) -> str:
    """Return values @ table[rows]. A row index one past the end selects an empty row."""
    n_outputs, offsets = table.shape[1], np.append(table.indptr, table.nnz).astype(np.int32)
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


def _probabilities(graph: Graph, scores: str, decision: Decision) -> str:
    """Compute `Decision.probabilities` in the graph."""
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
    """Compute `Decision.decide` and `confidence_of` in the graph, with labels as indices."""
    thresholds = decision.thresholds
    if decision.link == "multilabel":
        chosen = graph.GreaterOrEqual(probabilities, 0.5 if thresholds is None else thresholds)
        predicted = graph.Compress(np.arange(n_labels), chosen, axis=0)
        lowest = graph.ReduceMin(graph.Where(chosen, probabilities, 1.0), keepdims=0)
        if_no_label = graph.Sub(1.0, graph.ReduceMax(probabilities, keepdims=0))
        return predicted, graph.Where(graph.Greater(graph.Size(predicted), 0), lowest, if_no_label)
    forced = probabilities
    if thresholds is not None:
        reached = graph.GreaterOrEqual(graph.Gather(forced, decision.positive), thresholds[0])
        is_positive = np.arange(n_labels) == decision.positive
        forced = graph.Where(is_positive, graph.Where(reached, 2.0, -1.0), forced)
    predicted = graph.ArgMax(forced, keepdims=0)
    return predicted, graph.Gather(probabilities, predicted)
