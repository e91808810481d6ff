"""Write an ONNX graph as nested calls: `graph.Add(x, graph.Mul(y, 2))`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

INT64, DOUBLE, BOOL = TensorProto.INT64, TensorProto.DOUBLE, TensorProto.BOOL
FLOAT = TensorProto.FLOAT
OPSET, _ML = 18, "ai.onnx.ml"
_OPSETS, _IR_VERSION = {"": OPSET, _ML: 4}, 9


class Graph:
    """An ONNX graph under construction, with a method for each ONNX operator.

    A string operand names a value in the graph. Any other operand becomes a constant, and plain
    Python numbers become int64 or float64. A graph that goes inside another needs a `scope`, which
    keeps the names of their values apart.
    """

    def __init__(self, scope: str = "") -> None:
        opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
        self.model = ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, producer_name="textclf_torch"
        )
        self._graph, self._scope = self.model.graph, scope
        self._graph.name = scope or "classifier"

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return lambda *operands, **attributes: self.node(operator, *operands, **attributes)[0]

    def node(self, operator: str, *operands: Any, outputs: int = 1, **attributes: Any) -> list[str]:
        inputs = [one if isinstance(one, str) else self.constant(one) for one in operands]
        names = [f"{self._scope}{operator}_{len(self._graph.node)}_{n}" for n in range(outputs)]
        self._graph.node.append(helper.make_node(operator, inputs, names, **attributes))
        return names

    def copy(self, node: NodeProto) -> None:
        """Add another graph's node, without its metadata, which has the tracing machine's paths."""
        fields = "op_type", "domain", "input", "output", "attribute"
        self._graph.node.add(**{name: getattr(node, name) for name in fields})

    def store(self, tensor: TensorProto) -> None:
        """Add another graph's constant."""
        self._graph.initializer.append(tensor)
        self._graph.initializer[-1].ClearField("metadata_props")

    def call(self, other: GraphProto, value: str) -> str:
        """Add all of a graph that has one input and one output, and apply it to `value`."""
        self.name(value, other.input[0].name)
        for node in other.node:
            self.copy(node)
        for tensor in other.initializer:
            self.store(tensor)
        return other.output[0].name

    def name(self, value: str, name: str) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))

    def look_up(self, queries: str, keys: np.ndarray, values: np.ndarray, default: int) -> str:
        """Return each query's value in a hash table from int64 to int64."""
        # ONNX Runtime refuses an empty table, so add a key that no query can equal.
        table = {
            "keys_tensor": np.append(keys, np.iinfo(np.int64).min),
            "values_tensor": np.append(values, default),
            "default_tensor": np.array([default]),
        }
        # int64_data is smaller than raw bytes, since protobuf stores it as variable-length numbers.
        tensors = {
            name: TensorProto(data_type=INT64, dims=x.shape, int64_data=x.astype(np.int64).tolist())
            for name, x in table.items()
        }
        return self.LabelEncoder(queries, domain=_ML, **tensors)

    def input(self, name: str, kind: int, shape: list[Any]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, kind: int, shape: list[Any]) -> None:
        self.name(value, name)
        self._graph.output.append(helper.make_tensor_value_info(name, kind, shape))

    def constant(self, value: Any) -> str:
        name = f"{self._scope}constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name
