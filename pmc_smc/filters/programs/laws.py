"""Laws of a scalar state that can be both drawn from and scored, with a normal fitted to each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats

from pmc_smc.filters.programs.plain import typical
from pmc_smc.model.description import Description, RandomMap, leaves
from pmc_smc.model.lowering.draws import noise_of
from pmc_smc.symbolic.calculus import depends_on, jacobian
from pmc_smc.symbolic.expr import (
    NOISE,
    Expr,
    Source,
    apply,
    at_least,
    finite_or,
    leaf,
    log,
    sqrt,
    total,
    walk,
)
from pmc_smc.symbolic.matrices import as_array, substituted

NEW = leaf(Source.OTHER, 0)
_OFF_CENTRE = 0.5  # Where a draw's slope is taken, in normal noise: at the median it may have a kink.

# A draw that is built from these alone puts no mass on any single value.
_ATOMLESS = {"leaf", "add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "rarely"}
_ATOMLESS |= {"exp", "expm1", "log", "log1p", "expit", "power", "tan"}


def has_no_atom(draw: Expr) -> bool:
    def random_parts(node: Expr) -> list[Expr]:
        parts = node.args[1:2] if node.op == "rarely" else node.args[1:] if node.op == "where" else node.args
        return [part for part in parts if depends_on([part], NOISE)]

    def atomless(node: Expr) -> bool:
        if node.op == "where":  # A check of parameters, or the two halves of a quantile function.
            fixed = [part for part in node.args[1:] if not depends_on([part], NOISE)]
            return all(part.op == "constant" and not np.isfinite(part.value) for part in fixed)
        return node.op in _ATOMLESS

    return depends_on([draw], NOISE) and all(map(atomless, walk([draw], random_parts)))


@dataclass(frozen=True)
class Law:
    """A way to draw the new state, and its log density at `NEW`."""

    draw: Expr
    log_density: Expr

    @property
    def _noise(self) -> list[Expr]:
        return [z for source in sorted(NOISE) for z in noise_of(as_array([self.draw]), source)]

    def drawn_at(self, level: Expr) -> Expr:
        """With its first noise at the quantile `level`. A particle uses one law, so laws share the rest."""
        levels = [level, *leaves(Source.UNIFORM, len(self._noise))[1:]]
        noise = {
            z: apply("normal_quantile", u) if z.value[0] is Source.NORMAL else u
            for z, u in zip(self._noise, levels, strict=True)
        }
        return substituted(self.draw, noise).item()

    @cached_property
    def centre(self) -> Expr:
        return typical(RandomMap(as_array([self.draw]))).item()

    @cached_property
    def variance(self) -> Expr:
        """Of the draw made linear in normal noise."""
        is_normal = np.array([z.value[0] is Source.NORMAL for z in self._noise])
        point = np.where(is_normal, _OFF_CENTRE, stats.norm.cdf(_OFF_CENTRE))
        slopes = jacobian([self.draw], self._noise)[0] * np.where(is_normal, 1, stats.norm.pdf(_OFF_CENTRE))
        return substituted(total(slopes * slopes), dict(zip(self._noise, point, strict=True))).item()

    def variance_at(self, distance: Expr) -> Expr:
        """Of a normal that pulls back as hard as this law does, so many of its sds from the centre."""
        offset = distance * sqrt(self.variance)
        score = substituted(jacobian([self.log_density], [NEW]), {NEW: self.centre + offset}).item()
        return self.variance * (distance * distance + 1) / (at_least(finite_or(-offset * score, 0), 0) + 1)


def normal_law(mean: Expr, sd: Expr) -> Law:
    z = (NEW - mean) * (1 / sd)
    return Law(mean + sd * leaf(Source.NORMAL, 0), -0.5 * z * z - log(np.sqrt(2 * np.pi) * sd))


def transition_law(model: Description) -> Law | None:
    """The transition, if the state is a continuous scalar with a density."""
    draw = model.transition.values[0]
    if (
        model.layout.size != 1
        or not has_no_atom(model.moving().transition.values[0])
        or model.log_transition is None
    ):
        return None
    return Law(draw, model.log_transition)
