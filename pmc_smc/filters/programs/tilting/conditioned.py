"""The conditioned filter: each draw of a move aims at the row's observation, given the draws before it.

Where an observation is much sharper than the move, a tilt that is fitted in advance misses it. Here each
particle solves for its own draws, one at a time. With the earlier draws known, the later ones at their
stand-ins (`shocks.py`) and the observation y made linear in this draw v, the density of y is

    psi(v) = exp(b v - a v^2 / 2),    a = J' V^-1 J,    b = J' V^-1 (y - h(v0) + J v0),

where J is the slope of y's mean h at v0, and V is the variance from the later draws and y's own noise. The
draw comes from the law of its own family that is nearest to its density times psi, as in Doucet, Godsill and
Andrieu's (2000) local linearisation. The weights are exact. One particle in eight ignores psi, which bounds
them by eight times the bootstrap filter's.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from pmc_smc.filters.programs.plain import Unsuitable, assemble, moving
from pmc_smc.filters.programs.stand_ins import count_moments
from pmc_smc.filters.programs.tilting.shocks import (
    Shocks,
    fixed_shape,
    observation_moments,
    renumbered,
    stand_in_for_noise,
    tilted_count,
    uniform_of,
)
from pmc_smc.machine.program import Program
from pmc_smc.model.description import Description, leaves, observed_leaves
from pmc_smc.model.lowering.draws import NoiseSupply, noise_of, standard_gamma
from pmc_smc.symbolic.calculus import COUNTS, jacobian
from pmc_smc.symbolic.expr import (
    NOISE,
    ZERO,
    Expr,
    Source,
    apply,
    at_least,
    at_most,
    exp,
    finite_or,
    log,
    sqrt,
    total,
    walk,
    where,
)
from pmc_smc.symbolic.matrices import (
    dot,
    elementwise,
    identity,
    inverse,
    product,
    substituted,
    symmetric,
    without_missing,
)
from pmc_smc.symbolic.rounding import FINEST_SPREAD

_IGNORING = 1 / 8
_MOST_DRAWS, _MOST_OBSERVED = 6, 3  # The code grows with the square of the first, and the cube of the second.
_STEPS, _LONGEST_STEP = 3, 3.0  # Of Gauss-Newton, for each draw. The second is in the draw's sds.
_NARROWING = 0.5  # The share of psi's curvature that a gamma takes, since its left tail is the lighter.
_FINEST_ERROR = 1e-12  # Of an observation, relative to it. Particles aimed closer would hit it by rounding.
_LARGEST_SHAPE = 1e8  # Past it, the log gammas in a weight would be rounded too coarsely.


class _Draw(ABC):
    """One draw of the move as a function of a number v, whose law times psi it can follow."""

    steps = _STEPS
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
class _Shock(_Draw):
    noise: Expr
    mean, variance = ZERO, ZERO + 1

    def value(self, v: Expr) -> Expr:
        return stand_in_for_noise(self.noise, v)

    def drawn(self, a: Expr, b: Expr, noise: NoiseSupply, ignores: Expr) -> tuple[Expr, Expr, Expr]:
        is_normal, centre, root = self.noise.value[0] is Source.NORMAL, self.peak(a, b), sqrt(1 + a)
        z = self.noise if is_normal else noise.normal()
        shock = where(ignores, z, centre + z / root)
        z = (shock - centre) * root
        drawn, to_normal = (shock, ZERO) if is_normal else uniform_of(shock)
        return drawn, 0.5 * (z - shock) * (z + shock) - log(root), to_normal


class _Gamma(_Draw):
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


class _Count(_Draw):
    steps = 1  # It cannot be narrowed, so precision would be wasted on it.

    def __init__(self, node: Expr, args: np.ndarray) -> None:
        self.node, self.args = node, list(args)
        self.mean, dispersion = count_moments(node, *args)
        self.variance = self.mean * dispersion

    def drawn(self, a: Expr, b: Expr, noise: NoiseSupply, ignores: Expr) -> tuple[Expr, Expr, Expr]:
        count, ratio = tilted_count(self.node, self.args, b - a * self.peak(a, b), ignores)
        return count, finite_or(ratio, 0), ZERO  # An invalid draw may go unused.


class Conditioning:
    """A model's conditioned filter. Raises `Unsuitable` if it has none."""

    def __init__(self, model: Description) -> None:
        unsuitable = Unsuitable(
            f"needs at most {_MOST_OBSERVED} observed values, whose mean at most {_MOST_DRAWS} draws of a "
            "move reach, one of them continuous"
        )
        if model.observation is None or model.n_observed > _MOST_OBSERVED:
            raise unsuitable
        self.model, (self.mean, self.loading) = model, observation_moments(model)
        self.shocks = Shocks(model.at(self.mean, model.transition.values))
        draws = self.shocks.all
        if not (self.shocks.has_stand_in and len(self.shocks.counts) < len(draws) <= _MOST_DRAWS):
            raise unsuitable
        self._move = Shocks(model.transition.values)
        # A count cannot be narrowed, so it goes as early as its arguments allow, and later draws make up.
        self.order = [node for node in walk([*self.shocks.counts, *draws]) if node in draws]

    def _psi(self, index: int, draw: _Draw, known: dict[Expr, Expr]) -> tuple[Expr, Expr]:
        """a and b for the draw at `index`."""
        model, (node, *later) = self.model, self.order[index:]
        (v, *shocks), (observed, seen) = (
            leaves(Source.OTHER, 1 + len(later)),
            observed_leaves(model.n_observed),
        )
        states = self._move.smoothed(dict(zip(later, shocks, strict=True)), known | {node: draw.value(v)})[0]
        mean = model.at(self.mean, states)
        parts = (
            mean,
            jacobian(mean, [v])[:, 0],
            np.hstack([jacobian(mean, shocks), model.at(self.loading, states)]),
        )
        mean, slope, loading = (substituted(part, dict.fromkeys(shocks, 0)) for part in parts)
        floor = identity(len(mean)) * (_FINEST_ERROR**2 * observed * observed)
        variance = without_missing(symmetric(product(loading, loading.T)) + floor, seen)
        weighted = product(inverse(variance), slope := elementwise(where, seen, slope, 0))
        a = dot(weighted, slope)
        general = [a, dot(weighted, elementwise(where, seen, observed - mean, 0)) + a * v]
        at, reach = draw.mean, _LONGEST_STEP * sqrt(draw.variance)
        for _ in range(draw.steps):
            a, b = substituted(general, {v: at})
            is_sound = (a >= 0) & (a * draw.variance < FINEST_SPREAD**-2) & (abs(b) < np.inf)
            a, b = where(is_sound, a, 0), where(is_sound, b, 0)
            at = at_least(at_most(draw.peak(a, b), at + reach), at - reach)
        return a, b

    @cached_property
    def program(self) -> Program:
        model, known, ratios, rest = self.model, dict[Expr, Expr](), [], []
        noise = NoiseSupply(
            {source: len(noise_of(model.transition.values, source)) for source in NOISE}, law="Gamma"
        )
        ignores = (picker := noise.normal()) < ndtri(_IGNORING)
        for index, node in enumerate(self.order):
            draw: _Draw
            if node.op in COUNTS:
                draw = _Count(node, substituted(node.args, known))
            else:
                draw = _Shock(node) if (shape := fixed_shape(node)) is None else _Gamma(shape)
            known[node], ratio, other = draw.drawn(*self._psi(index, draw, known), noise, ignores)
            ratios.append(ratio)
            rest.append(other)
        # f / (s f + (1 - s) q), for the share s that ignore psi.
        odds = total(ratios) + np.log(_IGNORING / (1 - _IGNORING))
        ratio = apply("log_expit", odds) - np.log(_IGNORING) + total(rest)
        states, ratio = renumbered(substituted(model.transition.values, known), ratio, picker)
        return assemble(
            model, {"move": moving(states, model.at(model.log_observation, states).item() + ratio)}
        )
