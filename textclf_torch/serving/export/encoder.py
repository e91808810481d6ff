"""Build encoder.onnx, which turns a batch of texts' token ids into their vectors.

The graph cuts the texts into the windows of `WindowTokenizer`. A loop then gives the network
windows of one length at a time. So nothing is padded, memory is bounded, and a text's vector does
not depend on the other texts of its batch.
"""

import json
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto

from textclf_torch.errors import InputError
from textclf_torch.features.encoder.windows import CHARACTERS_PER_TOKEN, WindowTokenizer
from textclf_torch.serving.export.builder import BOOL, FLOAT, INT64, Graph
from textclf_torch.serving.export.vocabulary import Json

# The tokens that the network reads at once. More would not fit a CPU's cache.
_BATCH_TOKENS = 512
_PROBES = 2000


class _WindowTable(NamedTuple):
    """For each window: its text, that text's start among the ids, and its number of prefix tokens.

    After the prefix it leaves out `skips` tokens, and it has `sizes` tokens, the prefix included.
    """

    rows: str
    starts: str
    n_prefix: str
    skips: str
    sizes: str


def describe_input(tokenizer: WindowTokenizer, max_tokens: int) -> Json:
    """Return what a program must do to a text before the encoder's tokenizer reads it."""
    return {
        "prefix": tokenizer.recipe.prefix,
        "max_characters": max_tokens * CHARACTERS_PER_TOKEN,
        "lowercase": tokenizer.recipe.lowercase,
    }


def plain_tokenizer(tokenizer: WindowTokenizer) -> Json:
    """Return the encoder's tokenizer without its special tokens, since the graph adds those."""
    return json.loads(tokenizer.tokenizer.to_str()) | {"post_processor": None}


def require_separable_prefix(tokenizer: WindowTokenizer) -> None:
    """Raise InputError unless a text's ids alone show where its prefix ends.

    The model finds that place from the tokens' offsets, which tokenizers 1.0 does not give. The
    graph counts the leading ids that equal those of the prefix alone.
    """
    if not tokenizer.recipe.prefix:
        return
    source, prefix = tokenizer.tokenizer, tokenizer.prefix_ids()
    size = source.get_vocab_size()
    tokens = source.decode_batch([[n] for n in range(0, size, size // _PROBES + 1)])
    texts = [f"{start} a" for start in ("", " ", "\n", *map(str.strip, tokens))]
    for text, (ids, n_prefix) in zip(texts, tokenizer.split_prefixes(texts), strict=True):
        if sum(takewhile(bool, map(eq, prefix, ids))) != n_prefix:
            raise InputError(
                "This model cannot be exported exactly: the tokens of its `encoder_prefix` change "
                f"with the text that follows, such as {text!r}. Train with a prefix that ends in a "
                "colon and a space, or use the serve command, which takes any model."
            )


def convert_encoder(network: GraphProto, tokenizer: WindowTokenizer, block: Any) -> ModelProto:
    """Return the graph of `Encoder.vectors`. `network` pools windows of one length."""
    graph = Graph()
    ids, lengths = graph.input("ids", INT64, ["tokens"]), graph.input("lengths", INT64, ["texts"])
    windows = _cut_windows(graph, ids, lengths, tokenizer, block.encoder.pin.max_tokens)
    layers, width = block.centre.shape
    shape = graph.Concat(graph.Shape(lengths), [layers, width], axis=0)
    zeros = graph.Expand(np.float32(0), shape)
    body = _loop_body(ids, windows, network, tokenizer, layers, width)
    any_window = graph.Greater(graph.Size(windows.sizes), 0)
    _, sums = graph.node("Loop", "", any_window, windows.sizes, zeros, outputs=2, body=body)
    norms = graph.Max(graph.Sqrt(graph.ReduceSum(graph.Mul(sums, sums), [2])), np.float32(1e-12))
    vectors = graph.Flatten(graph.Div(sums, norms))
    graph.output("vectors", vectors, FLOAT, ["texts", layers * width])
    return graph.model


def _cut_windows(
    graph: Graph, ids: str, lengths: str, tokenizer: WindowTokenizer, max_tokens: int
) -> _WindowTable:
    """Compute `WindowTokenizer._plan` for every text."""
    # No token has the id -1, so every text differs from this somewhere.
    prefix = np.array([*tokenizer.prefix_ids(), -1])
    steps, starts = np.arange(len(prefix)), graph.CumSum(lengths, 0, exclusive=1)
    padded = graph.Concat(ids, np.zeros(len(prefix), np.int64), axis=0)
    leading = graph.Gather(padded, graph.Add(_column(graph, starts), steps))
    differences = graph.Where(graph.Equal(leading, prefix), len(prefix), steps)
    n_prefix = graph.Min(graph.ReduceMin(differences, [1], keepdims=0), lengths)

    room = graph.Sub(tokenizer.size - len(tokenizer.head) - len(tokenizer.tail), n_prefix)
    n_read = graph.Min(graph.Sub(lengths, n_prefix), min(max_tokens, 2**62))
    n_windows = graph.Add(graph.Div(graph.Max(graph.Sub(n_read, 1), 0), room), 1)
    most = graph.Range(0, graph.ReduceMax(n_windows, keepdims=0), 1)
    places = graph.NonZero(graph.Less(most, _column(graph, n_windows)))
    rows, number = graph.Gather(places, 0), graph.Gather(places, 1)
    starts, n_prefix, n_read, n_windows = (
        graph.Gather(by_text, rows) for by_text in (starts, n_prefix, n_read, n_windows)
    )
    first, last = (
        graph.Div(graph.Mul(n_read, edge), n_windows) for edge in (number, graph.Add(number, 1))
    )
    return _WindowTable(rows, starts, n_prefix, first, graph.Add(n_prefix, graph.Sub(last, first)))


def _loop_body(
    ids: str,
    windows: _WindowTable,
    network: GraphProto,
    tokenizer: WindowTokenizer,
    layers: int,
    width: int,
) -> GraphProto:
    """Pool some of the longest windows that wait, add them to their texts' sums, and mark them.

    `waiting` has each window's size, or -1 once the window is done.
    """
    graph = Graph("loop_")
    graph.input("step", INT64, [])
    graph.input("running", BOOL, [])
    waiting = graph.input("waiting", INT64, ["windows"])
    sums = graph.input("sums", FLOAT, ["texts", layers, width])
    size = graph.ReduceMax(waiting, keepdims=0)
    count = graph.Add(graph.Div([_BATCH_TOKENS], graph.Add(size, 1)), 1)
    chosen = graph.Slice(graph.Gather(graph.NonZero(graph.Equal(waiting, size)), 0), [0], count)
    rows, starts, n_prefix, skips = (
        _column(graph, graph.Gather(values, chosen))
        for values in (windows.rows, windows.starts, windows.n_prefix, windows.skips)
    )
    steps = graph.Range(0, size, 1)
    places = graph.Add(graph.Add(starts, steps), graph.Where(graph.Less(steps, n_prefix), 0, skips))
    pooled = graph.call(network, _with_special_tokens(graph, graph.Gather(ids, places), tokenizer))
    targets = graph.Expand(graph.Unsqueeze(rows, [2]), [1, layers, width])
    sums = graph.ScatterElements(sums, targets, pooled, reduction="add")
    waiting = graph.ScatterElements(waiting, chosen, graph.Expand(-1, graph.Shape(chosen)))
    graph.output("more", graph.Greater(graph.ReduceMax(waiting, keepdims=0), -1), BOOL, [])
    graph.output("still_waiting", waiting, INT64, ["windows"])
    graph.output("new_sums", sums, FLOAT, ["texts", layers, width])
    return graph.model.graph


def _with_special_tokens(graph: Graph, windows: str, tokenizer: WindowTokenizer) -> str:
    one_each = graph.Concat(graph.Shape(windows, end=1), [1], axis=0)
    if not tokenizer.head and not tokenizer.tail:
        # A window with no token at all is given the id 0.
        missing = graph.Max(graph.Sub(1, graph.Shape(windows, start=1)), 0)
        zeros = graph.Slice(graph.Expand(0, one_each), [0], missing, [1])
        return graph.Concat(windows, zeros, axis=1)
    head, tail = (
        [graph.Expand(token, one_each) for token in tokens]
        for tokens in (tokenizer.head, tokenizer.tail)
    )
    return graph.Concat(*head, windows, *tail, axis=1)


def _column(graph: Graph, values: str) -> str:
    return graph.Unsqueeze(values, [1])
