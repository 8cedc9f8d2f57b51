"""The named models whose state and observation are scalars."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pmc_smc.model.graphs import Functions
from pmc_smc.variables.build import Built
from pmc_smc.variables.named.arguments import read_argument
from pmc_smc.variables.request import Definition
from pmc_smc.variables.state_space import StateSpace


class LGSS(StateSpace):
    """LGSS(name, phi, sigma_v, sigma_e, x0=0.0): x_t ~ N(phi x_{t-1}, sigma_v), y_t ~ N(x_t, sigma_e).

    The scales are standard deviations. `x0` may be a distribution. The default filter is "adapted", or
    "exact" if `x0` is `pm.Flat.dist()`.
    """

    default_filter = "adapted"

    @classmethod
    def _build(cls, name: str, *args: Any, **kwargs: Any) -> Built:
        x0 = args[3] if args[3:] else kwargs.get("x0")
        if isinstance(x0, Variable) and x0.owner and isinstance(x0.owner.op, pm.Flat.rv_type) and not x0.name:
            kwargs.setdefault("filter", "exact")
        return super()._build(name, *args, **kwargs)

    @staticmethod
    def _define(phi: Any, sigma_v: Any, sigma_e: Any, x0: Any = 0.0) -> Definition:
        phi = read_argument("phi", phi)
        sigma_v, sigma_e = read_argument("sigma_v", sigma_v, low=0), read_argument("sigma_e", sigma_e, low=0)
        functions = Functions(
            initial=read_argument("x0", x0),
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
        mu, sigma = read_argument("mu", mu), read_argument("sigma", sigma, low=0)
        phi = read_argument("phi", phi, low=-below_one, high=below_one)
        functions = Functions(
            initial=pm.Normal.dist(mu, sigma / pt.sqrt(1 - phi**2)),
            transition=lambda x: pm.Normal.dist(mu + phi * (x - mu), sigma),
            observation=lambda x: pm.Normal.dist(0, pt.exp(x / 2)),
        )
        return Definition(functions, {"mu": mu, "phi": phi, "sigma": sigma}, scalar=True)
