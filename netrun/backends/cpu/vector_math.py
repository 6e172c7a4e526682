"""Scalar ops on vectors.

LLVM would turn exp, log and tanh into one libm call for each lane, so they are polynomials here.
All are within a few units in the last place, and pass NaN on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from netrun.backends.cpu.assembler import Vector
from netrun.compiler.primitives import DType
from netrun.compiler.scalar_ops import SCALAR_OPS

FLOAT, INT, BOOL = DType.FLOAT, DType.INT, DType.BOOL
Operand = Vector | float

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this rounds a float to an integer, which then stands in the low bits of the sum.
ROUNDER = 1.5 * 2**23
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
SQRT_HALF_BITS = 0x3F3504F3
EXPM1 = (1, 0.5, 0.16666543, 0.0416662822, 0.00836657743, 0.00139464365)
"""(exp(r) - 1) / r, fitted for the least greatest error (2e-8) where |r| <= ln(2) / 2."""


def apply(op: str, *operands: Operand, dtype: DType | None = None) -> Vector:
    """Emit a row of the scalar op table. Numbers take the type of the last vector."""
    like = [x for x in operands if isinstance(x, Vector)][-1]
    vectors = [x if isinstance(x, Vector) else like.asm.constant(x, like.dtype) for x in operands]
    spellings = SCALAR_OPS[op].llvm
    if spellings is None:
        return FUNCTIONS[op](*vectors)
    types = {"float": like.asm.vector_type(FLOAT), "int": like.asm.vector_type(INT)}
    return like.derive(spellings[like.dtype].format(*vectors, b=vectors[-1].name, **types), dtype)


def multiply_add(a: Vector, b: Operand, c: Operand) -> Vector:
    return apply("multiply_add", a, b, c)


def less(a: Operand, b: Operand) -> Vector:
    return apply("less", a, b, dtype=BOOL)


def is_nan(x: Vector) -> Vector:
    if x.dtype is not FLOAT:
        return x.asm.constant(False, BOOL)
    return x.derive(f"fcmp uno {x}, {x.name}", BOOL)


def _first_if(condition: Vector, a: Vector, b: Vector) -> Vector:
    """Return `a` where the condition holds or `a` is NaN, and `b` elsewhere."""
    return apply("where", apply("or", condition, is_nan(a)), a, b)


def _clamp(x: Vector, low: float, high: float) -> Vector:
    x = apply("where", less(x, low), low, x)
    return apply("where", less(high, x), high, x)


def _bits(x: Vector, dtype: DType) -> Vector:
    return x.derive(f"bitcast {x} to {x.asm.vector_type(dtype)}", dtype)


def _shift(x: Vector, instruction: str, bits: int) -> Vector:
    return x.derive(f"{instruction} {x}, splat (i32 {bits})")


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Horner's rule. The coefficients start with the constant."""
    total = x.asm.constant(coefficients[-1], FLOAT)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _exp_parts(x: Vector, rate: int, ln2: Sequence[float]) -> tuple[Vector, Vector, Vector]:
    """Return n, r and q for which exp(rate * x) = 2^n * (1 + r * q).

    The low bits of `n` hold the exponent with its bias. `ln2` is that number in one or two parts.
    """
    shifted = multiply_add(x, rate / math.log(2), ROUNDER + EXPONENT_BIAS)
    whole = apply("subtract", shifted, ROUNDER + EXPONENT_BIAS)
    for part in ln2:
        x = multiply_add(whole, -part / rate, x)
    return _bits(shifted, INT), x, _polynomial(x, [c * rate**k for k, c in enumerate(EXPM1, 1)])


def _power_of_two(biased: Vector) -> Vector:
    return _bits(_shift(biased, "shl", MANTISSA_BITS), FLOAT)


def _exp(x: Vector) -> Vector:
    n, r, q = _exp_parts(_clamp(x, -104, 89), 1, (LN2_HIGH, LN2_LOW))
    # In two halves, so that the product overflows or underflows where a whole 2^n would wrap.
    both = apply("add", n, EXPONENT_BIAS)
    half = _shift(both, "ashr", 1)
    scale, rest = _power_of_two(half), _power_of_two(apply("subtract", both, half))
    return apply("multiply", multiply_add(apply("multiply", r, scale), q, scale), rest)


def _sigmoid(x: Vector) -> Vector:
    n, r, q = _exp_parts(_clamp(x, -88, 87), -1, (LN2_HIGH, LN2_LOW))
    scale = _power_of_two(n)
    return apply("divide", 1, multiply_add(apply("multiply", r, scale), q, apply("add", scale, 1)))


def _tanh(x: Vector) -> Vector:
    # One part of ln 2 will do: its error grows with n, but the slope of tanh falls faster.
    n, r, q = _exp_parts(_clamp(x, -10, 10), 2, (math.log(2),))
    scale = _power_of_two(n)
    # exp(2x) - 1, without the cancellation near 0.
    excess = multiply_add(apply("multiply", r, scale), q, apply("subtract", scale, 1))
    return apply("divide", excess, apply("add", excess, 2))


def _log(x: Vector) -> Vector:
    # x = 2^n * m, with m between the roots of 1/2 and 2, and log(m) = 2 atanh((m - 1) / (m + 1)).
    bits = _bits(x, INT)
    n = _shift(apply("subtract", bits, SQRT_HALF_BITS), "ashr", MANTISSA_BITS)
    m = _bits(apply("subtract", bits, _shift(n, "shl", MANTISSA_BITS)), FLOAT)
    s = apply("divide", apply("subtract", m, 1), apply("add", m, 1))
    series = _polynomial(apply("multiply", s, s), [2 / k for k in range(1, 11, 2)])
    whole = apply("to_float", n, dtype=FLOAT)
    y = multiply_add(whole, LN2_HIGH, multiply_add(s, series, apply("multiply", whole, LN2_LOW)))
    y = apply("where", less(x, 2.0**-126), -math.inf, y)
    y = apply("where", less(x, 0), math.nan, y)
    return apply("where", less(x, math.inf), y, x)


def _floor(x: Vector) -> Vector:
    truncated = apply("to_float", apply("to_int", x, dtype=INT), dtype=FLOAT)
    lower = apply("where", less(x, truncated), apply("subtract", truncated, 1), truncated)
    return apply("where", less(apply("abs", x), 2.0**MANTISSA_BITS), lower, x)


def _quotient(a: Vector, b: Vector) -> Vector:
    # The lanes past the end of an axis hold anything, and dividing by 0 would trap.
    divisor = apply("where", less(b, 1), 1, b)
    return a.derive(f"udiv {a}, {divisor.name}")


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "floor": _floor,
    "quotient": _quotient,
    "power": lambda x, exponent: _exp(apply("multiply", exponent, _log(x))),
    "relu": lambda x: apply("where", less(x, 0), 0, x),
    "maximum": lambda a, b: _first_if(less(b, a), a, b),
    "minimum": lambda a, b: _first_if(less(a, b), a, b),
}
