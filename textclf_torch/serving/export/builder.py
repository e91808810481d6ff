"""Write an ONNX graph as nested calls: `graph.Add(x, graph.Mul(y, 2))`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

INT64, DOUBLE, BOOL = TensorProto.INT64, TensorProto.DOUBLE, TensorProto.BOOL
_ML = "ai.onnx.ml"
_OPSETS, _IR_VERSION = {"": 18, _ML: 4}, 9


class Graph:
    """An ONNX graph under construction, with a method for each ONNX operator.

    A string operand names a value in the graph. Any other operand becomes a constant, and plain
    Python numbers become int64 or float64.
    """

    def __init__(self) -> None:
        opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
        self.model = ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, producer_name="textclf_torch"
        )
        self._graph = self.model.graph
        self._graph.name = "classifier"

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return lambda *operands, **attributes: self.node(operator, *operands, **attributes)[0]

    def node(self, operator: str, *operands: Any, outputs: int = 1, **attributes: Any) -> list[str]:
        inputs = [one if isinstance(one, str) else self._constant(one) for one in operands]
        names = [f"{operator}_{len(self._graph.node)}_{n}" for n in range(outputs)]
        self._graph.node.append(helper.make_node(operator, inputs, names, **attributes))
        return names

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
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, kind, shape))

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name
