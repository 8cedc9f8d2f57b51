"""The named models. Each is `StateSpace` with its functions filled in, and takes the same keywords."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pmc_smc.model.draws import SUM_TOLERANCE
from pmc_smc.model.graphs import Functions, as_tensor, shape_of
from pmc_smc.variables.build import Built
from pmc_smc.variables.request import Definition
from pmc_smc.variables.state_space import StateSpace
from pmc_smc.variables.stationary import stationary

_ROUNDING = 1e-10


class LGSS(StateSpace):
    """LGSS(name, phi, sigma_v, sigma_e, x0=0.0): x_t ~ N(phi x_{t-1}, sigma_v), y_t ~ N(x_t, sigma_e).

    The scales are standard deviations. `x0` may be a distribution. The default filter is "adapted".
    """

    default_filter = "adapted"

    @staticmethod
    def _define(phi: Any, sigma_v: Any, sigma_e: Any, x0: Any = 0.0) -> Definition:
        phi = _argument("phi", phi)
        sigma_v, sigma_e = _argument("sigma_v", sigma_v, low=0), _argument("sigma_e", sigma_e, low=0)
        functions = Functions(
            initial=_argument("x0", x0),
            transition=lambda x: pm.Normal.dist(phi * x, sigma_v),
            observation=lambda x: pm.Normal.dist(x, sigma_e),
        )
        return Definition(functions, {"phi": phi, "sigma_v": sigma_v, "sigma_e": sigma_e}, scalar=True)


class LocalLevel(StateSpace):
    """LocalLevel(name, sigma_v, sigma_e, x0): a random walk seen with noise. `x0` may be a distribution."""

    @staticmethod
    def _define(sigma_v: Any, sigma_e: Any, x0: Any) -> Definition:
        return LGSS._define(1.0, sigma_v, sigma_e, x0)


class StochasticVolatility(StateSpace):
    """StochasticVolatility(name, mu, phi, sigma): y_t ~ N(0, exp(x_t / 2)), for a stationary AR(1) x.

    x_t ~ N(mu + phi (x_{t-1} - mu), sigma), and x_0 follows the stationary distribution.
    """

    @staticmethod
    def _define(mu: Any, phi: Any, sigma: Any) -> Definition:
        below_one = np.nextafter(1, 0)
        mu, sigma = _argument("mu", mu), _argument("sigma", sigma, low=0)
        phi = _argument("phi", phi, low=-below_one, high=below_one)
        functions = Functions(
            initial=pm.Normal.dist(mu, sigma / pt.sqrt(1 - phi**2)),
            transition=lambda x: pm.Normal.dist(mu + phi * (x - mu), sigma),
            observation=lambda x: pm.Normal.dist(0, pt.exp(x / 2)),
        )
        return Definition(functions, {"mu": mu, "phi": phi, "sigma": sigma}, scalar=True)


class LinearGaussian(StateSpace):
    """LinearGaussian(name, A, Q, C, R, m0, P0, c=0, d=0): x_t ~ N(A x_{t-1} + c, Q), y_t ~ N(C x_t + d, R).

    x_0 ~ N(m0, P0). Q, R and P0 are covariances, and may be singular; R only under the default filter,
    "exact". A, Q, C, R and the intercepts c and d may have time as a first axis.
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
        m0 = _argument("m0", m0)
        given |= {"m0": m0 if m0.ndim else pt.full(n, m0), "P0": _covariance("P0", P0, most_axes=2)}
        expected = {"A": (n, n), "Q": (n, n), "C": (p, n), "R": (p, p), "m0": (n,), "P0": (n, n)}
        for name, value in given.items():
            if shape_of(value)[-2:] != expected[name]:
                raise ValueError(
                    f"`{name}` has shape {shape_of(value)}. With {n} states and {p} observed series, give it "
                    f"shape {expected[name]}."
                )
        varying = {name: value for name, value in given.items() if value.ndim == 3}
        for name, raw, size in (("c", c, n), ("d", d, p)):
            value = _argument(name, raw, most_axes=3)
            given[name], expected[name] = value, (size,)
            if shape_of(value) in ((), (size,)):
                continue
            if size > 1 and shape_of(value)[-1] != size:
                raise ValueError(
                    f"`{name}` has shape {shape_of(value)}. Give a number, ({size},) or (time, {size})."
                )
            varying[name] = raw if isinstance(value, Constant) else value  # Labels are matched to the data's.

        def normal(slope: str, intercept: str, covariance: str) -> Callable[..., Variable]:
            def distribution(x: Variable, **offered: Variable) -> Variable:
                now = given | {name: _whole(name, offered[name], expected[name]) for name in varying}
                mean = now[slope] @ x + now[intercept]
                return pm.MvNormal.dist(mean, cov=now[covariance], shape=expected[slope][:1])

            return distribution

        start = pm.MvNormal.dist(given["m0"], cov=given["P0"])
        return Definition(
            Functions(start, normal("A", "c", "Q"), normal("C", "d", "R")), given, covariates=varying
        )


class HiddenMarkov(StateSpace):
    """HiddenMarkov(name, P, observation, initial=None): a state in 0..K-1 that moves by the rows of P.

    `observation(k)` gives the distribution in state k. `initial` holds the probabilities of x_0, and is
    the stationary distribution by default. In a panel it may have a row for each series. P may have time or
    the series as a first axis, or both, as (series or 1, time or 1, K, K). The default filter is "exact".
    """

    default_filter = "exact"

    @classmethod
    def _build(cls, name: str, *args: Any, shape: Any = None, **kwargs: Any) -> Built:
        """The first of P's three axes is time if it fits the rows, and otherwise the series."""
        given = dict(zip(("P", "observation", "initial"), args, strict=False)) | kwargs
        if len(given) < len(args) + len(kwargs) or "P" not in given:
            return super()._build(name, *args, shape=shape, **kwargs)  # It names what is wrong with the call.
        P = _argument("P", given["P"], low=0, high=1, most_axes=4)

        def built_with(P: Variable) -> Built:
            start = (
                ()
                if given.get("initial") is None
                else shape_of(_argument("initial", given["initial"], most_axes=2))
            )
            counts = {"P": shape_of(P)[0] if P.ndim == 4 else 1, "initial": start[0] if start[1:] else 1}
            has_size = shape or any(given.get(key) is not None for key in ("observed", "size"))
            size = {} if has_size or max(counts.values()) == 1 else {"size": max(counts.values())}
            built = super(HiddenMarkov, cls)._build(name, shape=shape, **given | size | {"P": P})
            for argument, count in counts.items():
                if count not in (1, built.n_series):
                    raise ValueError(
                        f"`{argument}` is given for {count} series, but {name} has {built.n_series}. "
                        "Give it once, or once for each series."
                    )
            return built

        if P.ndim != 3:
            return built_with(P)
        try:
            built = built_with(P)
        except ValueError as over_time:
            try:
                return built_with(_indexed(P, np.s_[:, None]))
            except ValueError as by_series:
                raise ValueError(" ".join(dict.fromkeys(map(str, (over_time, by_series))))) from None
        if built.n_series == built.n_rows > 1:
            raise ValueError(
                f"`P` holds {built.n_rows} matrices, and {name} has as many series as rows. "
                "Give P[:, None] for one a series, or P[None] for one a row."
            )
        return built

    @staticmethod
    def _define(P: Any, observation: Callable[..., Any], initial: Any = None) -> Definition:
        P = _argument("P", P, low=0, high=1, most_axes=4)
        if P.ndim < 2 or shape_of(P)[-1] != shape_of(P)[-2]:
            raise ValueError(f"`P` has shape {shape_of(P)}. Give a square matrix with a row for each state.")
        _require_unit_sums("P", P)
        n_states, is_own = shape_of(P)[-1], P.ndim == 4 and shape_of(P)[0] > 1
        if P.ndim == 4:
            P = _indexed(P, (np.s_[:] if is_own else 0, np.s_[:] if shape_of(P)[1] > 1 else 0))
        varying = {"P": P} if P.ndim == 3 + is_own else {}
        first = _indexed(P, (np.s_[:],) * is_own + (0,)) if varying else P
        initial = _stationary(first) if initial is None else _argument("initial", initial, 0, 1, most_axes=2)
        initial = _indexed(initial, 0) if shape_of(initial)[:-1] == (1,) else initial
        if shape_of(initial)[-1:] != (n_states,):
            raise ValueError(
                f"`initial` has shape {shape_of(initial)}. Give {n_states} probabilities, one a state."
            )
        _require_unit_sums("initial", initial)

        def start(series: Variable) -> Variable:
            return pm.Categorical.dist(initial[series] if initial.ndim == 2 else initial)

        def move(k: Variable, series: Variable, **offered: Variable) -> Variable:
            if varying:
                return pm.Categorical.dist(_whole("P", offered["P"], (n_states, n_states))[k])
            return pm.Categorical.dist((P[series] if is_own else P)[k])

        return Definition(
            Functions(start, move, observation), {"P": P, "initial": initial}, covariates=varying
        )


def _whole(name: str, row: Variable, shape: tuple[int, ...]) -> Variable:
    """One time's value of an argument, unless one of its own axes was taken for the panel's."""
    if shape_of(row) != shape and (row.ndim or shape != (1,)):
        raise ValueError(
            f"`{name}` gives shape {shape_of(row)} at each time, not {shape}. "
            "If its axes fit the panel in two ways, give it the axes (series, time) in front."
        )
    return row


def _stationary(P: Variable) -> Variable:
    """Of one matrix, or of each series' own."""
    n_states = shape_of(P)[-1]
    if P.ndim == 2:
        return stationary(P, n_states)
    for matrix in np.unique(P.data, axis=0) if isinstance(P, Constant) else ():
        stationary(pt.constant(matrix), n_states)  # Refuses one that has several.
    return pt.vectorize(lambda matrix: stationary(matrix, n_states), "(k,k)->(k)")(P)


def _indexed(value: Variable, index: Any) -> Variable:
    """A constant stays one, so that it can be checked, and its zeros compiled in."""
    return pt.constant(value.data[index]) if isinstance(value, Constant) else value[index]


def _argument(
    name: str, given: Any, low: float = -np.inf, high: float = np.inf, most_axes: int = 1
) -> Variable:
    """An argument as a tensor. A constant must be finite and within its bounds."""
    bounds = f" from {low} to {high}" if low > -np.inf else ""
    problem = ValueError(f"`{name}` is {given!r}. Give a model variable, or finite numbers{bounds}.")
    try:
        value = as_tensor(given)
    except TypeError, ValueError, NotImplementedError:
        raise problem from None
    if isinstance(value, Constant):
        value = pt.constant(value.data.astype(float))
        if not np.all(np.isfinite(value.data) & (low <= value.data) & (value.data <= high)):
            raise problem
    if value.ndim > most_axes:
        raise ValueError(f"`{name}` has shape {shape_of(value)}. Give it at most {most_axes} axes.")
    return value


def _matrix(name: str, given: Any, most_axes: int = 3) -> Variable:
    value = _argument(name, given, most_axes=most_axes)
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


def _require_unit_sums(name: str, value: Variable) -> None:
    if isinstance(value, Constant) and np.abs(value.data.sum(axis=-1) - 1).max() > SUM_TOLERANCE:
        raise ValueError(f"`{name}` has sums {value.data.sum(axis=-1)}. Make each row sum to 1.")
