"""A small builder that lets an ONNX graph be written as `graph.Add(x, graph.Mul(y, 2))`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

BOOL = TensorProto.BOOL
INT64 = TensorProto.INT64
FLOAT = TensorProto.FLOAT
DOUBLE = TensorProto.DOUBLE
OPSET = 18
_ML_DOMAIN = "ai.onnx.ml"
_OPSETS = {"": OPSET, _ML_DOMAIN: 4}
_IR_VERSION = 9


class Graph:
    """An ONNX graph under construction, with a method for each ONNX operator.

    A method such as `graph.Add(x, 1)` adds a node, and returns the name of the node's output. So a
    `str` operand is the name of a tensor in the graph. Any other operand becomes a constant, and
    plain Python numbers become int64 or float64.

    A graph that will be nested in another, such as a loop's body, needs a `scope`. The scope is put
    in front of its tensors' names, so that they do not clash with those of the outer graph.
    """

    def __init__(self, scope: str = "") -> None:
        opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
        self.model = ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, producer_name="textclf_torch"
        )
        self._graph = self.model.graph
        self._scope = scope
        self._graph.name = scope or "classifier"

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return lambda *operands, **attributes: self.node(operator, *operands, **attributes)[0]

    def node(self, operator: str, *operands: Any, outputs: int = 1, **attributes: Any) -> list[str]:
        """Add a node for an ONNX operator, and return the names of all of its `outputs`."""
        inputs = [
            operand if isinstance(operand, str) else self.constant(operand) for operand in operands
        ]
        names = [f"{self._scope}{operator}_{len(self._graph.node)}_{n}" for n in range(outputs)]
        self._graph.node.append(helper.make_node(operator, inputs, names, **attributes))
        return names

    def copy(self, node: NodeProto) -> None:
        """Copy a node from another graph, without its metadata, which may hold local file paths."""
        fields = "op_type", "domain", "input", "output", "attribute"
        self._graph.node.add(**{name: getattr(node, name) for name in fields})

    def store(self, tensor: TensorProto) -> None:
        """Copy a constant tensor (an ONNX initializer) from another graph, without its metadata."""
        self._graph.initializer.append(tensor)
        self._graph.initializer[-1].ClearField("metadata_props")

    def call(self, other: GraphProto, value: str) -> str:
        """Inline another graph as if it were a function, and return the name of its output.

        `other` must have one input and one output. The tensor named `value` becomes its input.
        """
        self.name(value, other.input[0].name)
        for node in other.node:
            self.copy(node)
        for tensor in other.initializer:
            self.store(tensor)
        return other.output[0].name

    def name(self, value: str, name: str) -> None:
        """Make the tensor named `value` available under `name` too, through an Identity node."""
        self._graph.node.append(helper.make_node("Identity", [value], [name]))

    def look_up(self, queries: str, keys: np.ndarray, values: np.ndarray, default: int) -> str:
        """Add a hash table from int64 `keys` to `values`, and look up each of `queries` in it."""
        # ONNX Runtime refuses an empty table, so add a key that no query can equal.
        table = {
            "keys_tensor": np.append(keys, np.iinfo(np.int64).min),
            "values_tensor": np.append(values, default),
            "default_tensor": np.array([default]),
        }
        # int64_data is smaller than raw bytes, since protobuf stores it as variable-length numbers.
        tensors = {
            name: TensorProto(
                data_type=INT64, dims=array.shape, int64_data=array.astype(np.int64).tolist()
            )
            for name, array in table.items()
        }
        return self.LabelEncoder(queries, domain=_ML_DOMAIN, **tensors)

    def input(self, name: str, dtype: int, shape: list[Any]) -> str:
        """Declare an input of the graph. A string in `shape` names a size that may vary."""
        self._graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: int, shape: list[Any]) -> None:
        """Declare the tensor named `value` as an output of the graph, called `name`."""
        self.name(value, name)
        self._graph.output.append(helper.make_tensor_value_info(name, dtype, shape))

    def constant(self, value: Any) -> str:
        name = f"{self._scope}constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name
