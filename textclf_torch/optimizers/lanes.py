"""Vector building blocks for the compiled solvers.

Labels lie side by side in lanes of 16, one cache line of float32, so one instruction serves 16
labels. A table is (features, width), with a width of 1 or a multiple of 16.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, models, register_model

from textclf_torch import parallel
from textclf_torch.intrinsics import prefetch

LANES = 16
# How many entries ahead a loop asks for a table's row.
_AHEAD = 24
_FAST = {"contract", "reassoc", "nsz", "arcp", "nnan", "ninf"}
# Counting references to a row's slices costs more than a short row does. So these kernels go
# without numba's runtime, and cannot allocate.
kernel = partial(parallel.kernel, fastmath=_FAST, error_model="numpy", _nrt=False)
inline = njit(inline="always", fastmath=_FAST, error_model="numpy")

f32 = np.float32


class Problem(NamedTuple):
    """A CSR matrix, and for one group of labels the (n, width) facts about each of its rows."""

    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    targets: np.ndarray
    costs: np.ndarray
    # |x|^2
    norms: np.ndarray
    # NBSVM's squared scales, (features, width), or else empty.
    factors: np.ndarray
    # The squared size of the bias as a feature.
    bias_norm: float


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return zeros that start on a cache line. Unlike torch, NumPy asks for huge pages."""
    size = math.prod(shape)
    memory = np.zeros(size + LANES, f32)
    start = -memory.ctypes.data // 4 % LANES
    return memory[start : start + size].reshape(shape)


class _VectorType(types.Type):
    """Sixteen floats in registers. Numba leaves a loop this short scalar."""


_VECTOR, _MACHINE_VECTOR = _VectorType("lanes"), ir.VectorType(ir.FloatType(), LANES)
register_model(_VectorType)(lambda dmm, kind: models.PrimitiveModel(dmm, kind, _MACHINE_VECTOR))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _MACHINE_VECTOR.as_pointer())


def _load(_typing: Any, array: Any, _position: Any) -> Any:
    """array.flat[position:position + 16]"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _VECTOR(array, types.int64), generate


def _store(_typing: Any, array: Any, _position: Any, _vector: Any) -> Any:
    """array.flat[position:position + 16] = vector"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, types.int64, _VECTOR), generate


def _times(_typing: Any, _vector: Any, factor: Any) -> Any:
    """A vector times a vector or a float32."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector, factors = arguments
        if factor != _VECTOR:
            one = builder.insert_element(vector, factors, ir.IntType(32)(0))
            factors = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), LANES)(None))
        return builder.fmul(vector, factors, flags=["contract"])

    return _VECTOR(_VECTOR, factor if factor == _VECTOR else types.float32), generate


def _plus(_typing: Any, _left: Any, _right: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=["contract"])

    return _VECTOR(_VECTOR, _VECTOR), generate


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
times: Any = intrinsic(_times)
plus: Any = intrinsic(_plus)


@inline
def prefetch_row(offsets: np.ndarray, columns: np.ndarray, values: np.ndarray, row: int) -> None:
    """Ask for the start of a row. The processor follows a long one by itself."""
    for entry in range(offsets[row], min(offsets[row + 1] + LANES - 1, offsets[row] + 256), LANES):
        prefetch(columns, entry)
        prefetch(values, entry)


@inline
def dot(weights: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.float32:
    """x . weights, for a table of width 1 and the row x given by its columns and values."""
    total = f32(0)
    for entry in range(len(columns)):
        total += values[entry] * weights[np.uint32(columns[entry]), 0]
    return total


@inline
def add_scaled(
    weights: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    amount: np.float32,
    factors: np.ndarray,
) -> None:
    """weights += amount * x, times `factors` unless that is empty."""
    if len(factors):
        for entry in range(len(columns)):
            column = np.uint32(columns[entry])
            weights[column, 0] += values[entry] * amount * factors[column, 0]
    else:
        for entry in range(len(columns)):
            weights[np.uint32(columns[entry]), 0] += values[entry] * amount


@inline
def add_row_product(
    scores: np.ndarray, table: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> None:
    """scores += x @ table."""
    width, last = len(scores), len(columns) - 1
    if width == 1:
        scores[0] += dot(table, columns, values)
        return
    for lane in range(0, width, LANES):
        totals = load(scores, lane)
        for entry in range(len(columns)):
            prefetch(table, columns[np.uint64(min(entry + _AHEAD, last))] * width + lane)
            totals = plus(totals, times(load(table, columns[entry] * width + lane), values[entry]))
        store(scores, lane, totals)


@inline
def add_outer_product(
    table: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    change: np.ndarray,
    factors: np.ndarray,
) -> None:
    """table += outer(x, change), times `factors` (shaped like the table) unless that is empty."""
    width, last = len(change), len(columns) - 1
    if width == 1:
        add_scaled(table, columns, values, change[0], factors)
        return
    for lane in range(0, width, LANES):
        amounts = load(change, lane)
        for entry in range(len(columns)):
            at, term = columns[entry] * width + lane, times(amounts, values[entry])
            if len(factors):
                prefetch(factors, columns[np.uint64(min(entry + _AHEAD, last))] * width + lane)
                term = times(term, load(factors, at))
            store(table, at, plus(load(table, at), term))


@inline
def exp_negative(x: np.float32) -> np.float32:
    """e^x for x <= 0, to float32 precision, in operations that vectorise as libm's call cannot."""
    power = max(x, f32(-40)) * f32(1.4426950408889634)
    whole = np.floor(power + f32(0.5))
    r = (power - whole) * f32(0.6931471805599453)
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(0.5) + r * (f32(1 / 6) + r * tail)))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
