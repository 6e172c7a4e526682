"""The scalar ops: one row each, with its derivatives and its spelling in every back end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from netrun.compiler.ops import sign, where
from netrun.compiler.primitives import DType
from netrun.compiler.value import Value, apply

FLOAT, INT, BOOL = DType.FLOAT, DType.INT, DType.BOOL


@dataclass(frozen=True)
class ScalarOp:
    array: str | Callable[..., Any]
    """The name of a NumPy function, or a function of the array module and the operands."""

    llvm: dict[DType, str] | None
    """An instruction for each type of the last operand; `{0}` is typed and `{b}` is the bare
    second operand. None stands for the function of this op's name in the vector maths module."""

    cuda: str
    """A C expression of the operands. `{wrap}` makes an int's overflow defined."""

    gradient: Callable[..., tuple[Value | None, ...]] | None = None
    """(gradient of the result, result, *operands) -> gradient of each operand."""

    costly: bool = False
    """Whether storing the result is cheaper than computing it twice."""


def _binary(**instructions: str) -> dict[DType, str]:
    return {DType[dtype.upper()]: name + " {0}, {b}" for dtype, name in instructions.items()}


def _intrinsic(name: str) -> dict[DType, str]:
    return {FLOAT: "call {float} @llvm." + name + "({0})"}


def _route(first_wins: Value, g: Value) -> tuple[Value, Value]:
    return where(first_wins, g, 0), where(first_wins, 0, g)


SCALAR_OPS = {
    "add": ScalarOp(
        "add", _binary(float="fadd", int="add"), "{wrap}{0} + {1}", lambda g, y, a, b: (g, g)
    ),
    "subtract": ScalarOp(
        "subtract", _binary(float="fsub", int="sub"), "{wrap}{0} - {1}", lambda g, y, a, b: (g, -g)
    ),
    "multiply": ScalarOp(
        "multiply",
        _binary(float="fmul", int="mul"),
        "{wrap}{0} * {1}",
        lambda g, y, a, b: (g * b, g * a),
    ),
    "divide": ScalarOp(
        "divide",
        _binary(float="fdiv"),
        "{0} / {1}",
        lambda g, y, a, b: (g / b, -(g / b) * y),
        costly=True,
    ),
    # With one rounding where the processor can. Only passes after the gradients make it.
    "multiply_add": ScalarOp(
        lambda xp, a, b, c: a * b + c,
        {FLOAT: "call {float} @llvm.fmuladd({0}, {1}, {2})"},
        "fmaf({0}, {1}, {2})",
    ),
    "quotient": ScalarOp("floor_divide", None, "{wrap}{0} / {1}", costly=True),
    "negate": ScalarOp(
        "negative",
        {FLOAT: "fneg {0}", INT: "mul {0}, splat (i32 -1)"},
        "-{wrap}{0}",
        lambda g, y, x: (-g,),
    ),
    "abs": ScalarOp("abs", _intrinsic("fabs"), "fabsf({0})", lambda g, y, x: (g * sign(x),)),
    "floor": ScalarOp("floor", None, "floorf({0})"),
    "sqrt": ScalarOp(
        "sqrt", _intrinsic("sqrt"), "sqrtf({0})", lambda g, y, x: (0.5 * g / y,), costly=True
    ),
    "exp": ScalarOp("exp", None, "expf({0})", lambda g, y, x: (g * y,), costly=True),
    "log": ScalarOp("log", None, "logf({0})", lambda g, y, x: (g / x,), costly=True),
    "tanh": ScalarOp("tanh", None, "tanhf({0})", lambda g, y, x: (g * (1 - y * y),), costly=True),
    "sigmoid": ScalarOp(
        lambda xp, x: 1 / (1 + xp.exp(-x)),
        None,
        "1 / (1 + expf(-{0}))",
        lambda g, y, x: (g * y * (1 - y),),
        costly=True,
    ),
    # The exponent is always a constant.
    "power": ScalarOp(
        "power",
        None,
        "powf({0}, {1})",
        lambda g, y, x, p: (g * p * apply("power", x, p - 1), None),
        costly=True,
    ),
    # The gradient reads the result, so that the operand need not be kept.
    "relu": ScalarOp(
        lambda xp, x: xp.maximum(x, 0),
        None,
        "{0} < 0 ? 0 : {0}",
        lambda g, y, x: (where(y > 0, g, 0),),
    ),
    "maximum": ScalarOp(
        lambda xp, a, b: xp.where((a > b) | (a != a), a, b),
        None,
        "{0} > {1} || {0} != {0} ? {0} : {1}",
        lambda g, y, a, b: _route(a > b, g),
    ),
    "minimum": ScalarOp(
        lambda xp, a, b: xp.where((a < b) | (a != a), a, b),
        None,
        "{0} < {1} || {0} != {0} ? {0} : {1}",
        lambda g, y, a, b: _route(a < b, g),
    ),
    "where": ScalarOp(
        "where",
        dict.fromkeys(DType, "select {0}, {1}, {2}"),
        "{0} ? {1} : {2}",
        lambda g, y, condition, a, b: (None, *_route(condition, g)),
    ),
    "less": ScalarOp("less", _binary(float="fcmp olt", int="icmp slt"), "{0} < {1}"),
    "less_equal": ScalarOp("less_equal", _binary(float="fcmp ole", int="icmp sle"), "{0} <= {1}"),
    "equal": ScalarOp(
        "equal", _binary(float="fcmp oeq", int="icmp eq", bool="icmp eq"), "{0} == {1}"
    ),
    "and": ScalarOp("bitwise_and", _binary(int="and", bool="and"), "{0} & {1}"),
    "or": ScalarOp("bitwise_or", _binary(int="or", bool="or"), "{0} | {1}"),
    "xor": ScalarOp("bitwise_xor", _binary(int="xor", bool="xor"), "{0} ^ {1}"),
    "shift_right": ScalarOp(
        lambda xp, x, bits: x.astype("uint32") >> bits.astype("uint32"),
        _binary(int="lshr"),
        "{wrap}{0} >> {1}",
    ),
    # On arrays and in C every result is cast to its type, which is all that these two do.
    "to_float": ScalarOp(
        "asarray", {INT: "sitofp {0} to {float}", BOOL: "uitofp {0} to {float}"}, "{0}"
    ),
    "to_int": ScalarOp("asarray", {FLOAT: "fptosi {0} to {int}", BOOL: "zext {0} to {int}"}, "{0}"),
}
