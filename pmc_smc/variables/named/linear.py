"""`LinearGaussian`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.variable import TensorConstant

from pmc_smc.data.covariates import Shared
from pmc_smc.model.graphs import Functions, as_tensor, evaluate_once, shape_of
from pmc_smc.model.whole_matrices import Matrices
from pmc_smc.variables.named.arguments import indexed, read_argument, whole_row
from pmc_smc.variables.request import Definition
from pmc_smc.variables.state_space import StateSpace

_ROUNDING = 1e-10
# Past so many states or components, to write out each entry as an expression takes too long.
_MOST_WRITTEN_OUT = 50


class LinearGaussian(StateSpace):
    """LinearGaussian(name, A, Q, C, R, m0, P0, c=0, d=0): x_t ~ N(A x_{t-1} + c, Q), y_t ~ N(C x_t + d, R).

    x_0 ~ N(m0, P0). Q, R and P0 are covariances, and may be singular; R only under the default filter,
    "exact". A, Q, C, R and the intercepts c and d may have time as a first axis. An infinite variance in P0
    gives that state an exact diffuse start, and `P0=np.inf` gives one to all.
    """

    default_filter = "exact"

    @staticmethod
    def _define(A: Any, Q: Any, C: Any, R: Any, m0: Any, P0: Any, c: Any = 0.0, d: Any = 0.0) -> Definition:
        given = {
            "A": _matrix("A", A),
            "Q": _covariance("Q", Q),
            "C": _matrix("C", C),
            "R": _covariance("R", R),
        }
        n, p = shape_of(given["A"])[-1], shape_of(given["C"])[-2]
        m0 = read_argument("m0", m0)
        P0, is_flat = _without_infinities(P0, n)
        given |= {"m0": m0 if m0.ndim else pt.full(n, m0), "P0": _covariance("P0", P0, most_axes=2)}
        expected = {"A": (n, n), "Q": (n, n), "C": (p, n), "R": (p, p), "m0": (n,), "P0": (n, n)}
        for name, value in given.items():
            if shape_of(value)[-2:] != expected[name]:
                raise ValueError(
                    f"`{name}` has shape {shape_of(value)}. With {n} states and {p} observed series, give it "
                    f"shape {expected[name]}."
                )
        varying: dict[str, Any] = {name: Shared(value) for name, value in given.items() if value.ndim == 3}
        for name, raw, size in (("c", c, n), ("d", d, p)):
            value = read_argument(name, raw, most_axes=3)
            given[name], expected[name] = value, (size,)
            if shape_of(value) in ((), (size,)):
                continue
            if size > 1 and shape_of(value)[-1] != size:
                raise ValueError(
                    f"`{name}` has shape {shape_of(value)}. Give a number, ({size},) or (time, {size})."
                )
            rows = raw if isinstance(value, Constant) else value  # Its labels are matched to the data's.
            varying[name] = Shared(rows) if value.ndim == 2 and shape_of(value)[1] == size else rows

        def normal(slope: str, intercept: str, covariance: str) -> Callable[..., Variable]:
            def distribution(x: Variable, **offered: Variable) -> Variable:
                now = given | {name: whole_row(name, offered[name], expected[name]) for name in varying}
                mean = now[slope] @ x + now[intercept]
                return pm.MvNormal.dist(mean, cov=now[covariance], shape=expected[slope][:1])

            return distribution

        start = _start(given["m0"], given["P0"], is_flat)
        functions, matrices = Functions(start, normal("A", "c", "Q"), normal("C", "d", "R")), None
        if max(n, p) > _MOST_WRITTEN_OUT:
            whole = given | {"P0": given["P0"] + np.diag(np.where(is_flat, np.inf, 0))}
            whole |= {name: pt.full(expected[name], whole[name]) for name in "cd" if not whole[name].ndim}
            matrices = Matrices(whole, set(varying), is_flat)
        return Definition(functions, given, covariates=varying, matrices=matrices)


def _without_infinities(given: Any, n: int) -> tuple[Any, np.ndarray]:
    """P0 with zeros in the rows and columns of its infinite variances, and which states have those."""
    try:
        P0 = as_tensor(given)
    except TypeError, ValueError, NotImplementedError:
        return given, np.zeros(n, bool)  # It is refused as any other argument is.
    draws = [
        v
        for v in ancestors([P0])
        if v.owner and isinstance(v.owner.op, RNGConsumerOp) and hasattr(v, "dtype")
    ]
    numbers = (v.data for v in ancestors([P0], blockers=draws) if isinstance(v, TensorConstant))
    if not any(np.isposinf(array).any() for array in numbers):
        return given, np.zeros(n, bool)
    if shape_of(P0) not in ((), (n, n)) and (shape_of(P0), n) != ((1,), 1):
        raise ValueError(
            f"`P0` has shape {shape_of(P0)}. Give it shape {(n, n)}, as np.diag(variances) does."
        )
    # An infinity that outlives NaN in every model variable does not depend on them.
    unknown = {v: pt.full(shape_of(v), np.nan if "float" in v.dtype else 0, v.dtype) for v in draws}
    with np.errstate(all="ignore"):
        values = evaluate_once(graph_replace(P0, unknown, strict=False) if draws else P0)
    if not (is_flat := np.isposinf(np.broadcast_to(values, (n, n)).diagonal())).any():
        return given, is_flat
    cleared = is_flat | is_flat[:, None]
    return np.where(cleared, 0.0, P0.data) if isinstance(P0, Constant) else pt.where(
        cleared, 0.0, P0
    ), is_flat


def _start(mean: Variable, cov: Variable, is_flat: np.ndarray) -> Variable:
    if not is_flat.any():
        return pm.MvNormal.dist(mean, cov=cov)
    flat, proper = pm.Flat.dist(shape=int(is_flat.sum())), np.flatnonzero(~is_flat)
    if not len(proper):
        return flat
    rest = pm.MvNormal.dist(indexed(mean, proper), cov=indexed(cov, np.ix_(proper, proper)))
    return pt.concatenate([rest, flat])[np.argsort(np.argsort(is_flat, kind="stable"))]


def _matrix(name: str, given: Any, most_axes: int = 3) -> Variable:
    value = read_argument(name, given, most_axes=most_axes)
    return pt.constant(np.atleast_2d(value.data)) if isinstance(value, Constant) else pt.atleast_2d(value)


def _covariance(name: str, given: Any, most_axes: int = 3) -> Variable:
    value = _matrix(name, given, most_axes)
    if isinstance(value, Constant) and value.data.shape[-1] == value.data.shape[-2]:
        slack = _ROUNDING * np.abs(value.data).max()
        if np.abs(value.data - value.data.mT).max() > slack:
            raise ValueError(
                f"`{name}` is not symmetric. Give a covariance: for a factor L, that is L @ L.T."
            )
        if (lowest := np.linalg.eigvalsh(value.data).min()) < -slack:
            raise ValueError(
                f"`{name}` is not positive semi-definite: an eigenvalue is {lowest:.3g}. Give a covariance."
            )
    return value
