"""PyTensor's elementwise operations as expressions, and expressions as PyTensor's operations."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.dist_math import I0e, I1e

from pmc_smc.symbolic.expr import (
    BOOLEAN,
    Expr,
    apply,
    as_expr,
    at_least,
    at_most,
    equal,
    exp,
    fold,
    log,
    truth,
    where,
)
from pmc_smc.symbolic.faults import Fault, Invalid, checked

_RENAMED = {
    **{"subtract": "sub", "multiply": "mul", "divide": "true_div", "negative": "neg", "absolute": "abs"},
    **{"power": "pow", "expit": "sigmoid", "rint": "round_half_to_even", "where": "switch"},
    **{"less": "lt", "less_equal": "le", "equal": "eq", "floor_divide": "int_div", "remainder": "mod"},
}
_SAME = (
    *("add", "maximum", "minimum", "sqrt", "floor", "ceil", "trunc", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tan", "sinh", "cosh", "arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh"),
    *("arctanh", "erf", "erfc", "erfcx", "erfinv", "erfcinv", "ndtri_exp", "owens_t", "hyp2f1"),
    *("gamma", "gammaln", "psi", "gammainc", "gammaincc", "gammaincinv", "gammainccinv"),
    *("betainc", "betaincinv", "i0", "i1", "ive", "kve", "j0", "j1", "jv"),
)
_DIRECT: dict[str, Any] = {name: getattr(pt, _RENAMED.get(name, name)) for name in (*_RENAMED, *_SAME)}

TO_PYTENSOR: dict[str, Callable[..., Any]] = _DIRECT | {
    "true": lambda x: pt.neq(x, 0),
    "logical_and": lambda a, b: pt.neq(a, 0) & pt.neq(b, 0),
    "logical_or": lambda a, b: pt.neq(a, 0) | pt.neq(b, 0),
    "logical_not": lambda a: pt.eq(a, 0),
    "log_expit": lambda x: -pt.softplus(-x),
    "i0e": lambda x: pt.ive(0, abs(x)),
    "i1e": lambda x: pt.sign(x) * pt.ive(1, abs(x)),
}


_SATURATED = 15.0  # Past this, 1 - sigmoid(x) has lost six digits.
_TOO_LARGE = Fault(
    "takes `%` of an integer past 2**53, whose last digits are lost", "Keep it smaller", is_slip=True
)


class Unsupported(Exception):
    """Names the operation that cannot be lowered."""


def by_class(table: Mapping[type, Any], op: Any) -> Any:
    """The entry for the class of `op`, or for its nearest base that has one, or None."""
    return next((table[base] for base in type(op).__mro__ if base in table), None)


def log_add_exp(a: Expr, b: Expr) -> Expr:
    top = apply("maximum", a, b)
    return top + where(abs(top) < np.inf, apply("log1p", exp(-abs(a - b))), 0)


def _tanh(x: Expr) -> Expr:
    grown = apply("expm1", 2 * at_most(x, 20))
    return grown / (grown + 2)


def _variadic(op: str, empty: float) -> Callable[..., Expr]:
    return lambda *operands: fold(op, operands, empty)


def _sigmoid(x: Expr) -> Expr:
    """A constant near 1 is left unevaluated, so that its complement can still be taken exactly."""
    return Expr("expit", (x,)) if x.op == "constant" and _SATURATED < x.value < np.inf else apply("expit", x)


def _is_flag(x: Expr) -> bool:
    """Whether the value is, by its form, 0 or 1."""
    if x.op in ("where", "multiply"):
        return all(map(_is_flag, x.args[-2:]))
    return x.op in BOOLEAN or (x.op == "constant" and (x.value in (0, 1) or isinstance(x.value, Invalid)))


def _bitwise(on_integers: Callable[[int, int], int], on_flags: Callable[..., Expr]) -> Callable[..., Expr]:
    def function(*operands: Expr) -> Expr:
        if all(map(_is_flag, operands)):
            return on_flags(*operands)
        if all(x.op == "constant" for x in operands):
            return as_expr(reduce(on_integers, (int(x.value) for x in operands)))
        raise Unsupported("`&`, `|` or `^` on the bits of an integer")

    return function


_ON_FLOATS: dict[type, Callable[..., Expr]] = {
    **{type(op.scalar_op): partial(apply, name) for name, op in _DIRECT.items()},
    I0e: partial(apply, "i0e"),
    I1e: partial(apply, "i1e"),
    ps.Add: _variadic("add", 0),
    ps.Mul: _variadic("multiply", 1),
    ps.GT: lambda a, b: a > b,
    ps.GE: lambda a, b: a >= b,
    ps.NEQ: lambda a, b: ~equal(a, b),
    ps.Identity: lambda x: x,
    ps.Second: lambda _, x: x,
    ps.Sqr: lambda x: x * x,
    ps.Reciprocal: lambda x: 1 / x,
    ps.Sign: lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    ps.Clip: lambda x, low, high: where(x < low, low, at_most(x, high)),
    ps.IsNan: lambda x: ~equal(x, x),
    ps.IsInf: lambda x: equal(abs(x), np.inf),
    ps.RoundHalfAwayFromZero: lambda x: apply("trunc", x + where(x < 0, -0.5, 0.5)),
    ps.Exp2: lambda x: exp(math.log(2) * x),
    ps.Log2: lambda x: log(x) / math.log(2),
    ps.Log10: lambda x: log(x) / math.log(10),
    ps.Sigmoid: _sigmoid,
    ps.Tanh: _tanh,
    ps.Softplus: lambda x: -apply("log_expit", -x),
    ps.Log1mexp: lambda x: where(x < -0.7, apply("log1p", -exp(x)), log(-apply("expm1", at_least(x, -1)))),
}
_ON_BOOLEANS: dict[type, Callable[..., Expr]] = {
    ps.AND: _variadic("logical_and", 1),
    ps.OR: _variadic("logical_or", 0),
    ps.XOR: lambda *flags: reduce(lambda a, b: ~equal(a, b), flags),
    ps.Invert: lambda a: ~a,
}
# Integers are held as floats, which are exact up to 2**53.
_ON_INTEGERS: dict[type, Callable[..., Expr]] = {
    ps.AND: _bitwise(operator.and_, _ON_BOOLEANS[ps.AND]),
    ps.OR: _bitwise(operator.or_, _ON_BOOLEANS[ps.OR]),
    ps.XOR: _bitwise(operator.xor, _ON_BOOLEANS[ps.XOR]),
    ps.Invert: lambda a: -1 - a,
    ps.Pow: lambda a, b: apply("power", a, b) if b.op == "constant" else apply("rint", apply("power", a, b)),
    ps.Mod: lambda a, b: apply("remainder", checked(abs(a) <= 2.0**53, a, _TOO_LARGE), b),
}


def scalar_function(scalar_op: Any, inputs: list[Any], output: Any) -> Callable[..., Expr] | None:
    """What a scalar Op does to expressions, if that is known. Every value is held as a float."""
    if isinstance(scalar_op, ps.Cast):
        if output.dtype == "bool":
            return truth
        truncates = "int" in output.dtype and "float" in inputs[0].dtype
        return partial(apply, "trunc") if truncates else _ON_FLOATS[ps.Identity]
    own = _ON_BOOLEANS if output.dtype == "bool" else _ON_INTEGERS if "int" in output.dtype else {}
    return by_class(_ON_FLOATS | own, scalar_op)
