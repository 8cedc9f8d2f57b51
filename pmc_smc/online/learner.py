"""`SMC2`, the online learner."""

import math
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import pymc as pm
import xarray as xr

from pmc_smc.filters.beliefs.belief import Integrates
from pmc_smc.filters.choice import require_count
from pmc_smc.machine.limits import require_memory
from pmc_smc.machine.progress import progress
from pmc_smc.online import checkpoint
from pmc_smc.online.approximate.methods import problem_for
from pmc_smc.online.population.cloud_weights import GROUPS
from pmc_smc.online.population.filter_choice import DEFAULT_MAX_PARTICLES
from pmc_smc.online.population.learning import LearnerState, Learning, Settings
from pmc_smc.online.problem import Problem, Track, terms_of
from pmc_smc.online.reports import DEFAULT_DRAWS, Report
from pmc_smc.online.stream import model_rows, new_rows, unobserved_rows
from pmc_smc.online.table import RowStore
from pmc_smc.online.tracks import following
from pmc_smc.online.workers import Workers

_FIRST_PARTICLES, _FIXED_PARTICLES = 32, 512
_FEWEST_DRAWS = 4 * GROUPS


class SMC2:
    """Learn a model's parameters and state as its observations arrive, and estimate its evidence.

    A cloud of parameter values is reweighted at each row, and moved by PMH when its ESS falls. Under
    `filter="exact"` this is IBIS. With no free variables it is a filter, in constant time for each row.
    Construction takes in the rows that the model already observes.

    Parameters
    ----------
    model
        A model with state-space variables, and continuous free variables with proper priors.
    draws
        Parameter values in the cloud, rounded up to a multiple of 16.
    n_particles, max_particles
        The state particles that each filter starts with, and the most that they may grow to.
    method
        "smc2" is exact. The others are approximate, and take constant time for each row after the first few
        hundred: "variational" carries a Gaussian forward, "particle-learning" the model's sufficient
        statistics, and "liu-west" a jittered cloud. The first two also keep their memory constant.
    cores, client
        The threads to use, all by default, and a Dask client. Neither changes the result.
    """

    def __init__(
        self,
        model: pm.Model | None = None,
        *,
        draws: int = DEFAULT_DRAWS,
        n_particles: int | None = None,
        max_particles: int = DEFAULT_MAX_PARTICLES,
        method: str = "smc2",
        cores: int | None = None,
        client: Any = None,
        random_seed: Any = None,
        progressbar: bool = True,
    ) -> None:
        require_count(draws, "draws")
        require_count(max_particles, "max_particles")
        if draws < _FEWEST_DRAWS:
            raise ValueError(f"draws={draws} is too few to fit proposals to. Give at least {_FEWEST_DRAWS}.")
        require_memory(1_000 * draws, f"draws={draws:,}")
        if n_particles is not None:
            require_count(n_particles, "n_particles")
        workers, terms = _workers(cores, client), terms_of(model)
        integrates = Integrates.ALL if n_particles is None else Integrates.SOME
        problems = [problem_for(method, terms, number, integrates) for number in range(len(terms))]
        first, *others = (
            Track(each, RowStore(), _first_count(each, max_particles, n_particles)) for each in problems
        )
        seed = int(np.random.default_rng(random_seed).integers(2**63))
        count = GROUPS * math.ceil(draws / GROUPS) if first.problem.size else GROUPS
        learning = Learning(
            following(first.problem, others), Settings(method, max_particles, seed, count), workers
        )
        self.progressbar, report = progressbar, Report(learning, learning.start(count, first.n_particles))
        for number in range(len(terms)):
            report = report.turned(number)
            report = self._taken_in(report, report.learning.problem, model_rows(report.learning.problem))
        self._report = report.turned(0)

    def update(self, y_new: Any, covariates: Any = None, *, times: Any = None) -> Self:
        """Take in one observation, or a batch laid out like the model's own data. NaN is missing.

        `covariates` holds the new rows of each covariate, and `times` their times if the model has irregular
        ones and `y_new` has no index. Labelled rows and columns are matched by label. An update that fails
        or is interrupted changes nothing. With several state-space variables, each argument is a dict by
        their names, and may leave some out.
        """
        report = self._report
        for number, arguments in enumerate(
            self._by_variable(y_new=y_new, covariates=covariates, times=times)
        ):
            rows = arguments.get("y_new", ())
            if getattr(rows, "size", None) != 0 and not (isinstance(rows, list | tuple) and not rows):
                report = report.turned(number)
                report = self._taken_in(
                    report, *new_rows(report.learning.problem, report.state.rows, **arguments)
                )
        self._report = report.turned(0)  # The one write, so an update happens whole or not at all.
        return self

    @property
    def _names(self) -> list[str]:
        return [self._problem.term.name, *(other.problem.term.name for other in self._problem.others)]

    def _by_variable(self, **arguments: Any) -> list[dict[str, Any]]:
        """The arguments for each state-space variable."""
        if not self._problem.others:
            return [arguments]
        names, given = self._names, {key: value for key, value in arguments.items() if value is not None}
        for key, value in given.items():
            if not hasattr(value, "keys") or not set(value.keys()) <= set(names):
                raise ValueError(
                    f"The model has several state-space variables. Give `{key}` as a dict by "
                    f"their names, {names}."
                )
        return [{key: value[name] for key, value in given.items() if name in value} for name in names]

    def _taken_in(self, report: Report, problem: Problem, rows: RowStore) -> Report:
        state = report.state
        learning = report.learning.of(problem.allowing_for(rows, state.cloud.n_rows))
        if learning.problem is not problem:  # The first missing lag changes the state, so the rows run again.
            if rows.dropped:
                raise ValueError(
                    "A missing row serves as a lag, so the earlier rows must run again, and this method has "
                    "not kept them. Fill the value in, or start again with a gap among the first rows."
                )
            is_alike = problem.spec.belief.is_noisy == learning.problem.spec.belief.is_noisy
            count = state.cloud.n_particles if is_alike else None
            count = _first_count(learning.problem, learning.settings.max_particles, count)
            state = learning.start(learning.settings.draws, count)
        count = len(rows) - state.cloud.n_rows
        with progress("Learning", count, self.progressbar and count > 1) as advance:
            return Report(learning, learning.extend(state, rows, advance))

    @property
    def _state(self) -> LearnerState:
        return self._report.state

    @property
    def _problem(self) -> Problem:
        return self._report.learning.problem

    @property
    def n_observations(self) -> int:
        """The rows taken in so far, missing ones included, over all state-space variables."""
        return self._state.cloud.n_rows + sum(len(other.rows) for other in self._problem.others)

    @property
    def n_particles(self) -> int:
        """The state particles in each filter now, of the first state-space variable."""
        return self._state.cloud.n_particles

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of the rows so far, and of the model's other terms."""
        return self._state.cloud.weights.log_mean

    @property
    def log_evidence_error(self) -> float:
        """The Monte Carlo standard error of `log_evidence`. It leaves out an approximate method's bias."""
        return self._state.cloud.evidence_error

    @property
    def idata(self) -> xr.DataTree:
        """Equally weighted draws in `posterior` and `states`, with `observed_data` and `history`."""
        tree = self._report.tree()
        for number in range(1, len(self._names)):
            own = self._report.turned(number).tree()
            for group in {"states", "observed_data"}.intersection(own.children):
                _add(tree, group, own[group].to_dataset())
        return tree

    @property
    def history(self) -> xr.DataTree:
        """The evidence and the sampler's figures after each row, with groups `mean`, `sd` and `quantiles`."""
        return self._report.history()

    @property
    def filtered_state(self) -> xr.Dataset:
        """`filtered_mean` and `filtered_sd` of the state now, with the parameters integrated out."""
        if not self._problem.others:
            return self._report.filtered_state()
        states = (
            (name, self._report.turned(number).filtered_state()) for number, name in enumerate(self._names)
        )
        parts = (
            state.rename({key: f"{name}_{key}" for key in state}).reset_coords(drop=True)
            for name, state in states
        )
        return xr.merge(parts, join="outer")

    def forecast(self, steps: int = 1, *, covariates: Any = None, times: Any = None) -> xr.DataTree:
        """`idata` with the group `predictions`: `<name>` and `<name>_state` for the next `steps` rows."""
        require_count(steps, "steps")
        idata = self.idata
        for number, arguments in enumerate(self._by_variable(covariates=covariates, times=times)):
            report = self._report.turned(number)
            learning, state, problem = report.learning, report.state, report.learning.problem
            n_values = max(DEFAULT_DRAWS, learning.settings.draws) * problem.n_series * steps
            require_memory(48 * n_values * problem.spec.description.layout.size, f"steps={steps:,}")
            problem, rows = unobserved_rows(problem, state.rows, steps, **arguments)
            report = report if problem is learning.problem else Report(learning.of(problem), state)
            _add(idata, "predictions", report.forecast(rows))
        return idata

    def save(self, path: str | os.PathLike) -> None:
        """Write a checkpoint. A file that is already there is replaced only by a complete one."""
        checkpoint.save(Path(path), self._problem, self._report.learning.settings, self._state)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike,
        model: pm.Model | None = None,
        *,
        cores: int | None = None,
        client: Any = None,
        progressbar: bool = True,
    ) -> Self:
        """Resume from a checkpoint of `model`. The data come from the checkpoint."""
        workers, learner = _workers(cores, client), cls.__new__(cls)
        problem, settings, state = checkpoint.load(Path(path), model)
        learner._report = Report(Learning(problem, settings, workers), state)
        learner.progressbar = progressbar
        return learner

    def __repr__(self) -> str:
        remark = ", approximate" * (self._report.learning.settings.method != "smc2")
        evidence = f"log evidence {self.log_evidence:.2f} +- {self.log_evidence_error:.2f}"
        return (
            f"<SMC2 of {', '.join(map(repr, self._names))}: {self.n_observations} rows, {evidence}{remark}>"
        )


def _first_count(problem: Problem, most: int, given: int | None) -> int:
    if not problem.spec.belief.is_noisy:
        return 1
    return (
        given
        or problem.spec.options.n_particles
        or (min(_FIRST_PARTICLES, most) if problem.size else _FIXED_PARTICLES)
    )


def _add(tree: xr.DataTree, group: str, variables: xr.Dataset) -> None:
    if group in tree.children:
        variables = xr.merge([tree[group].to_dataset(), variables], join="outer")
    tree[group] = xr.DataTree(variables)


def _workers(cores: int | None, client: Any) -> Workers:
    if cores is not None:
        require_count(cores, "cores")
    return Workers(cores, client)
