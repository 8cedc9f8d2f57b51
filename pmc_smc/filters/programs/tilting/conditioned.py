"""The conditioned filter: each draw of a move aims at the row's observation, given the draws before it.

Where an observation is much sharper than the move, a tilt that is fitted in advance misses it. Here each
particle solves for its own draws, one at a time. With the earlier draws known, the later ones at their
stand-ins (`shocks.py`) and the observation y made linear in this draw v, the density of y is

    psi(v) = exp(b v - a v^2 / 2),    a = J' V^-1 J,    b = J' V^-1 (y - h(v0) + J v0),

where J is the slope of y's mean h at v0, and V is the variance from the later draws and y's own noise. The
draw then follows its own law times psi as nearly as its family can (`aimed.py`), as in Doucet, Godsill and
Andrieu's (2000) local linearisation. The weights are exact. One particle in eight ignores psi, which bounds
them in each step by eight times the bootstrap filter's.

An earlier sub-step aims at the same row. Each one that is left is taken to add as much to h and to V as the
next, as in Durham and Gallant's (2002) bridge.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from pmc_smc.filters.programs.newton import TwistTable, lagged
from pmc_smc.filters.programs.plain import Unsuitable, assemble, moving
from pmc_smc.filters.programs.tilting.aimed import AimedCount, AimedDraw, AimedGamma, AimedShock
from pmc_smc.filters.programs.tilting.shocks import Shocks, fixed_shape, observation_moments, renumbered
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.maths import rarely
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import RESTARTS, Description, leaves, observed_leaves
from pmc_smc.model.lowering.draws import NoiseSupply, noise_of
from pmc_smc.symbolic.calculus import COUNTS, jacobian
from pmc_smc.symbolic.expr import (
    NOISE,
    ZERO,
    Expr,
    Source,
    apply,
    at_least,
    at_most,
    fold,
    sqrt,
    total,
    truth,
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
_LONGEST_STEP = 3.0  # Of Gauss-Newton, in the draw's sds.
_FINEST_ERROR = 1e-12  # Of an observation, relative to it. Particles aimed closer would hit it by rounding.


@dataclass(frozen=True)
class _Aim:
    """The row's observation, less what the sub-steps after this one add to it, and the variance of that."""

    value: np.ndarray
    variance: np.ndarray
    seen: np.ndarray


def _coming(size: int) -> tuple[Routine, np.ndarray, np.ndarray, Expr]:
    """A routine that tells each step its row's observation, what of it is seen, and the steps left."""
    table, (observed, seen) = TwistTable(), observed_leaves(size)
    values, flags, carried, left = (table.columns(count) for count in (size, size, size, 1))
    is_row = fold("logical_or", seen, 0)
    is_seen = elementwise(where, is_row, seen, lagged(carried, -1))
    columns = (
        (values, elementwise(where, is_row, observed, lagged(values, -1))),
        (flags, is_seen),
        (carried, elementwise(where, RESTARTS, 0, is_seen)),
        (left, [where(is_row, 0, lagged(left, -1).item() + 1)]),
    )
    routine = Routine(Loop.BACKWARDS, {key: x for pair in columns for key, x in zip(*pair, strict=True)})
    return routine, values, elementwise(truth, flags), left.item()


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
        reaching = Shocks(model.at(self.mean, model.transition.values))
        draws = reaching.all
        if not (reaching.has_stand_in and len(reaching.counts) < len(draws) <= _MOST_DRAWS):
            raise unsuitable
        if any(node.op == "loop" and node.sources & NOISE for node in walk(reaching.values)):
            raise Unsuitable("needs draws that pass through no loop, such as a jump process has")
        self._move = Shocks(model.transition.values)
        # A count cannot be narrowed, so it goes as early as its arguments allow, and later draws make up.
        self.order = [node for node in walk([*reaching.counts, *draws]) if node in draws]

    def _aim(self, observed: np.ndarray, seen: np.ndarray, left: Expr) -> _Aim:
        model, shocks = self.model, leaves(Source.OTHER, len(self.order))
        reached = self._move.smoothed({}, {})[0]
        onward = self._move.smoothed(dict(zip(self.order, shocks, strict=True)), {})[0]
        mean = model.at(self.mean, onward := model.at(substituted(onward, {RESTARTS: 0}), reached))
        loading = jacobian(mean, shocks)
        after, before = (model.at(self.loading, x) for x in (onward, reached))
        growth = [at_least(dot(a, a) - dot(b, b), 0) for a, b in zip(after, before, strict=True)]
        added = (
            mean - model.at(self.mean, reached),
            product(loading, loading.T) + identity(len(mean)) * growth,
        )
        rise, variance = (
            elementwise(
                lambda x: rarely(left > 0, left * x, ZERO), substituted(part, dict.fromkeys(shocks, 0))
            )
            for part in added
        )
        floor = identity(len(mean)) * (_FINEST_ERROR**2 * observed * observed)
        return _Aim(observed - rise, variance + floor, seen)

    def _psi(self, index: int, draw: AimedDraw, known: dict[Expr, Expr], aim: _Aim) -> tuple[Expr, Expr]:
        """a and b for the draw at `index`."""
        model, (node, *later), seen = self.model, self.order[index:], aim.seen
        v, *shocks = leaves(Source.OTHER, 1 + len(later))
        states = self._move.smoothed(dict(zip(later, shocks, strict=True)), known | {node: draw.value(v)})[0]
        mean = model.at(self.mean, states)
        loading = np.hstack([jacobian(mean, shocks), model.at(self.loading, states)])
        parts = mean, jacobian(mean, [v])[:, 0], loading
        mean, slope, loading = (substituted(part, dict.fromkeys(shocks, 0)) for part in parts)
        variance = without_missing(symmetric(product(loading, loading.T) + aim.variance), seen)
        weighted = product(inverse(variance), slope := elementwise(where, seen, slope, 0))
        a = dot(weighted, slope)
        general = [a, dot(weighted, elementwise(where, seen, aim.value - mean, 0)) + a * v]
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
        tell, observed, seen, left = _coming(model.n_observed)
        aim = self._aim(observed, seen, left)
        for index, node in enumerate(self.order):
            draw: AimedDraw
            if node.op in COUNTS:
                draw = AimedCount(node, substituted(node.args, known))
            else:
                draw = AimedShock(node) if (shape := fixed_shape(node)) is None else AimedGamma(shape)
            known[node], ratio, other = draw.drawn(*self._psi(index, draw, known, aim), noise, ignores)
            ratios.append(ratio)
            rest.append(other)
        # f / (s f + (1 - s) q), for the share s that ignore psi.
        odds = total(ratios) + np.log(_IGNORING / (1 - _IGNORING))
        ratio = apply("log_expit", odds) - np.log(_IGNORING) + total(rest)
        states, ratio = renumbered(substituted(model.transition.values, known), ratio, picker)
        move = moving(states, model.at(model.log_observation, states).item() + ratio)
        return assemble(model, {"guess": tell, "finish": Routine(Loop.STEPS, {}), "move": move})
