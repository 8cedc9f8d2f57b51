"""PyTensor's elementwise operations as expressions, and expressions as PyTensor's operations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmc_smc.symbolic.expr import Expr, apply, at_least, at_most, equal, exp, fold, log, truth, where

_RENAMED = {
    **{"subtract": "sub", "multiply": "mul", "divide": "true_div", "negative": "neg", "absolute": "abs"},
    **{"power": "pow", "expit": "sigmoid", "rint": "round_half_to_even", "where": "switch"},
    **{"less": "lt", "less_equal": "le", "equal": "eq"},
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


def log_add_exp(a: Expr, b: Expr) -> Expr:
    top = apply("maximum", a, b)
    return top + where(abs(top) < np.inf, apply("log1p", exp(-abs(a - b))), 0)


def _tanh(x: Expr) -> Expr:
    grown = apply("expm1", 2 * at_most(x, 20))
    return grown / (grown + 2)


def _variadic(op: str, empty: float) -> Callable[..., Expr]:
    return lambda *operands: fold(op, operands, empty)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    return apply("floor", a / b)


# By the class name of PyTensor's scalar Op.
_BY_NAME: dict[str, Callable[..., Expr]] = {
    **{type(op.scalar_op).__name__: partial(apply, name) for name, op in _DIRECT.items()},
    "I0e": partial(apply, "i0e"),
    "I1e": partial(apply, "i1e"),
    "Add": _variadic("add", 0),
    "Mul": _variadic("multiply", 1),
    "GT": lambda a, b: a > b,
    "GE": lambda a, b: a >= b,
    "NEQ": lambda a, b: ~equal(a, b),
    "Identity": lambda x: x,
    "Second": lambda _, x: x,
    "Sqr": lambda x: x * x,
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "Clip": lambda x, low, high: where(x < low, low, at_most(x, high)),
    "IsNan": lambda x: ~equal(x, x),
    "IsInf": lambda x: equal(abs(x), np.inf),
    "IntDiv": _floor_divide,
    "Mod": lambda a, b: a - b * _floor_divide(a, b),
    "RoundHalfAwayFromZero": lambda x: apply("trunc", x + where(x < 0, -0.5, 0.5)),
    "Exp2": lambda x: exp(math.log(2) * x),
    "Log2": lambda x: log(x) / math.log(2),
    "Log10": lambda x: log(x) / math.log(10),
    "Deg2Rad": lambda x: x * (math.pi / 180),
    "Rad2Deg": lambda x: x * (180 / math.pi),
    "Tanh": _tanh,
    "Softplus": lambda x: -apply("log_expit", -x),
    "Log1mexp": lambda x: where(x < -0.7, apply("log1p", -exp(x)), log(-apply("expm1", at_least(x, -1)))),
}
_LOGICAL: dict[str, Callable[..., Expr]] = {
    "AND": _variadic("logical_and", 1),
    "OR": _variadic("logical_or", 0),
    "XOR": lambda a, b: ~equal(a, b),
    "Invert": lambda a: ~a,
}


def scalar_function(scalar_op: Any, inputs: list[Any], output: Any) -> Callable[..., Expr] | None:
    """What a scalar Op does to expressions, if that is known. Every value is held as a float."""
    name = type(scalar_op).__name__
    if name == "Cast":
        if output.dtype == "bool":
            return truth
        truncates = "int" in output.dtype and "float" in inputs[0].dtype
        return partial(apply, "trunc") if truncates else _BY_NAME["Identity"]
    if name in _LOGICAL:
        # On wider integers these act on bits. Conditions in log densities are bool or int8.
        return _LOGICAL[name] if output.dtype in ("bool", "int8") else None
    if name == "Add" and output.dtype == "bool":
        return _LOGICAL["OR"]
    return _BY_NAME.get(name)
