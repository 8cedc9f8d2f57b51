"""The sufficient statistics of a model's path and rows, and a filter whose particles carry them.

    log p(x_0..x_t, y_1..y_t | theta) = sum_k f_k(theta) S_k + terms free of theta

S_k adds up one g_k(x_{t-1}, x_t, y_t) a step, so it stands for the whole past when theta is drawn again.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pmc_smc.machine.program import Program
from pmc_smc.machine.sampler import Sampler
from pmc_smc.machine.simd.routine import Routine
from pmc_smc.model.description import Description, RandomMap, leaves
from pmc_smc.model.structure import gaussian_form
from pmc_smc.symbolic.expr import ZERO, Expr, Source, equal, every, substitute, total, where
from pmc_smc.symbolic.matrices import as_array, normal_logpdf
from pmc_smc.symbolic.separation import Inseparable, Separation


class Statistics:
    """`owners` gives the names of the free variables behind each `PARAMETER` leaf that has any."""

    def __init__(self, model: Description, owners: Mapping[Expr, list[str]]) -> None:
        model = model.idling()  # A later row may need idle steps, and the statistics must stay the same.
        self._separate, self._after = Separation(owners), leaves(Source.OTHER, model.layout.size)
        densities = {
            "initial": lambda: self._log_initial(model.initial),
            "transition": lambda: self._log_transition(model),
            "observation": lambda: model.at(model.log_observation, self._after).item(),
        }
        terms = {}
        for part, density in densities.items():
            try:
                terms[part] = self._separate(density())
            except Inseparable as reason:
                names = sorted({name for unknown in reason.unknowns for name in owners[unknown]})
                raise NotImplementedError(
                    f"Particle learning needs conjugate sufficient statistics, and `{part}` has none for "
                    f'{", ".join(map(repr, names))}. Use method="variational" or "smc2".'
                ) from None
        # A statistic is what a move adds to it, or else what it starts at. Several f_k may share one.
        pairs = [(f, ("start", g)) for f, g in terms.pop("initial").items()]
        pairs += [(f, ("move", g)) for part in terms.values() for f, g in part.items()]
        self._sums = list(dict.fromkeys(statistic for _, statistic in pairs))
        held = dict(zip(self._sums, leaves(Source.STATE, len(self._sums)), strict=True))
        height = total(where(equal(held[each], 0), 0, f * held[each]) for f, each in pairs)
        self._height = Sampler([where(every(self._separate.checks), height, -np.inf)])

    def __len__(self) -> int:
        return len(self._sums)

    def _log_initial(self, start: RandomMap) -> Expr:
        if all(map(self._separate.is_known, start.values)):
            return ZERO
        if (gaussian := gaussian_form(start)) is None:
            raise self._separate.refusal(start.values)
        is_random = np.array([variance is not ZERO for variance in gaussian.covariance.diagonal()])
        if not all(map(self._separate.is_known, start.values[~is_random])):
            raise self._separate.refusal(start.values[~is_random])
        return normal_logpdf(self._after - gaussian.mean, gaussian.covariance, as_array(is_random * 1.0))

    def _log_transition(self, model: Description) -> Expr:
        if all(map(self._separate.is_known, model.transition.values)):
            return ZERO
        if model.log_transition is None:
            raise self._separate.refusal(model.transition.values)
        return model.log_transition

    def carried_by(self, program: Program) -> Program:
        """The same filter, with the statistics as further rows of each particle."""
        places, routines = leaves(Source.STATE, len(self), program.n_states), dict(program.routines)
        for name in ("start", "move"):
            assignments = routines[name].assignments
            drawn = {
                x: assignments[leaves(Source.STATE, len(self._after))[i]] for i, x in enumerate(self._after)
            }
            gains = substitute([g if when == name else ZERO for when, g in self._sums], drawn)
            sums = gains if name == "start" else places + as_array(gains)
            routines[name] = Routine(
                routines[name].loop, {**assignments, **dict(zip(places, sums, strict=True))}
            )
        return replace(program, routines=routines, n_states=program.n_states + len(self))

    def loglik(self, parameters: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """For each member, up to a constant. Both arguments are (member, series, column)."""
        tables = {Source.PARAMETER: parameters, Source.STATE: sums}
        rng = np.random.default_rng(0)  # Nothing is drawn.
        (heights,) = self._height(
            lambda source, column: tables[source][..., column], parameters.shape[:2], rng
        )
        return np.where(heights < np.inf, heights, -np.inf).sum(axis=1)
