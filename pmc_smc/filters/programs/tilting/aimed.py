"""Each kind of draw as a function of one number v, and the proposal nearest to its law times

    psi(v) = exp(b v - a v^2 / 2).

A normal shock stays normal, a gamma changes its shape and rate, and a count is tilted within its family.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from pmc_smc.filters.programs.stand_ins import count_moments
from pmc_smc.filters.programs.tilting.shocks import noise_at, stand_in_for_noise, tilted_count
from pmc_smc.model.lowering.draws import NoiseSupply, standard_gamma
from pmc_smc.symbolic.expr import (
    ONE,
    ZERO,
    Expr,
    Source,
    apply,
    at_most,
    exp,
    finite_or,
    log,
    sqrt,
    where,
)

_NARROWING = 0.5  # The share of psi's curvature that a gamma takes, since its left tail is the lighter.
_LARGEST_SHAPE = 1e8  # Past it, the log gammas in a weight would be rounded too coarsely.


class AimedDraw(ABC):
    steps = 3  # Of Gauss-Newton.
    mean: Expr  # Of v.
    variance: Expr

    def value(self, v: Expr) -> Expr:
        return v

    def peak(self, a: Expr, b: Expr) -> Expr:
        """The likeliest v under psi."""
        return (self.mean + self.variance * b) / (1 + self.variance * a)

    @abstractmethod
    def drawn(self, a: Expr, b: Expr, noise: NoiseSupply, ignores: Expr) -> tuple[Expr, Expr, Expr]:
        """The draw, and log f / q, in two parts: one that ignoring psi changes, and one that it does not."""


@dataclass
class AimedShock(AimedDraw):
    noise: Expr
    mean, variance = ZERO, ONE

    def value(self, v: Expr) -> Expr:
        return stand_in_for_noise(self.noise, v)

    def drawn(self, a: Expr, b: Expr, noise: NoiseSupply, ignores: Expr) -> tuple[Expr, Expr, Expr]:
        centre, root = self.peak(a, b), sqrt(1 + a)
        z = self.noise if self.noise.value[0] is Source.NORMAL else noise.normal()
        shock = where(ignores, z, centre + z / root)
        z = (shock - centre) * root
        drawn, to_normal = noise_at(self.noise, shock)
        return drawn, 0.5 * (z - shock) * (z + shock) - log(root), to_normal


class AimedGamma(AimedDraw):
    steps = 2  # An observation is often linear in it.

    def __init__(self, shape: Expr) -> None:
        self.mean = self.variance = shape

    def peak(self, a: Expr, b: Expr) -> Expr:
        """On the log scale. The two forms of a quadratic's root each avoid cancellation."""
        root = sqrt((1 - b) * (1 - b) + 4 * a * self.mean) + abs(1 - b)
        return where(b < 1, 2 * self.mean, root) / where(b < 1, root, 2 * a)

    def drawn(self, a: Expr, b: Expr, noise: NoiseSupply, ignores: Expr) -> tuple[Expr, Expr, Expr]:
        own, peak = self.mean, self.peak(a, b)
        shape = at_most(own + _NARROWING * a * peak * peak, _LARGEST_SHAPE)
        rate = shape / peak
        is_usable = (own < _LARGEST_SHAPE) & (rate > 0) & (rate < np.inf)
        shape, rate = where(is_usable, shape, own), where(is_usable, rate, 1)
        logarithm = standard_gamma(noise, where(ignores, own, shape), True) - where(ignores, 0, log(rate))
        drawn, constant = exp(logarithm), apply("gammaln", shape) - apply("gammaln", own) - shape * log(rate)
        return drawn, where(is_usable, constant + (own - shape) * logarithm + (rate - 1) * drawn, 0), ZERO


class AimedCount(AimedDraw):
    steps = 1  # It cannot be narrowed, so precision would be wasted on it.

    def __init__(self, node: Expr, args: np.ndarray) -> None:
        self.node, self.args = node, list(args)
        self.mean, dispersion = count_moments(node, *args)
        self.variance = self.mean * dispersion

    def drawn(self, a: Expr, b: Expr, noise: NoiseSupply, ignores: Expr) -> tuple[Expr, Expr, Expr]:
        count, ratio = tilted_count(self.node, self.args, b - a * self.peak(a, b), ignores)
        return count, finite_or(ratio, 0), ZERO  # An invalid draw may go unused.
