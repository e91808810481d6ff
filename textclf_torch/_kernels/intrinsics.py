"""Machine instructions that numba does not expose, such as prefetching and SIMD arithmetic.

Only compiled kernels can call them. Each is a numba "intrinsic": a function that receives the types
of the arguments, and returns a signature and a function that emits LLVM code. Its docstring
describes what the instruction does when a kernel calls it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

# Loops prefetch the item this many iterations ahead, which is about the time of one cache miss.
AHEAD = 16
# A loop without branches runs faster, so it must prefetch further ahead.
FAR_AHEAD = 64
# The number of float32 values in a cache line.
LANES = 16
_FULL = (0,) * LANES

Array = np.ndarray
# A tuple whose length is the number of floats in a row's last SIMD vector. See `row_tail`.
Tail = tuple[int, ...]


def _address(context: Any, builder: Any, signature: Any, arguments: Any, target: Any) -> Any:
    """Emit a pointer of type `target` to `array.flat[position]`, the call's first two arguments."""
    start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(start, [arguments[1]]), target.as_pointer())


def _load(_context: Any, array: Any, _position: Any) -> Any:
    """`load(array, position)` reads the 8 bytes from `position` on as one little-endian int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, ir.IntType(64))
        return builder.load(address, align=1)

    return types.int64(array, types.int64), generate


def _prefetch(_context: Any, array: Any, _position: Any) -> Any:
    """`prefetch(array, position)` asks the CPU to start loading `array.flat[position]` into cache.

    It is only a hint, so a position outside the array is harmless.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, ir.IntType(8))
        # The options mean: for reading, into every cache level, and as data.
        options = [ir.Constant(ir.IntType(32), option) for option in (0, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in (address, *options)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *options])

    return types.void(array, types.int64), generate


def _find_among_eight(_context: Any, array: Any, _position: Any, _value: Any) -> Any:
    """`find_among_eight(array, position, value)` searches 8 int64 items with one SIMD comparison.

    It returns the index of the first item of `array[position : position + 8]` that equals `value`,
    or 8 if none does.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(64), 8)
        items = builder.load(_address(context, builder, signature, arguments, vector), align=8)
        equal = builder.icmp_signed("==", items, _repeated(builder, vector, arguments[2]))
        first = builder.cttz(builder.bitcast(equal, ir.IntType(8)), ir.IntType(1)(0))
        return builder.zext(first, ir.IntType(64))

    return types.int64(array, types.int64, types.int64), generate


def _repeated(builder: Any, vector: Any, value: Any) -> Any:
    """Emit a SIMD vector of the type `vector` that has `value` in every lane."""
    index = ir.IntType(32)
    first = builder.insert_element(vector(None), value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, vector.count)(None))


def _multiply_add(
    _typing: Any, out: Any, _at: Any, _factor: Any, source: Any, _origin: Any, lanes: Any
) -> tuple[Any, Any]:
    """Compute `out.flat[at : at + n] += factor * source.flat[origin : origin + n]` with SIMD.

    The values are float32. `lanes` is a tuple that is used only for its length, which is n.
    """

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
    """Return the `tail` argument that `add_row` needs for rows of `width` floats.

    `add_row` handles a row as SIMD vectors of 16 floats, and the last vector may be shorter. The
    result is a tuple as long as that last vector: a width of 20 gives 4 zeros. It is a tuple and
    not a number because numba treats a tuple's length as a compile-time constant.
    """
    return (0,) * ((width - 1) % LANES + 1)


@njit(forceinline=True, _nrt=False)  # type: ignore[call-overload]
def add_row(out: Array, to: int, factor: float, source: Array, origin: int, tail: Tail) -> None:
    """Add `factor` times row `origin` of `source` to row `to` of `out`, with SIMD instructions.

    Both arrays are contiguous float32 matrices of the same width, and `tail` is `row_tail(width)`.
    """
    width = out.shape[1]
    whole = width - len(tail)
    for lane in range(0, whole, LANES):
        _add_vector(out, to * width + lane, factor, source, origin * width + lane, _FULL)
    _add_vector(out, to * width + whole, factor, source, origin * width + whole, tail)
