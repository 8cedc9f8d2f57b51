"""Rao-Blackwellisation: sample some states, and integrate the others out inside each particle.

Given a path of the sampled states s, the others are linear Gaussian or finite. So each particle carries their
Kalman moments or their table, and its weight is p(y_t | y_1..y_{t-1}, s_0..s_t), which varies far less than
the observation density does (Doucet, de Freitas, Murphy and Russell 2000; Chen and Liu 2000).

That weight serves as the observation density of a model of s alone, and an ordinary filter is written for it.
The belief is then added as further rows of the particles, which each move updates. A fitted filter's solver
runs the same update along its path, and takes the belief before each step as given.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from pmc_smc.filters.beliefs.belief import Belief
from pmc_smc.filters.beliefs.exact import GaussianBelief, as_filters, exact_belief
from pmc_smc.filters.beliefs.programs import exact_step
from pmc_smc.filters.beliefs.systems import Systems
from pmc_smc.filters.programs.newton import TwistTable, lagged
from pmc_smc.filters.programs.plain import Unsuitable, bootstrap
from pmc_smc.filters.programs.twisted import Twist
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import IS_START, Description, leaves, observed_leaves
from pmc_smc.model.integrating.split import find_split
from pmc_smc.model.structure import STATE
from pmc_smc.symbolic.calculus import depends_on
from pmc_smc.symbolic.expr import NOISE, ZERO, Expr, Source, exp, walk, where
from pmc_smc.symbolic.matrices import as_array, elementwise, substituted

_LARGEST_STEP = 8_000  # Operations. A larger update costs each particle as much as hundreds of points would.


class PartialBelief(Belief):
    """A point for the sampled states, and after it an exact belief in the others. Raises `Unsuitable`."""

    def __init__(self, model: Description) -> None:
        if not (split := find_split(model)):
            raise Unsuitable("needs some states that are linear Gaussian or finite given the others")
        self.split, self.inner = split, exact_belief(split.inner)
        self.size, self.n_sampled = model.layout.size, split.outer.layout.size
        if self.inner.step_size > _LARGEST_STEP:
            raise Unsuitable("has too many states to integrate out in each particle")

    @cached_property
    def _step(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, Expr]:
        """Which numbers of the belief are held, their start, their update, and the log weight.

        The first `STATE` leaves are the new outer states, and the rest are the belief before.
        """
        split = self.split
        start, moved, log_weight = exact_step(split.inner, self.inner.system)
        unseen = dict.fromkeys(observed_leaves(split.inner.n_observed)[1][split.ignored], 0)
        numbers, held = leaves(Source.STATE, len(start)), start != ZERO
        # Numbers that stay zero, such as covariances between independent blocks, need no room and no work.
        while (grown := held | (substituted(moved, dict.fromkeys(numbers[~held], 0)) != ZERO))[~held].any():
            held = grown
        rows = as_array(np.zeros(len(numbers)))
        rows[held] = leaves(Source.STATE, int(held.sum()), self.n_sampled)
        places = dict(zip([*numbers, *split.given], [*rows, *split.outer.states], strict=True)) | unseen
        start, moved, log_weight = (
            substituted(part, places) for part in (start[held], moved[held], log_weight)
        )
        return held, start, moved, log_weight.item()

    @cached_property
    def model(self) -> Description:
        """That of the sampled states."""
        outer = self.split.outer
        return replace(outer, log_observation=outer.log_observation + self._step[3])

    @cached_property
    def program(self) -> Program:
        """With the sampled states moved by their transition."""
        return self.added_to(bootstrap(self.model))

    def added_to(self, program: Program) -> Program:
        """A filter for `model`, with the belief in its particles and along its fitted path."""
        model, (_, start, moved, _) = self.model, self._step
        rows, routines = leaves(Source.STATE, len(start), self.n_sampled), dict(program.routines)

        def at(belief: np.ndarray, states: np.ndarray) -> np.ndarray:
            natural = [exp(x) if i in program.logged_states else x for i, x in enumerate(states)]
            return model.at(belief, as_array(natural))

        for name, belief in (("start", start), ("move", moved)):
            known = routines[name].assignments
            updated = at(belief, as_array([known[state] for state in model.states]))
            routines[name] = Routine(Loop.PARTICLES, {**known, **dict(zip(rows, updated, strict=True))})
        path = TwistTable().columns(self.n_sampled)
        columns = leaves(Source.TWIST, len(rows), program.columns(Source.TWIST))
        before = dict(zip(rows, lagged(columns, 1), strict=True))
        for name, routine in program.routines.items():
            if routine.loop is not Loop.PARTICLES:
                known = dict(routine.assignments)
                if path[0] in known:
                    states = as_array([known[column] for column in path])
                    updated = elementwise(where, IS_START, at(start, states), at(moved, states))
                    known |= dict(zip(columns, updated, strict=True))
                values = substituted(list(known.values()), before)
                routines[name] = Routine(routine.loop, dict(zip(known, values, strict=True)))
        return replace(program, routines=routines, n_states=self.n_sampled + len(rows))

    def _joined(self, outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """All the states in their own order, along the last axis."""
        states = np.empty((*inner.shape[:-1], self.size))
        states[..., self.split.sampled] = outer[..., : len(self.split.sampled)]
        states[..., self.split.integrated] = inner
        return states

    def _numbers(self, particles: np.ndarray) -> np.ndarray:
        """Those of the inner belief, along the last axis."""
        numbers = np.zeros((*particles.shape[:-1], len(held := self._step[0])))
        numbers[..., held] = particles[..., self.n_sampled :]
        return numbers

    def points(self, particles: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._joined(particles, self.inner.points(self._numbers(particles), rng))

    def moments(self, states: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = self.atoms(states, log_weights)[0].mT.reshape(-1, states.shape[2])
        means, variances = (moment[:, 0] for moment in self.inner.moments(*as_filters(self._numbers(flat))))
        means, variances = (
            self._joined(*parts).reshape(*log_weights.shape, self.size).mT
            for parts in ((flat, means), (np.zeros_like(flat), variances))
        )
        mean, between = super().moments(means, log_weights)
        return mean, between + np.vecdot(variances, softmax(log_weights, axis=-1)[:, :, None])

    def draw(
        self, states: np.ndarray, log_weights: np.ndarray, owners: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return self.points(super().draw(states, log_weights, owners, rng), rng)

    def completed(
        self,
        paths: np.ndarray,
        data: np.ndarray,
        parameters: np.ndarray,
        covariates: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        outer = paths[:, : self.n_sampled]
        covariates = np.concatenate(
            [np.broadcast_to(covariates, (len(paths), *covariates.shape[1:])), outer], 1
        )
        arrays = Systems(self.inner, data, parameters[None], covariates[None]).arguments
        inner = np.array([self.inner.backward(arrays(0, series), rng) for series in range(len(paths))])
        return self._joined(outer.mT[:, 1:], inner)


class PartialTwist:
    """The twisted filter of the sampled states. Raises `Unsuitable` if there is none."""

    def __init__(self, model: Description) -> None:
        self.belief = belief = PartialBelief(model)
        system, given = belief.inner.system, set(belief.split.given)
        # Through a mean they could give sharp peaks, of which a fit would find one.
        if (
            not isinstance(belief.inner, GaussianBelief)
            or depends_on([belief.split.outer.log_observation], STATE)
            or not given.isdisjoint(walk(entry for name in "AcCd" for entry in getattr(system, name).flat))
        ):
            raise Unsuitable("needs linear Gaussian states, of which the others set only the spread")
        self._twist = Twist(belief.model)

    @cached_property
    def program(self) -> Program:
        return self.belief.added_to(self._twist.program)

    @cached_property
    def hedged(self) -> Program:
        return self.belief.added_to(self._twist.hedged)


def lacks_observation_noise(model: Description) -> bool:
    """Whether some component is a function of continuous states, which no point would match."""
    values = model.observation.values if model.observation else ()
    fixed = [y for y in values if y.sources.isdisjoint(NOISE)]
    if not (fixed and depends_on([*model.initial.values, *model.transition.values], {Source.NORMAL})):
        return False
    return not set(walk(fixed)).isdisjoint(model.states[~model.layout.is_whole])
