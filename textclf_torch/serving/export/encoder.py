"""Build encoder.onnx, which turns a batch of texts' token ids into their vectors.

The pretrained network reads a limited number of tokens at once, so a long text is cut into windows,
exactly as `WindowTokenizer` cuts it. A loop then gives the network a few windows of equal length at
a time. So nothing is padded, memory is bounded, and a text's vector does not depend on the other
texts in its batch. `quantize` makes the int8 version of the network.

A `str` that is passed or returned here is the name of a tensor in the graph.
"""

import json
from functools import cache
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, numpy_helper

from textclf_torch.errors import InputError
from textclf_torch.features.encoder.windows import CHARACTERS_PER_TOKEN, WindowTokenizer
from textclf_torch.serving.export.builder import BOOL, FLOAT, INT64, Graph
from textclf_torch.serving.export.vocabulary import Json

if TYPE_CHECKING:
    from textclf_torch.features.encoder.featurizer import EncoderFeaturizer

# The network reads about this many tokens at once. A larger batch would not fit in a CPU's cache.
_BATCH_TOKENS = 512
# `require_separable_prefix` tries the prefix in front of about this many different tokens.
_PROBES = 2000

# Embeddings and activations are quantized to whole numbers from -127 to 127. Activations are stored
# as uint8, in which `_ZERO` stands for 0.
_LEVELS = 127
_ZERO = np.uint8(128)
# An x86 CPU without VNNI adds pairs of products in 16 bits. With weights from -64 to 64, those sums
# cannot overflow.
_WEIGHT_LEVELS = 64
# The least scale, so that a row of zeros does not cause a division by zero.
_TINY = np.float32(1e-30)


class _WindowTable(NamedTuple):
    """The names of seven tensors, each with one entry for every window of tokens in a batch.

    `rows` is the index of the window's text, and `starts` is where that text begins in the batch's
    ids. The text's first `n_prefix` tokens are the encoder's prefix, such as "query: ". A window of
    that text is `tokens[:n_prefix] + tokens[n_prefix + skips : skips + sizes]`, after the
    `gap_sizes` tokens from `gap_starts` on have been removed from the middle of a long text.
    """

    rows: str
    starts: str
    n_prefix: str
    skips: str
    sizes: str
    gap_starts: str
    gap_sizes: str


def describe_input(tokenizer: WindowTokenizer, max_tokens: int) -> Json:
    """Return export.json's settings for truncating, prefixing and lowercasing an encoder's text."""
    return {
        "prefix": tokenizer.recipe.prefix,
        "max_characters": max_tokens * CHARACTERS_PER_TOKEN,
        "lowercase": tokenizer.recipe.lowercase,
    }


def plain_tokenizer(tokenizer: WindowTokenizer) -> Json:
    """Return the encoder's tokenizer as JSON, set to add no special tokens. The graph adds them."""
    return json.loads(tokenizer.tokenizer.to_str()) | {"post_processor": None}


def require_separable_prefix(tokenizer: WindowTokenizer) -> None:
    """Raise InputError if a text's token ids do not show where the encoder's prefix ends.

    The prefix is fixed text, such as "query: ", that is put before every input. The model finds its
    end from the tokens' character offsets, but an export has only ids. So the graph counts the
    leading ids that equal those of the prefix alone. That fails if the tokenizer can merge the end
    of the prefix with the start of the text.
    """
    if not tokenizer.recipe.prefix:
        return
    source = tokenizer.tokenizer
    prefix = tokenizer.prefix_ids()
    size = source.get_vocab_size()
    tokens = source.decode_batch([[n] for n in range(0, size, size // _PROBES + 1)])
    texts = [f"{start} a" for start in ("", " ", "\n", *map(str.strip, tokens))]
    for text, (ids, n_prefix) in zip(texts, tokenizer.split_prefixes(texts), strict=True):
        n_leading_matches = sum(takewhile(bool, map(eq, prefix, ids)))
        if n_leading_matches != n_prefix:
            raise InputError(
                "This model cannot be exported exactly: the tokens of its `encoder_prefix` change "
                f"with the text that follows, such as {text!r}. Train with a prefix that ends in a "
                "colon and a space, or use the serve command, which takes any model."
            )


def convert_encoder(
    network: GraphProto, tokenizer: WindowTokenizer, block: "EncoderFeaturizer"
) -> ModelProto:
    """Return encoder.onnx, which computes the same unit-length vectors as `Encoder.vectors`.

    `network` is the pretrained network, converted (traced) from PyTorch to ONNX. It takes a batch
    of equally long windows of token ids, and returns one pooled vector for each window.
    """
    graph = Graph()
    ids = graph.input("ids", INT64, ["tokens"])
    lengths = graph.input("lengths", INT64, ["texts"])
    windows = _cut_windows(graph, ids, lengths, tokenizer, block.encoder.pin.max_tokens)
    layers, width = block.centre.shape
    if block.encoder.second_column:
        layers //= 3  # predict.py makes a pair's features from the vectors of its two texts.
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
    """Add nodes that cut each text's tokens into the same windows as `WindowTokenizer` does."""
    # Count each text's prefix tokens, by finding where its ids first differ from the prefix's. The
    # -1 after the prefix is a sentinel: it matches no token, so every text has a difference.
    prefix = np.array([*tokenizer.prefix_ids(), -1])
    steps = np.arange(len(prefix))
    starts = graph.CumSum(lengths, 0, exclusive=1)
    padded = graph.Concat(ids, np.zeros(len(prefix), np.int64), axis=0)
    leading = graph.Gather(padded, graph.Add(_column(graph, starts), steps))
    differences = graph.Where(graph.Equal(leading, prefix), len(prefix), steps)
    n_prefix = graph.Min(graph.ReduceMin(differences, [1], keepdims=0), lengths)

    # Divide the tokens after the prefix evenly among as few windows as will hold them.
    room = graph.Sub(tokenizer.size - len(tokenizer.head) - len(tokenizer.tail), n_prefix)
    n_read = graph.Min(graph.Sub(lengths, n_prefix), min(max_tokens, 2**62))
    n_windows = graph.Add(graph.Div(graph.Max(graph.Sub(n_read, 1), 0), room), 1)
    most = graph.Range(0, graph.ReduceMax(n_windows, keepdims=0), 1)
    places = graph.NonZero(graph.Less(most, _column(graph, n_windows)))
    rows = graph.Gather(places, 0)
    number = graph.Gather(places, 1)
    starts, n_prefix, n_read, n_windows, lengths = (
        graph.Gather(by_text, rows) for by_text in (starts, n_prefix, n_read, n_windows, lengths)
    )
    first, last = (
        graph.Div(graph.Mul(n_read, edge), n_windows) for edge in (number, graph.Add(number, 1))
    )
    sizes = graph.Add(n_prefix, graph.Sub(last, first))
    n_kept = graph.Add(n_prefix, n_read)
    gap_starts = graph.Sub(n_kept, graph.Min(n_read, tokenizer.recipe.end_tokens))
    return _WindowTable(
        rows, starts, n_prefix, first, sizes, gap_starts, graph.Sub(lengths, n_kept)
    )


def _loop_body(
    ids: str,
    windows: _WindowTable,
    network: GraphProto,
    tokenizer: WindowTokenizer,
    layers: int,
    width: int,
) -> GraphProto:
    """Return the body of the ONNX loop that runs the network over all the windows.

    Each pass takes a few of the longest windows that are still waiting, runs the network on them,
    and adds the pooled outputs to their texts' running `sums`. The loop variable `waiting` has each
    window's size, or -1 once the window is done.
    """
    graph = Graph("loop_")
    graph.input("step", INT64, [])
    graph.input("running", BOOL, [])
    waiting = graph.input("waiting", INT64, ["windows"])
    sums = graph.input("sums", FLOAT, ["texts", layers, width])
    size = graph.ReduceMax(waiting, keepdims=0)
    count = graph.Add(graph.Div([_BATCH_TOKENS], graph.Add(size, 1)), 1)
    chosen = graph.Slice(graph.Gather(graph.NonZero(graph.Equal(waiting, size)), 0), [0], count)
    rows, starts, n_prefix, skips, _, gap_starts, gap_sizes = (
        _column(graph, graph.Gather(values, chosen)) for values in windows
    )
    steps = graph.Range(0, size, 1)
    kept = graph.Add(steps, graph.Where(graph.Less(steps, n_prefix), 0, skips))
    in_text = graph.Add(kept, graph.Where(graph.Less(kept, gap_starts), 0, gap_sizes))
    places = graph.Add(starts, in_text)
    pooled = graph.call(network, _with_special_tokens(graph, graph.Gather(ids, places), tokenizer))
    targets = graph.Expand(graph.Unsqueeze(rows, [2]), [1, layers, width])
    sums = graph.ScatterElements(sums, targets, pooled, reduction="add")
    waiting = graph.ScatterElements(waiting, chosen, graph.Expand(-1, graph.Shape(chosen)))
    graph.output("more", graph.Greater(graph.ReduceMax(waiting, keepdims=0), -1), BOOL, [])
    graph.output("still_waiting", waiting, INT64, ["windows"])
    graph.output("new_sums", sums, FLOAT, ["texts", layers, width])
    return graph.model.graph


def _with_special_tokens(graph: Graph, windows: str, tokenizer: WindowTokenizer) -> str:
    """Add the tokenizer's special tokens, such as [CLS] and [SEP], around each window's ids."""
    column_shape = graph.Concat(graph.Shape(windows, end=1), [1], axis=0)
    if not tokenizer.head and not tokenizer.tail:
        # A window with no token at all is given the id 0.
        missing = graph.Max(graph.Sub(1, graph.Shape(windows, start=1)), 0)
        zeros = graph.Slice(graph.Expand(0, column_shape), [0], missing, [1])
        return graph.Concat(windows, zeros, axis=1)
    head, tail = (
        [graph.Expand(token, column_shape) for token in tokens]
        for tokens in (tokenizer.head, tokenizer.tail)
    )
    return graph.Concat(*head, windows, *tail, axis=1)


def _column(graph: Graph, values: str) -> str:
    """Reshape a tensor of shape (n,) to (n, 1)."""
    return graph.Unsqueeze(values, [1])


def quantize(network: GraphProto) -> GraphProto:
    """Return a copy of a traced network that stores int8 weights and multiplies in integers.

    Each column of a weight matrix gets its own scale, and so does each token's hidden state. ONNX
    Runtime's own quantizer uses one scale for a whole batch of hidden states, which would make a
    text's answer depend on the other texts in its batch.
    """
    graph = Graph("int8_")
    constants = {tensor.name: tensor for tensor in network.initializer}
    matrices = {
        name
        for name, tensor in constants.items()
        if tensor.data_type == FLOAT and len(tensor.dims) == 2
    }

    @cache
    def quantized_weights(name: str, axis: int, levels: int) -> tuple[str, str]:
        """Store a constant matrix as integers from -levels to levels. Return it and its scales.

        `axis=0` gives one scale for each column, and `axis=1` one for each row.
        """
        values = numpy_helper.to_array(constants[name])
        scales = np.maximum(np.abs(values).max(axis, keepdims=True) / levels, _TINY)
        rounded = np.rint(values / scales).astype(np.int8)
        return graph.constant(rounded), graph.constant(scales if axis else scales[0])

    @cache
    def quantized_states(states: str) -> tuple[str, str]:
        """Add nodes that round hidden states to uint8, and return them with each token's scale."""
        largest = graph.Max(graph.ReduceMax(graph.Abs(states), [-1]), _TINY)
        scales = graph.Div(largest, np.float32(_LEVELS))
        return graph.QuantizeLinear(graph.Div(states, scales), np.float32(1), _ZERO), scales

    for node in network.node:
        if node.op_type == "MatMul" and node.input[1] in matrices:
            states, row_scales = quantized_states(node.input[0])
            weights, column_scales = quantized_weights(node.input[1], 0, _WEIGHT_LEVELS)
            product = graph.Cast(graph.MatMulInteger(states, weights, _ZERO), to=FLOAT)
            graph.name(graph.Mul(graph.Mul(product, column_scales), row_scales), node.output[0])
        elif (
            node.op_type == "Gather"
            and node.input[0] in matrices
            and not any(axis.i for axis in node.attribute)
        ):
            table, scales = quantized_weights(node.input[0], 1, _LEVELS)
            rows = graph.Cast(graph.Gather(table, node.input[1]), to=FLOAT)
            graph.name(graph.Mul(rows, graph.Gather(scales, node.input[1])), node.output[0])
        else:
            graph.copy(node)
    result = graph.model.graph
    replaced = matrices - {name for node in result.node for name in node.input}
    for name in constants:
        if name not in replaced:
            graph.store(constants[name])
    result.input.extend(network.input)
    result.output.extend(network.output)
    return result
