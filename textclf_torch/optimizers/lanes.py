"""Vector building blocks for the dual solver's kernels.

Labels lie side by side in lanes of 16, one cache line of float32, so one instruction serves 16
labels. A table is (features, width), with a width of 1 or a multiple of 16.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

LANES = 16
_FAST = {"contract", "reassoc", "nsz", "arcp", "nnan", "ninf"}
kernel = njit(cache=True, nogil=True, fastmath=_FAST, error_model="numpy")
inline = njit(inline="always", fastmath=_FAST, error_model="numpy")

f32 = np.float32


@intrinsic
def _add_lanes(
    typing: Any, target: Any, at: Any, factor: Any, source: Any, origin: Any
) -> tuple[Any, Any]:
    """target.flat[at:at + 16] += factor * source.flat[origin:origin + 16], as one instruction.

    Numba leaves a loop this short scalar.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), LANES)

        def address(position: int) -> Any:
            array = context.make_array(signature.args[position])
            data = array(context, builder, arguments[position]).data
            first = builder.gep(data, [arguments[position + 1]])
            return builder.bitcast(first, vector.as_pointer())

        zeros = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        one = builder.insert_element(ir.Constant(vector, None), arguments[2], ir.IntType(32)(0))
        factors = builder.shuffle_vector(one, one, zeros)
        term = builder.fmul(factors, builder.load(address(3), align=4), flags=["contract"])
        total = builder.fadd(builder.load(address(0), align=4), term, flags=["contract"])
        builder.store(total, address(0), align=4)

    return types.void(target, types.int64, types.float32, source, types.int64), generate


@inline
def add_row_product(
    scores: np.ndarray, table: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> None:
    """scores += x @ table, for the row x given by its columns and values."""
    width = len(scores)
    if width == 1:
        total = f32(0)
        for entry in range(len(columns)):
            total += values[entry] * table[np.uint64(columns[entry]), 0]
        scores[0] += total
        return
    for entry in range(len(columns)):
        for lane in range(0, width, LANES):
            _add_lanes(scores, lane, values[entry], table, columns[entry] * width + lane)  # type: ignore[call-arg]


@inline
def add_outer_product(
    table: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    change: np.ndarray,
    factors: np.ndarray,
) -> None:
    """table += outer(x, change), times `factors` (shaped like the table) unless that is empty."""
    width = len(change)
    if len(factors):
        for entry in range(len(columns)):
            column, value = np.uint64(columns[entry]), values[entry]
            for lane in range(width):
                table[column, lane] += value * change[lane] * factors[column, lane]
    elif width == 1:
        amount = change[0]
        for entry in range(len(columns)):
            table[np.uint64(columns[entry]), 0] += values[entry] * amount
    else:
        for entry in range(len(columns)):
            for lane in range(0, width, LANES):
                _add_lanes(table, columns[entry] * width + lane, values[entry], change, lane)  # type: ignore[call-arg]


@inline
def exp_negative(x: np.float32) -> np.float32:
    """e^x for x <= 0, to float32 precision, in operations that vectorise as libm's call cannot."""
    power = max(x, f32(-40)) * f32(1.4426950408889634)
    whole = np.floor(power + f32(0.5))
    r = (power - whole) * f32(0.6931471805599453)
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(0.5) + r * (f32(1 / 6) + r * tail)))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
