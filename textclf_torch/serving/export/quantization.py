"""Rewrite a traced network to store its weights as int8, and to multiply in integers.

Each column of a weight matrix has its own scale, and so has each token's state. ONNX Runtime's own
quantizer takes one scale for a whole batch, so a text's answer would depend on the other texts.
"""

from functools import cache

import numpy as np
from onnx import GraphProto, numpy_helper

from textclf_torch.serving.export.builder import FLOAT, Graph

_LEVELS, _ZERO = 127, np.uint8(128)
# An x86 CPU without VNNI adds pairs of products in 16 bits. With weights up to 64 that is exact.
_WEIGHT_LEVELS = 64
_TINY = np.float32(1e-30)


def quantize(network: GraphProto) -> GraphProto:
    """Return a graph with the same input and output, whose embeddings and products use int8."""
    graph, constants = Graph("int8_"), {one.name: one for one in network.initializer}
    matrices = {name for name, x in constants.items() if x.data_type == FLOAT and len(x.dims) == 2}

    @cache
    def stored(name: str, axis: int, levels: int) -> tuple[str, str]:
        values = numpy_helper.to_array(constants[name])
        scales = np.maximum(np.abs(values).max(axis, keepdims=True) / levels, _TINY)
        rounded = np.rint(values / scales).astype(np.int8)
        return graph.constant(rounded), graph.constant(scales if axis else scales[0])

    @cache
    def rounded(states: str) -> tuple[str, str]:
        largest = graph.Max(graph.ReduceMax(graph.Abs(states), [-1]), _TINY)
        scales = graph.Div(largest, np.float32(_LEVELS))
        return graph.QuantizeLinear(graph.Div(states, scales), np.float32(1), _ZERO), scales

    for node in network.node:
        if node.op_type == "MatMul" and node.input[1] in matrices:
            states, row_scales = rounded(node.input[0])
            weights, column_scales = stored(node.input[1], 0, _WEIGHT_LEVELS)
            product = graph.Cast(graph.MatMulInteger(states, weights, _ZERO), to=FLOAT)
            graph.name(graph.Mul(graph.Mul(product, column_scales), row_scales), node.output[0])
        elif (
            node.op_type == "Gather"
            and node.input[0] in matrices
            and not any(axis.i for axis in node.attribute)
        ):
            table, scales = stored(node.input[0], 1, _LEVELS)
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
