"""Any move as a smooth function of a standard normal shock for each draw, and with those shocks tilted.

| Draw | Its stand-in, given the shock e | Its tilt |
|---|---|---|
| A normal | e | Drawn from the tilted law of e |
| A uniform | expit(a e + b e^3), which is close to Phi(e) | Likewise, which tilts any quantile function |
| A count | Has a normal square root | P(k) exp(theta k), which is of the same family |
| A gamma of fixed shape a | a exp(e / sqrt(a)) | Its scale |

The stand-in only shapes the proposal. The weights are exact.
"""

from collections.abc import Sequence

import numpy as np

from pmc_smc.filters.programs.stand_ins import count_moments, rebuilt, relaxed
from pmc_smc.machine.simd.maths import twice_atanh
from pmc_smc.model.description import Description, leaves
from pmc_smc.model.lowering.draws import noise_of
from pmc_smc.symbolic.calculus import COUNTS, jacobian
from pmc_smc.symbolic.expr import (
    BOOLEAN,
    NOISE,
    ONE,
    ZERO,
    Expr,
    Source,
    apply,
    at_least,
    at_most,
    exp,
    finite_or,
    leaf,
    log,
    sqrt,
    total,
    walk,
    where,
)
from pmc_smc.symbolic.matrices import as_array, dot, elementwise, product, solve_triangular, substituted

_LINEAR, _CUBIC = 1.5976, 0.070566  # They keep the logistic curve within 0.0002 of Phi.
_LEAST_MEAN = 0.002  # Keeps the stand-in for a count smooth where a compartment is empty.
# The fit knows nothing of extinction, so a stronger tilt leaves the weights heavy-tailed.
_LARGEST_TILT = 0.58
_TILT_TERMS = 10  # They give the logs of such a tilt to 12 digits.
# Of a gamma's scale, in logs. Below half the scale, its weights would have infinite variance.
_LEAST_STRETCH, _MOST_STRETCH = -0.6, 2.0


def _logit(shock: Expr) -> Expr:
    return shock * (_LINEAR + _CUBIC * shock * shock)


def fixed_shape(node: Expr) -> Expr | None:
    """The shape of a gamma draw, if it is one whose shape is the same for all particles."""
    if node.op == "rarely" and node.args[2].op == "draw_gamma":
        shape = node.args[2].args[1].args[1]  # Under the check that only rejected lanes draw again.
        return shape if shape.sources.isdisjoint({Source.STATE, *NOISE}) else None
    return None


def _smooth_parts(node: Expr) -> Sequence[Expr]:
    """The arguments through which noise changes a value smoothly."""
    if node.op in COUNTS or node.op == "where":
        return node.args[1:]
    if fixed_shape(node) is not None or node.op in BOOLEAN or node.op.startswith("draw_"):
        return ()
    return node.args[1:2] if node.op == "rarely" else node.args


def _is_noise(node: Expr) -> bool:
    return node.op == "leaf" and node.value[0] in NOISE


def _clipped(value: Expr, low: float, high: float) -> Expr:
    return at_least(at_most(finite_or(value, 0), high), low)


class Shocks:
    """The draws of a random map that have a shock: first its `plain` noise, then gammas and counts."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, nodes = values, list(walk(values, _smooth_parts))
        self.plain = list(filter(_is_noise, nodes))
        self.counts = [node for node in nodes if node.op in COUNTS]
        self.all = [*self.plain, *(node for node in nodes if fixed_shape(node) is not None), *self.counts]
        self.has_stand_in = not any(node.op.startswith("draw_") and node.op not in COUNTS for node in nodes)

    @property
    def has_choices(self) -> bool:
        """Whether noise without a shock picks among branches, as that of a jump or a regime does."""

        def usual_parts(node: Expr) -> Sequence[Expr]:
            return node.args if node.op in BOOLEAN | {"where"} else _smooth_parts(node)

        return any(_is_noise(node) and node not in self.plain for node in walk(self.values, usual_parts))

    def stand_in(self, shocks: np.ndarray) -> tuple[np.ndarray, list[Expr]]:
        """The smooth map, and for each draw the change in it that a unit of its shock makes."""
        return self.smoothed(dict(zip(self.all, shocks, strict=False)), {})

    def smoothed(self, shock_of: dict[Expr, Expr], known: dict[Expr, Expr]) -> tuple[np.ndarray, list[Expr]]:
        """As `stand_in`, but with the values of some draws `known`."""
        units = {}

        def change(node: Expr, *args: Expr) -> Expr | None:
            shock = shock_of.get(node, ZERO)
            if node in known:
                return known[node]
            if _is_noise(node):
                return stand_in_for_noise(node, shock)
            if node.op in COUNTS:
                mean, dispersion = count_moments(node, *args)
                root = sqrt(at_least(mean, 0) + _LEAST_MEAN) + 0.5 * sqrt(abs(dispersion)) * shock
                units[node] = at_least(abs(root) * sqrt(abs(dispersion)), sqrt(_LEAST_MEAN))
                return at_least(mean, 0) if shock is ZERO else root * root - _LEAST_MEAN
            if (shape := fixed_shape(node)) is not None:
                return shape * exp(shock / sqrt(shape))
            return args[0] if node.op in ("rint", "correlated") else relaxed(node, *args)

        return rebuilt(self.values, change), [units.get(node, ONE) for node in self.all]

    def tilted(
        self, centres: np.ndarray, root: np.ndarray, units: np.ndarray, hedged: bool
    ) -> tuple[np.ndarray, Expr]:
        """The map with shocks about `centres`, and the log of its true density over the proposal's.

        The plain shocks have covariance `root root'`. If `hedged`, half of the particles ignore the tilt.
        """
        n_plain, first = len(self.plain), {source: len(noise_of(self.values, source)) for source in NOISE}
        ignores = leaf(Source.UNIFORM, first[Source.UNIFORM]) < 0.5 if hedged else ZERO
        z = shocks = leaves(Source.NORMAL, n_plain, first[Source.NORMAL])
        if n_plain:
            shocks = elementwise(where, ignores, z, centres[:n_plain] + product(root, z))
            z = solve_triangular(root, shocks - centres[:n_plain]) if hedged else z
        ratios, to_normal = [total(map(log, root.diagonal())) + 0.5 * dot(z - shocks, z + shocks)], []
        place = {node: index for index, node in enumerate(self.all)}

        def change(node: Expr, *args: Expr) -> Expr | None:
            if (index := place.get(node)) is None:
                return None
            if index < n_plain:
                drawn, ratio = noise_at(node, shocks[index])
                to_normal.append(ratio)
                return drawn
            tilt = tilted_count if node.op in COUNTS else _tilted_gamma
            drawn, ratio = tilt(node, args, centres[index] * (1 / units[index]), ignores)
            ratios.append(finite_or(ratio, 0))  # An invalid draw may go unused.
            return drawn

        states = rebuilt(self.values, change)
        ratio = np.log(2) + apply("log_expit", total(ratios)) if hedged else total(ratios)  # f / (f/2 + q/2)
        return renumbered(states, ratio + total(to_normal))


def renumbered(states: np.ndarray, ratio: Expr, first: Expr | None = None) -> tuple[np.ndarray, Expr]:
    """The same, with no gaps among the numbers of their noise. A lattice spreads the `first` most evenly."""
    both = as_array([*states, ratio])
    rows = {source: sorted(noise_of(both, source), key=lambda z: z is not first) for source in NOISE}
    both = substituted(both, {old: leaf(s, i) for s in NOISE for i, old in enumerate(rows[s])})
    return both[:-1], both[-1]


def observation_moments(model: Description) -> tuple[np.ndarray, np.ndarray]:
    """The observation's stand-in with its shocks at zero, and its slopes in them."""
    assert model.observation is not None
    draws = Shocks(model.observation.values)
    shocks = leaves(Source.OTHER, len(draws.all))
    smooth, still = draws.stand_in(shocks)[0], dict.fromkeys(shocks, 0)
    return draws.smoothed({}, {})[0], substituted(jacobian(smooth, shocks), still)


def stand_in_for_noise(noise: Expr, shock: Expr) -> Expr:
    return shock if noise.value[0] is Source.NORMAL else apply("expit", _logit(shock))


def noise_at(noise: Expr, shock: Expr) -> tuple[Expr, Expr]:
    """The noise that a shock gives, and the log of that shock's true density over the standard normal's."""
    if noise.value[0] is Source.NORMAL:
        return shock, ZERO
    logit = _logit(shock)
    odds = exp(-abs(logit))
    larger, slope = 1 / (1 + odds), _LINEAR + 3 * _CUBIC * shock * shock
    ratio = log(np.sqrt(2 * np.pi) * larger * larger * slope) - abs(logit) + 0.5 * shock * shock
    return where(logit > 0, larger, odds * larger), ratio


def _tilted_gamma(node: Expr, args: Sequence[Expr], centre: Expr, ignores: Expr) -> tuple[Expr, Expr]:
    shape = fixed_shape(node)
    assert shape is not None
    stretch = _clipped(centre / sqrt(shape), _LEAST_STRETCH, _MOST_STRETCH)
    drawn = apply(node.op, *args) * where(ignores, 1, exp(stretch))
    return drawn, shape * stretch + drawn * apply("expm1", -stretch)


def tilted_count(node: Expr, args: Sequence[Expr], slope: Expr, ignores: Expr) -> tuple[Expr, Expr]:
    """The tilt is exp(theta) = (1 + s) / (1 - s), for which both logs are short series."""
    s = 0.5 * _clipped(slope, -_LARGEST_TILT, _LARGEST_TILT)
    used = where(ignores, 0, s)
    if node.op == "draw_poisson":
        log_scale = args[1] * (2 * s / (1 - s))  # Also what the tilt adds to the rate.
        count = apply(node.op, args[0], args[1] + where(ignores, 0, log_scale))
    else:
        u, n, p = args
        success, failure = p * (1 + used), (1 - p) * (1 - used)
        count = apply(node.op, u, n, success / (success + failure))
        log_scale = n * twice_atanh(p * s / (1 - s + p * s), _TILT_TERMS)
    return count, log_scale - twice_atanh(s, _TILT_TERMS) * count
