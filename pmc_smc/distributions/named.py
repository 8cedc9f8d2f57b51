"""The named models. Each is `StateSpace` with its functions filled in, and takes the same keywords."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pmc_smc.compiler.graphs import Functions, shape_of
from pmc_smc.distributions.state_space import StateSpace

type Definition = tuple[Functions, dict[str, Any]]


def _argument(name: str, value: Any, low: float = -np.inf, high: float = np.inf, most_axes: int = 1) -> Any:
    """An argument as a tensor. A constant must be finite and within its bounds."""
    if not isinstance(value, Variable):
        try:
            value = np.asarray(value, dtype=float)
        except (TypeError, ValueError):
            value = pt.as_tensor(value) if isinstance(value, list | tuple) else np.array(np.nan)
    if isinstance(value, np.ndarray):
        if not np.all(np.isfinite(value) & (low <= value) & (value <= high)):
            raise ValueError(
                f"`{name}` is {value}. Give a model variable, or finite numbers in [{low}, {high}]."
            )
        value = pt.constant(value)
    if value.ndim > most_axes:
        raise ValueError(f"`{name}` has shape {shape_of(value)}. Give it at most {most_axes} axes.")
    return value


class LGSS(StateSpace):
    """LGSS(name, phi, sigma_v, sigma_e, x0=0.0): x_t ~ N(phi x_{t-1}, sigma_v), y_t ~ N(x_t, sigma_e).

    The scales are standard deviations. `x0` may be a distribution. The default filter is "adapted".
    """

    default_filter = "adapted"

    @classmethod
    def _define(cls, phi: Any, sigma_v: Any, sigma_e: Any, x0: Any = 0.0, **guides: Any) -> Definition:  # type: ignore[override]
        phi, sigma_v, sigma_e = (
            _argument("phi", phi),
            _argument("sigma_v", sigma_v, 0),
            _argument("sigma_e", sigma_e, 0),
        )
        functions = Functions(
            _argument("x0", x0),
            lambda x: pm.Normal.dist(phi * x, sigma_v),
            lambda x: pm.Normal.dist(x, sigma_e),
            **guides,
        )
        return functions, {"scalars": {"phi": phi, "sigma_v": sigma_v, "sigma_e": sigma_e}}


class LocalLevel(StateSpace):
    """LocalLevel(name, sigma_v, sigma_e, x0): a random walk observed with noise. `x0` may be a distribution."""

    @classmethod
    def _define(cls, sigma_v: Any, sigma_e: Any, x0: Any, **guides: Any) -> Definition:  # type: ignore[override]
        return LGSS._define(1.0, sigma_v, sigma_e, x0, **guides)


class StochasticVolatility(StateSpace):
    """StochasticVolatility(name, mu, phi, sigma): y_t ~ N(0, exp(x_t / 2)), for a stationary AR(1) x.

    x_t ~ N(mu + phi (x_{t-1} - mu), sigma), and x_0 follows the stationary distribution.
    """

    @classmethod
    def _define(cls, mu: Any, phi: Any, sigma: Any, **guides: Any) -> Definition:  # type: ignore[override]
        below_one = np.nextafter(1, 0)
        mu, phi, sigma = (
            _argument("mu", mu),
            _argument("phi", phi, -below_one, below_one),
            _argument("sigma", sigma, 0),
        )
        functions = Functions(
            pm.Normal.dist(mu, sigma / pt.sqrt(1 - phi**2)),
            lambda x: pm.Normal.dist(mu + phi * (x - mu), sigma),
            lambda x: pm.Normal.dist(0, pt.exp(x / 2)),
            **guides,
        )
        return functions, {"scalars": {"mu": mu, "phi": phi, "sigma": sigma}}


class LinearGaussian(StateSpace):
    """LinearGaussian(name, A, Q, C, R, m0, P0): x_t ~ N(A x_{t-1}, Q), y_t ~ N(C x_t, R), x_0 ~ N(m0, P0).

    Q, R and P0 are covariances, and Q and P0 may be singular. A, Q, C and R may have time as a first
    axis. The default filter is "exact".
    """

    default_filter = "exact"

    @classmethod
    def _define(cls, A: Any, Q: Any, C: Any, R: Any, m0: Any, P0: Any, **guides: Any) -> Definition:  # type: ignore[override]
        given = {"A": A, "Q": Q, "C": C, "R": R, "P0": P0}
        matrices = {
            key: pt.atleast_2d(_argument(key, v, most_axes=2 + (key != "P0"))) for key, v in given.items()
        }
        n, p = shape_of(matrices["A"])[-1], shape_of(matrices["C"])[-2]
        m0 = _argument("m0", m0)
        m0 = m0 if m0.ndim else pt.full(n, m0)
        expected = {"A": (n, n), "Q": (n, n), "C": (p, n), "R": (p, p), "P0": (n, n), "m0": (n,)}
        for key, value in (matrices | {"m0": m0}).items():
            if shape_of(value)[-2:] != expected[key]:
                raise ValueError(
                    f"`{key}` has shape {shape_of(value)}. With {n} states and {p} observed series, give it "
                    f"shape {expected[key]}."
                )
        varying = {key: matrix for key, matrix in matrices.items() if matrix.ndim == 3}

        def normal(slope: str, covariance: str) -> Callable[..., Any]:
            return lambda x, **now: pm.MvNormal.dist(
                now.get(slope, matrices[slope]) @ x,
                cov=now.get(covariance, matrices[covariance]),
                shape=expected[slope][:1],
            )

        functions = Functions(
            pm.MvNormal.dist(m0, cov=matrices["P0"]), normal("A", "Q"), normal("C", "R"), **guides
        )
        return functions, {"held": [m0, *matrices.values()], "covariates": varying}


class HiddenMarkov(StateSpace):
    """HiddenMarkov(name, P, observation, initial=None): a state in 0..K-1 that moves by the rows of P.

    `observation(k)` gives the distribution in state k. `initial` holds the probabilities of x_0, and is
    the stationary distribution by default. P may have time as a first axis. The default filter is "exact".
    """

    default_filter = "exact"

    @classmethod
    def _define(
        cls, P: Any, observation: Callable[..., Any], initial: Any = None, **guides: Any
    ) -> Definition:  # type: ignore[override]
        P = _argument("P", P, 0, 1, most_axes=3)
        shape = shape_of(P)
        if P.ndim < 2 or shape[-1] != shape[-2]:
            raise ValueError(f"`P` has shape {shape}. Give a square matrix with a row for each state.")
        if initial is None:
            first = P if P.ndim == 2 else P[0]
            initial = pt.maximum(pt.linalg.solve(np.eye(shape[-1]) - first.T + 1, np.ones(shape[-1])), 0)
        initial = _argument("initial", initial, 0, 1)
        if shape_of(initial) != shape[-1:]:
            raise ValueError(
                f"`initial` has shape {shape_of(initial)}. Give one probability for each of {shape[-1]} states."
            )
        for name, value in (("P", P), ("initial", initial)):
            if hasattr(value, "data") and not np.allclose(value.data.sum(axis=-1), 1, rtol=0, atol=1e-5):
                raise ValueError(f"`{name}` has sums {value.data.sum(axis=-1)}. Make each row sum to 1.")
        functions = Functions(
            pm.Categorical.dist(initial), lambda k, P=P: pm.Categorical.dist(P[k]), observation, **guides
        )
        return functions, {"held": [P, initial], "covariates": {"P": P} if P.ndim == 3 else {}}
