"""Distributions at the edge of their parameters, where all the mass is at one point.

A population that has died out gives a size, shape or scale of zero, and often 0 / 0 beside it. PyMC's
densities refuse those. Here each is its limit, a point mass, so that such particles keep their weight.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
import pytensor.tensor.random.basic as laws
from pymc.distributions.continuous import MoyalRV, SkewNormalRV, TruncatedNormalRV
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors

from pmc_smc.model.lowering.scalar_ops import by_class
from pmc_smc.model.parameters import rebuilt
from pmc_smc.model.pymc_hooks import LOGCCDF, LOGCDF, LOGP
from pmc_smc.symbolic.expr import ONE, ZERO, Expr, Source, at_least, at_most, equal, every, exp, where

type PointMass = tuple[Expr, Any]
"""Whether all the mass is at one point, and that point."""


def gamma_limit(shape: Expr, scale: Expr) -> PointMass:
    """A shape of zero; or no spread, which PyMC writes as (mu^2 / v) sign(sigma) and 1 / (mu / v)."""
    if (shape.op, scale.op) == ("multiply", "divide") and scale.args[0] is ONE:
        squares, rate = shape.args[0], scale.args[1]
        if squares.op == rate.op == "divide" and squares.args[1] is rate.args[1]:
            mean, variance = rate.args
            return equal(mean, 0) | (equal(variance, 0) & (mean > 0)), mean
    return equal(shape, 0), ZERO


def beta_limit(a: Expr, b: Expr) -> PointMass:
    """A mean of 0 or 1, or no spread, where PyMC has written a = mu k and b = (1 - mu) k."""
    if a.op == b.op == "multiply" and a.args[1] is b.args[1] and b.args[0] is 1 - a.args[0]:
        mean, concentration = a.args
        is_sharp = equal(concentration, np.inf) & (mean > 0) & (mean < 1)
        return equal(mean, 0) | equal(mean, 1) | is_sharp, mean
    return ZERO, ZERO


def truncated_normal_limit(mean: Expr, scale: Expr, lower: Expr, upper: Expr) -> PointMass:
    return equal(scale, 0) & (lower <= upper), at_most(at_least(mean, lower), upper)


def _either(first: PointMass, second: PointMass) -> PointMass:
    return first[0] | second[0], where(first[0], first[1], second[1])


def _beta(a: Expr, b: Expr) -> PointMass:
    return _either(beta_limit(a, b), ((equal(a, 0) & (b > 0)) | (equal(b, 0) & (a > 0)), where(a > 0, 1, 0)))


def _beta_binomial(n: Expr, a: Expr, b: Expr) -> PointMass:
    is_fixed, share = _beta(a, b)
    return _either((equal(n, 0), ZERO), (is_fixed & (equal(share, 0) | equal(share, 1)), n * share))


def _at_location(location: Expr, scale: Expr, *_: Expr) -> PointMass:
    return equal(scale, 0), location


def _at_zero(size: Expr, *_: Any) -> PointMass:
    return equal(size, 0), ZERO


# Poisson's density is missing because PyMC's own allows a rate of zero.
_POINT_MASSES: dict[type, Callable[..., PointMass]] = {
    **dict.fromkeys((laws.NormalRV, laws.HalfNormalRV, laws.LaplaceRV, laws.LogisticRV), _at_location),
    **dict.fromkeys((laws.CauchyRV, laws.GumbelRV, MoyalRV, SkewNormalRV), _at_location),
    **dict.fromkeys((laws.BinomialRV, laws.NegBinomialRV, laws.MultinomialRV, laws.ExponentialRV), _at_zero),
    laws.StudentTRV: lambda degrees, mean, scale: _at_location(mean, scale),
    laws.LogNormalRV: lambda mean, scale: (equal(scale, 0), exp(mean)),
    laws.UniformRV: lambda low, high: (equal(low, high), low),
    laws.GammaRV: lambda shape, scale: _either(gamma_limit(shape, scale), _at_zero(scale)),
    laws.InvGammaRV: lambda shape, scale: _at_zero(scale),
    laws.BetaRV: _beta,
    laws.BetaBinomialRV: _beta_binomial,
    TruncatedNormalRV: truncated_normal_limit,
}
# For each of PyMC's log probabilities, whether a value has all of a point's mass.
_CERTAIN: dict[Any, Callable[[Any, Expr], Expr]] = {
    LOGP: lambda value, point: every(equal(entry, point) for entry in np.ravel(value)),
    LOGCDF: lambda value, point: value >= point,
    LOGCCDF: lambda value, point: value < point,
}


class OrItsLimit(Op):
    """(PyMC's log probability, value, *parameters) -> that, or a point mass's. It is only ever lowered."""

    def __init__(self, law: Op, kind: Any) -> None:
        self.law, self.kind = law, kind

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [inputs[0].type()])

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        raise NotImplementedError

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def point_mass(self, *parameters: Any) -> PointMass:
        """An edge that model variables alone decide has no prior mass, and is left as PyMC has it."""
        is_fixed, point = by_class(_POINT_MASSES, self.law)(*parameters)
        return ZERO if is_fixed.sources == {Source.PARAMETER} else is_fixed, point

    def combined(self, usual: Expr, value: Any, *parameters: Any) -> Expr:
        is_fixed, point = self.point_mass(*parameters)
        return where(is_fixed, where(_CERTAIN[self.kind](value, point), 0, -np.inf), usual)

    def usual(self, value: Variable, *parameters: Variable) -> Variable:
        """PyMC's own log probability."""
        return _usual(
            self.law, self.kind, value, *self.law.make_node(pt.random.rng(), None, *parameters).inputs
        )


def _usual(law: Op, kind: Any, value: Variable, *inputs: Variable) -> Variable:
    return kind(law, (value,) if kind is LOGP else value, *inputs)


@functools.cache
def _limited(law_class: type) -> type:
    """A subclass whose log probabilities PyMC finds wherever it is nested: in mixtures, say."""
    subclass = type(law_class.__name__, (law_class,), {})

    def log_probability(kind: Any, op: Any, value: Any, *inputs: Variable, **_: Any) -> Variable:
        value = pt.as_tensor(value[0] if kind is LOGP else value)
        return OrItsLimit(op.law, kind)(_usual(op.law, kind, value, *inputs), value, *inputs[2:])

    for kind in _CERTAIN:
        kind.register(subclass, functools.partial(log_probability, kind))
    return subclass


def with_limits(distributions: Sequence[Variable], counts_only: bool = False) -> list[Variable]:
    """The same distributions, for `pm.logp` to score with their limits."""
    ops = {}
    for variable in ancestors(distributions):
        law = variable.owner and variable.owner.op
        if by_class(_POINT_MASSES, law) and not (counts_only and "float" in law.dtype):
            ops[law] = limited = copy.copy(law)
            limited.__class__, limited.law = _limited(law.__class__), law
    return rebuilt(distributions, {}, ops)
