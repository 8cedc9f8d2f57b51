"""Choose the filter that a cloud runs, by the measure that PMH uses: see `filters/measure.py`.

The ordinary filter takes in one row at a time. A fitted one needs all its rows in advance, so it can only
serve to start the cloud afresh.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from pmc_smc.filters.choice import Choice, Method
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.measure import Gauge, Measurement
from pmc_smc.filters.reach import OutOfReach, outdone, require_near, too_noisy
from pmc_smc.filters.spec import Inputs
from pmc_smc.filters.tuning import Pilot, particles_for
from pmc_smc.online.population.cloud import systematic
from pmc_smc.online.population.moves import Mover
from pmc_smc.online.population.proposer import Guide
from pmc_smc.online.timing import index_of

DEFAULT_MAX_PARTICLES = 4_096
_FIRST_FITTED = 32  # Particles.

# Variances of the log-likelihood estimate, towards the noisiest of the points. Twice the aim is too much. The
# ordinary filter's is lower, because its noise grows with each new row and has the heavier tail.
_AIM, _FITTED_AIM = 0.3, 0.5
_STICKY = 3.0  # Enough to be why a cloud cannot move.
_HOPELESS = 6.0  # Nearly every pair of runs differs by as much as the gauge can show.
_TOLERATED_SHORTFALL = 1.0  # In log-likelihood, once there can be no more particles.
_LARGEST_GROWTH = 4  # At once, since the points may still be poor ones.
_POINTS = 32  # Enough to include a corner that holds a few percent of the posterior.


class CloudFilterChooser:
    """Judges filters at draws from `guide`. They may have `most` particles, and `allowance` times the aim."""

    def __init__(self, mover: Mover, guide: Guide, most: int, allowance: float = 1.0) -> None:
        self.mover, self.problem, self.guide = mover, mover.problem, guide
        self.most, self.allowance = most, allowance

    @cached_property
    def _pilot(self) -> Pilot:
        problem, rows, n_rows, rng = self.problem, self.mover.rows, self.mover.n_rows, self.mover.rng
        times, covariates = problem.clock(rows, 0, n_rows), problem.tables(rows, 0, n_rows)[1]
        spec = replace(problem.spec, index=index_of(rows) if "labels" in rows else None)
        estimator = Estimator(spec, rows["observed"][:n_rows].swapaxes(0, 1), times)
        chosen = rng.permutation(systematic(self.guide.shares, _POINTS, rng))
        parameters = problem.inputs(self.guide.positions[chosen])[2]
        return Pilot(Gauge(estimator, [Inputs(each, covariates, times) for each in parameters], rng))

    def _choices(self, choice: Choice) -> list[Choice]:
        return [choice] * self.problem.n_series

    def _measure(self, choice: Choice) -> Measurement:
        return self._pilot.gauge.measure(self._choices(choice))

    def _noises(self, measured: Measurement) -> np.ndarray:
        """Each series', against the floor as it is now."""
        return np.maximum(measured.spread, self._pilot.gauge.shortfall(measured))

    def _needed(self, measured: Measurement) -> Choice:
        """With the particles for the aimed noise; as it is if it is near that."""
        choice, noise = measured.choices[0], self._noises(measured).sum() / self.allowance
        aim, count = _FITTED_AIM if choice.method.kind.fits else _AIM, choice.n_particles
        if noise < 2 * aim:
            return choice
        return Choice(choice.method, max(2 * count, particles_for(noise, count, choice.method, aim)))

    def _cost(self, choice: Choice) -> float:
        return self.problem.engine(choice.method).step_cost(choice.n_particles)

    def _suits(self, method: Method) -> bool:
        return method in self._pilot.suitable(self.problem.spec.methods())

    def is_sound(self, fitted: Choice) -> bool:
        """Whether a fitted filter passes the audit that PMH sets it."""
        return self._suits(fitted.method) and not self._pilot.shortfall(self._choices(fitted))

    def improved(self, current: Choice, is_suspect: bool = False) -> Choice:
        """The cheapest sound way to the aimed noise: `current` if it is near that.

        A filter that `is_suspect` is compared with the fitted one, however quiet it is.
        """
        measured, fitted = self._measure(current), self.problem.fitted_method
        has_rival = fitted != current.method and (is_suspect or self._needed(measured) != current)
        if fitted and has_rival and self._suits(fitted):
            rival = self._needed(self._measure(Choice(fitted, min(_FIRST_FITTED, self.most))))
            needed = self._needed(measured)  # The rival may have shown that it is too low.
            is_cheaper = self._cost(rival) < self._cost(needed) or self._noises(measured).sum() > _HOPELESS
            rival = Choice(fitted, min(rival.n_particles, self.most))
            if needed != current and is_cheaper and self.is_sound(rival):
                return rival
        count = min(self._needed(measured).n_particles, _LARGEST_GROWTH * current.n_particles, self.most)
        choice = Choice(current.method, max(count, current.n_particles))
        return self._audited(choice) if is_suspect and not choice.method.kind.fits else choice

    def _audited(self, choice: Choice) -> Choice:
        """With the particles to find what the most robust filter does, if the user has named another."""
        referee = self.problem.spec.referee(fitted=False)
        while referee.filter != choice.method.filter and (
            missed := self._pilot.shortfall(self._choices(choice))
        ):
            if choice.n_particles < self.most:
                choice = Choice(choice.method, min(_LARGEST_GROWTH * choice.n_particles, self.most))
            elif missed > _TOLERATED_SHORTFALL:
                row, error = self.mover.n_rows - 1, outdone([choice], referee, missed)
                label = index_of(self.mover.rows, row)[0]
                raise OutOfReach(f"No particle follows the data up to row {row} (t = {label}). {error}")
            else:
                break
        return choice

    def require_reach(self, choice: Choice, is_stuck: bool = False) -> None:
        """Raise `OutOfReach`, which names the rows, if `most` particles could not estimate the likelihood.

        Noise that builds up over many rows matters only to a cloud that `is_stuck`. A limit below the default
        is the user's own choice of a noisy filter.
        """
        if self.most < DEFAULT_MAX_PARTICLES:
            return
        gauge, largest = self._pilot.gauge, Choice(choice.method, max(self.most, choice.n_particles))
        noises = self._noises(self._measure(choice))
        if noises.sum() > _HOPELESS and choice != largest:
            noises = self._noises(self._measure(largest))
        if noises.sum() > (_STICKY if is_stuck and choice == largest else _HOPELESS):
            series, choices = int(noises.argmax()), self._choices(largest)
            error = too_noisy(gauge.estimator, gauge.points[0], largest, series, choices, gauge.rng)
            if error.is_local or is_stuck:
                raise OutOfReach(str(error).replace("`n_particles`", "`max_particles`"))
        if not choice.method.kind.is_steered:
            require_near(gauge.estimator, gauge.points[0], self._choices(largest), gauge.rng)
