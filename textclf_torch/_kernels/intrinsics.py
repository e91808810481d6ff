"""Defines machine instructions that numba does not expose. Only compiled kernels can call them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

# Loops prefetch this many items ahead, which is about the work that one cache miss takes.
AHEAD = 16
# A loop that has no branch gets through its items sooner, so it must look further ahead.
FAR_AHEAD = 64
# The number of float32 values in a cache line.
LANES = 16
_FULL = (0,) * LANES

Array = np.ndarray
Tail = tuple[int, ...]


def _address(context: Any, builder: Any, signature: Any, arguments: Any, target: Any) -> Any:
    start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(start, [arguments[1]]), target.as_pointer())


def _load(_context: Any, array: Any, _position: Any) -> Any:
    """Read the eight bytes at any position as one little-endian int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, ir.IntType(64))
        return builder.load(address, align=1)

    return types.int64(array, types.int64), generate


def _prefetch(_context: Any, array: Any, _position: Any) -> Any:
    """Start loading the item at a flat position into the cache. Any position is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, ir.IntType(8))
        # The options mean: for reading, into every cache level, and as data.
        options = [ir.Constant(ir.IntType(32), option) for option in (0, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in (address, *options)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *options])

    return types.void(array, types.int64), generate


def _find_among_eight(_context: Any, array: Any, _position: Any, _value: Any) -> Any:
    """Return the index of the first of `array[position:][:8]`, int64, to equal a value, or 8."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(64), 8)
        items = builder.load(_address(context, builder, signature, arguments, vector), align=8)
        equal = builder.icmp_signed("==", items, _repeated(builder, vector, arguments[2]))
        first = builder.cttz(builder.bitcast(equal, ir.IntType(8)), ir.IntType(1)(0))
        return builder.zext(first, ir.IntType(64))

    return types.int64(array, types.int64, types.int64), generate


def _repeated(builder: Any, vector: Any, value: Any) -> Any:
    index = ir.IntType(32)
    first = builder.insert_element(vector(None), value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, vector.count)(None))


def _multiply_add(
    _typing: Any, out: Any, _at: Any, _factor: Any, source: Any, _origin: Any, lanes: Any
) -> tuple[Any, Any]:
    """out.flat[at:][:n] += factor * source.flat[origin:][:n], as one vector of n = len(lanes)."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), len(lanes))

        def pointer(which: int) -> Any:
            array = context.make_array(signature.args[which])(context, builder, arguments[which])
            first = builder.gep(array.data, [arguments[which + 1]])
            return builder.bitcast(first, vector.as_pointer())

        factors = _repeated(builder, vector, arguments[2])
        term = builder.fmul(factors, builder.load(pointer(3), align=4))
        builder.store(builder.fadd(builder.load(pointer(0), align=4), term), pointer(0), align=4)

    return types.void(out, types.int64, types.float32, source, types.int64, lanes), generate


_add_vector: Any = intrinsic(_multiply_add)
find_among_eight: Any = intrinsic(_find_among_eight)
load: Any = intrinsic(_load)
prefetch: Any = intrinsic(_prefetch)


def row_tail(width: int) -> Tail:
    """Encode the length of a row's last vector as a tuple's length, which numba compiles in."""
    return (0,) * ((width - 1) % LANES + 1)


@njit(forceinline=True, _nrt=False)  # type: ignore[call-overload]
def add_row(out: Array, to: int, factor: float, source: Array, origin: int, tail: Tail) -> None:
    """out[to] += factor * source[origin], for contiguous float32 arrays. See `row_tail`."""
    width = out.shape[1]
    whole = width - len(tail)
    for lane in range(0, whole, LANES):
        _add_vector(out, to * width + lane, factor, source, origin * width + lane, _FULL)
    _add_vector(out, to * width + whole, factor, source, origin * width + whole, tail)
