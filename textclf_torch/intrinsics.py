"""Two machine instructions that numba has no name for. Only kernels can call them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# How many items ahead a loop asks for memory: about one cache miss's worth of work.
AHEAD = 16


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
        # For reading, into every cache level, as data.
        options = [ir.Constant(ir.IntType(32), option) for option in (0, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in (address, *options)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *options])

    return types.void(array, types.int64), generate


load: Any = intrinsic(_load)
prefetch: Any = intrinsic(_prefetch)
