"""Rao-Blackwellisation: sample some states, and integrate the others out inside each particle.

Given a path of the sampled states s, the others are linear Gaussian or finite. So each particle carries their
Kalman moments or their table, and its weight is p(y_t | y_1..y_{t-1}, s_0..s_t), which varies far less than
the observation density does (Doucet, de Freitas, Murphy and Russell 2000; Chen and Liu 2000).

That weight serves as the observation density of a model of s alone, and an ordinary filter is written for it.
The belief is then added as further rows of the particles, which each move updates.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from pmc_smc.filters.beliefs.belief import Belief
from pmc_smc.filters.beliefs.exact import as_filters, exact_belief
from pmc_smc.filters.beliefs.programs import Update, exact_update
from pmc_smc.filters.beliefs.systems import Systems
from pmc_smc.filters.programs.plain import Unsuitable, bootstrap
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import Description, leaves, observed_leaves
from pmc_smc.model.integrating.split import find_split
from pmc_smc.symbolic.calculus import depends_on
from pmc_smc.symbolic.expr import NOISE, ZERO, Source, exp, walk
from pmc_smc.symbolic.matrices import as_array, substituted

_LARGEST_STEP = 8_000  # Operations. A larger update costs each particle as much as hundreds of points would.


class PartialBelief(Belief):
    """A point for the sampled states, and after it an exact belief in the others. Raises `Unsuitable`."""

    n_sampled: int

    def __init__(self, model: Description) -> None:
        if not (split := find_split(model)):
            raise Unsuitable("needs some states that are linear Gaussian or finite given the others")
        self.split, self.inner = split, exact_belief(split.inner)
        self.size, self.n_sampled = model.layout.size, split.outer.layout.size
        if self.inner.step_size > _LARGEST_STEP:
            raise Unsuitable("has too many states to integrate out in each particle")

    @cached_property
    def _whole(self) -> Update:
        return exact_update(self.split.inner, self.inner.system, may_pool=True)

    @cached_property
    def _is_held(self) -> np.ndarray:
        """Numbers that stay zero, such as covariances between independent blocks, need no room or work."""
        start, moved = self._whole[:2]
        numbers, held = leaves(Source.STATE, len(start)), start != ZERO
        while (grown := substituted(moved, dict.fromkeys(numbers[~held], 0)) != ZERO)[~held].any():
            held |= grown
        return held

    @property
    def rows(self) -> np.ndarray:
        """The leaves that hold the belief, after those of the outer states."""
        return leaves(Source.STATE, int(self._is_held.sum()), self.n_sampled)

    @cached_property
    def update(self) -> Update:
        """From the new outer states and the belief before."""
        split, held = self.split, self._is_held
        numbers = as_array(np.zeros(len(held)))
        numbers[held] = self.rows
        places = dict(zip(leaves(Source.STATE, len(held)), numbers, strict=True))
        places |= dict(zip(split.given, split.outer.states, strict=True))
        places |= dict.fromkeys(observed_leaves(split.inner.n_observed)[1][split.ignored], 0)
        start, moved, log_weight, innovations = (substituted(part, places) for part in self._whole)
        return Update(start[held], moved[held], log_weight.item(), innovations)

    @cached_property
    def model(self) -> Description:
        """That of the sampled states."""
        outer = self.split.outer
        return replace(outer, log_observation=outer.log_observation + self.update.log_weight)

    @cached_property
    def program(self) -> Program:
        """With the sampled states moved by their transition."""
        return self.added_to(bootstrap(self.model))

    def added_to(self, program: Program) -> Program:
        """A filter for `model`, with the belief in its particles."""
        model, rows, routines = self.model, self.rows, dict(program.routines)
        for name, belief in (("start", self.update.start), ("move", self.update.moved)):
            known = routines[name].assignments
            new = [
                exp(known[x]) if i in program.logged_states else known[x] for i, x in enumerate(model.states)
            ]
            updated = dict(zip(rows, model.at(belief, as_array(new)), strict=True))
            routines[name] = Routine(Loop.PARTICLES, {**known, **updated})
        return replace(program, routines=routines, n_states=self.n_sampled + len(rows))

    def _joined(self, outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """All the states in their own order, along the last axis."""
        states = np.empty((*inner.shape[:-1], self.size))
        states[..., self.split.sampled] = outer[..., : len(self.split.sampled)]
        states[..., self.split.integrated] = inner
        return states

    def _numbers(self, particles: np.ndarray) -> np.ndarray:
        """Those of the inner belief, along the last axis."""
        numbers = np.zeros((*particles.shape[:-1], len(held := self._is_held)))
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


def lacks_observation_noise(model: Description) -> bool:
    """Whether some component is a function of continuous states, which no point would match."""
    values = model.observation.values if model.observation else ()
    fixed = [y for y in values if y.sources.isdisjoint(NOISE)]
    if not (fixed and depends_on([*model.initial.values, *model.transition.values], {Source.NORMAL})):
        return False
    return not set(walk(fixed)).isdisjoint(model.states[~model.layout.is_whole])
