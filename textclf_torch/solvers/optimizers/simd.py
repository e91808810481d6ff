"""A SIMD type for numba kernels: a vector of 16 float32 numbers, held in registers.

Vectors support + - * /, `abs`, `min` and `max`, and a scalar operand is broadcast. The functions
here accept scalars as well as vectors, so the same kernel code handles one label or sixteen.
This module also has `kernel` and `inline`, the decorators that compile the optimizers' kernels.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, models, overload, register_model

from textclf_torch._kernels import threads
from textclf_torch._kernels.intrinsics import LANES

_FAST_MATH = {"contract", "reassoc", "nsz", "arcp", "nnan", "ninf"}
# Counting the references to a row's slices costs more than processing a short row. So kernels are
# compiled without numba's runtime (`_nrt`), which means that they cannot allocate arrays.
kernel = partial(threads.kernel, fastmath=_FAST_MATH, error_model="numpy", _nrt=False)
inline = njit(fastmath=_FAST_MATH, error_model="numpy", _nrt=False, forceinline=True)  # type: ignore[call-overload]

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
_FLAGS = ["contract", "nnan", "nsz"]


class _Vector(types.Type):
    """The numba type of a vector of 16 float32 numbers."""


_VECTOR = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    item = _FLOAT if signature.args[0].ndim == 1 else _FLOATS
    return builder.gep(builder.bitcast(data, item.as_pointer()), [arguments[1]])


def _item(array: Any) -> Any:
    return types.float32 if array.ndim == 1 else _VECTOR


def _load(_typing: Any, array: Any, _position: Any) -> Any:
    """Define `load(array, position)` for kernels.

    From a 1-D array it reads the number at `position`. From a contiguous 2-D array it reads the
    vector of 16 numbers that starts at flat index 16 * `position`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _item(array)(array, types.int64), generate


def _store(_typing: Any, array: Any, _position: Any, _value: Any) -> Any:
    """Define `store(array, position, value)`, which writes the item that `load` would read."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, types.int64, _item(array)), generate


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)


def _broadcast(builder: Any, value: Any) -> Any:
    if value.type == _FLOATS:
        return value
    first = builder.insert_element(_FLOATS(None), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _instruction(build: Callable[..., Any], *kinds: Any, reduces: bool = False) -> Any:
    """Return the signature and the code generator that numba needs to define an intrinsic.

    `build(builder, *operands)` emits the LLVM code, and `kinds` are the operands' numba types. If
    any operand is a vector, the scalars are broadcast. With `reduces`, the result is a scalar.
    """
    wide = _VECTOR in kinds

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return build(builder, *(_broadcast(builder, x) if wide else x for x in arguments))

    operands = (kind if kind == _VECTOR else types.float32 for kind in kinds)
    return (_VECTOR if wide and not reduces else types.float32)(*operands), generate


def _overload(function: Any, build: Callable[..., Any]) -> None:
    """Let kernels apply a two-argument function, such as `max`, to vectors."""
    both: Any = intrinsic(lambda _, left, right: _instruction(build, left, right))
    overload(function)(lambda x, y: (lambda x, y: both(x, y)) if _VECTOR in (x, y) else None)


def _arithmetic(name: str, builder: Any, left: Any, right: Any) -> Any:
    return getattr(builder, name)(left, right, flags=_FLAGS)


def _pick(order: str, builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(order, left, right), left, right)


def _if_positive(builder: Any, x: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, x.type(0.0)), then, otherwise)


def _reduce(combine: Callable[..., Any], builder: Any, x: Any) -> Any:
    """Reduce a vector to one number, by repeatedly combining its two halves."""
    if x.type == _FLOAT:
        return x
    for size in 8, 4, 2, 1:
        places = (ir.VectorType(_INT, size)(list(range(at, at + size))) for at in (0, size))
        x = combine(builder, *(builder.shuffle_vector(x, x, half) for half in places))
    return builder.extract_element(x, _INT(0))


def _exp_negative(builder: Any, x: Any) -> Any:
    """Emit code for exp(x), for x <= 0. Values below -40 are treated as -40.

    It writes exp(x) as 2^n exp(r) with an integer n, and uses a Taylor series for exp(r).
    """
    add, times = (partial(_arithmetic, name, builder) for name in ("fadd", "fmul"))
    floats, ints = x.type, _INT if x.type == _FLOAT else _INTS
    x = _pick(">", builder, x, floats(-40.0))
    whole = builder.fptosi(add(times(x, floats(1 / math.log(2))), floats(-0.5)), ints)
    rest = add(x, times(builder.sitofp(whole, floats), floats(-math.log(2))))
    series = floats(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = add(times(series, rest), floats(1 / math.factorial(power)))
    exponent = builder.shl(builder.add(whole, ints(127)), ints(23))
    return times(series, builder.bitcast(exponent, floats))


for _name, _code in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _overload(getattr(operator, _name), partial(_arithmetic, _code))
    _overload(getattr(operator, f"i{_name}"), partial(_arithmetic, _code))
_overload(max, partial(_pick, ">"))
_overload(min, partial(_pick, "<"))
overload(abs)(lambda x: (lambda x: max(x, 0 - x)) if x == _VECTOR else None)

_sum = partial(_reduce, partial(_arithmetic, "fadd"))
_maximum = partial(_reduce, partial(_pick, ">"))
# `total(x)` and `largest(x)` are the sum and the maximum of a vector's 16 numbers.
total: Any = intrinsic(lambda _, x: _instruction(_sum, x, reduces=True))
largest: Any = intrinsic(lambda _, x: _instruction(_maximum, x, reduces=True))
exp_negative: Any = intrinsic(lambda _, x: _instruction(_exp_negative, x))
# `if_positive(x, then, other)` is like `np.where(x > 0, then, other)`.
if_positive: Any = intrinsic(lambda _, x, then, other: _instruction(_if_positive, x, then, other))


@inline
def sigmoid(x: Any) -> Any:
    small = exp_negative(0 - abs(x))
    return if_positive(x, 1.0, small) / (1 + small)


@inline
def log1p(x: Any) -> Any:
    """Return ln(1 + x) for x in [0, 1], accurate to 1e-6, using the series of atanh."""
    t = x / (2 + x)
    s = t * t
    return t * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9)))))
