"""`PMH`, the step method."""

import functools
import logging
import math
import multiprocessing
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning, WarningType
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import Competence, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator, get_value_vars_from_user_vars
from pytensor.graph.basic import Variable
from threadpoolctl import ThreadpoolController

from pmc_smc.filters.choice import require_count
from pmc_smc.mcmc.adaptation.filter_choice import first_choices
from pmc_smc.mcmc.adaptation.stages import Stage
from pmc_smc.mcmc.adaptation.warmup import Warmup
from pmc_smc.mcmc.assignment import seeds_of, suits_pmh
from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.kernel.blocks import Kernel, find_kernel, joint_kernel
from pmc_smc.mcmc.kernel.proposals import BlockProposal
from pmc_smc.mcmc.long_runs import narration
from pmc_smc.mcmc.long_runs.cores import cores_per_chain, lent
from pmc_smc.mcmc.long_runs.encoding import as_stored
from pmc_smc.mcmc.long_runs.gathering import gathered
from pmc_smc.mcmc.long_runs.narration import Narrator, Pace, logger
from pmc_smc.mcmc.long_runs.reuse import KeptTuning, data_digest, homing, register
from pmc_smc.mcmc.long_runs.snapshots import STAT, Journal, Point
from pmc_smc.mcmc.panel.chain import chain_for
from pmc_smc.mcmc.panel.warmup import PanelWarmup
from pmc_smc.mcmc.reports import describe_filters, describe_trouble, describe_tuning, require_valid_draws
from pmc_smc.mcmc.starting import find_start
from pmc_smc.mcmc.target import Target
from pmc_smc.model.pymc_hooks import Step, amend_traces
from pmc_smc.variables.terms import is_seed

_TRANSIENT = ("_chain", "_plan", "_warmup", "_journal", "_narrator")
_USUAL_SWEEPS_PER_COORDINATE = 0.7  # In a draw. It serves only to guess the time before warm-up has ended.


@dataclass_state
class PMHState(StepMethodState):
    tune: bool
    kernel: Kernel | None  # None until warm-up has ended. The filter's settings are in the seed.
    tuning: KeptTuning | None
    proposal: BlockProposal | None
    iterations: int | None
    draws_done: int  # Tuning draws included.
    next_snapshot: int
    rejections: np.ndarray | None  # Each block's current run of them, at the last snapshot.
    longest_rejection: int


class PMH(Step):
    """Particle Metropolis-Hastings. `pm.sample()` picks it by itself for a state-space model.

    It moves the parameters on their unconstrained scale, together with the filter's seed, and is exact for
    any number of particles. All tuning ends with warm-up. To get the textbook algorithm, give `proposal_cov`
    and `iterations=1` here, and `filter` and `n_particles` to the distribution.

    A step that is used again keeps its tuning, unless `pm.set_data` has changed the data.

    Parameters
    ----------
    vars
        Continuous variables to move; by default those that the filters depend on. Seeds are always included.
    proposal_cov
        A fixed covariance for a Gaussian random walk on the unconstrained scale, in the order of `vars`.
        A number or a vector gives variances.
    iterations
        Metropolis-Hastings iterations in each draw. None tunes it.
    """

    name = "pmh"
    default_blocked = True
    default_tune_steps = 100
    state_class = PMHState
    shown_stats: ClassVar[dict[str, tuple[str, str]]] = {
        "pmh_acceptance_rate": ("Accept", ".2f"),
        "pmh_loglik": ("Log-lik", ".1f"),
        "pmh_n_particles": ("Particles", "d"),
    }
    stats_dtypes_shapes: ClassVar[dict[str, tuple]] = {
        "pmh_acceptance_rate": (np.float64, []),
        "pmh_loglik": (np.float64, []),
        "pmh_filter": (np.int64, []),
        "pmh_n_particles": (np.int64, []),
        "pmh_iterations": (np.int64, []),
        "pmh_filter_runs": (np.int64, []),
        "pmh_rejection_run": (np.int64, []),
        STAT: (np.dtypes.StringDType(), []),
        "warning": (SamplerWarning, None),
    }

    def __init__(
        self,
        vars: Sequence[Variable] | Variable | None = None,
        *,
        proposal_cov: Any = None,
        iterations: int | None = None,
        model: pm.Model | None = None,
        rng: Any = None,
        initial_point: Point | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
    ) -> None:
        model = pm.modelcontext(model)
        seeds = seeds_of(model)
        chosen = [rv for rv in model.free_RVs if suits_pmh(rv, model)] if vars is None else vars
        moved = [value for value in get_value_vars_from_user_vars(chosen, model) if value not in seeds]
        if discrete := [value.name for value in moved if "float" not in value.dtype]:
            raise ValueError(
                f"PMH moves continuous variables only. Leave {discrete} to a Gibbs or Metropolis step."
            )
        if iterations is not None:
            require_count(iterations, "iterations")
        point = initial_point or model.initial_point()
        self.vars, self.iterations, self.rng = [*moved, *seeds], iterations, get_random_generator(rng)
        self.target = Target(model, moved, point)
        self.proposal = None if proposal_cov is None else _fixed_walk(proposal_cov, self.target.size)
        self._has_company = len(self.vars) < len(model.value_vars)
        self.tuning: KeptTuning | None = None
        self._name, self._usual_start = register(self), self.target.flatten(point)[: self.target.size]
        self._may_speak, self._cores = True, 1
        self.setup_chain(self.rng, 0, 0)
        with Narrator("PMH", lambda: ("compiling the model's filters", None), True).watching():
            Chain(self.target, self.target.flatten(point)).compile()  # Once, before any worker is forked.

    def __getstate__(self) -> dict[str, Any]:
        # A worker knows nothing of the `quiet` and `cores` that pm.sample was given.
        asked = {"_may_speak": logger.isEnabledFor(logging.INFO), "_cores": cores_per_chain() or 1}
        return vars(self) | dict.fromkeys(_TRANSIENT) | asked

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        if self.tuning and self.tuning.data != data_digest(self.target):
            self.tuning = None
        self.kernel = self.tuning.kernel if self.tuning else None
        self.tune, self.draws_done, self.next_snapshot, self.longest_rejection = bool(tune), 0, tune, 0
        self.rejections: np.ndarray | None = None
        self._chain: Chain | None = None
        self._left_at: list[bytes] = []
        self._plan: Stage[Kernel] | None = None
        self._timed_from: tuple[float, int] | None = None
        self._cores = cores_per_chain() or self._cores
        self.target.follow_data()
        self._journal = Journal(self, tune, draws)
        chain = "".join(f", chain {index}" for index in self._journal.run.spawn_key[-1:])
        self._subject, self._narrator = f"PMH{chain}", cast(Narrator, None)

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        self._narrator = self._narrator or Narrator(self._subject, self._status, self._may_speak)
        start = "" if self.draws_done else self._journal.start(point)
        with nullcontext() if self.kernel and self._chain else self._narrator.watching():
            chain = self._follow(point)
            with lent(self._cores, chain):
                message = self._move(chain)
        moves, accepted, filter_runs, longest_rejection = map(int, chain.counters.tolist())
        if not self.tune:
            self.longest_rejection = max(self.longest_rejection, longest_rejection)
        chain.shift_seeds(self.rng)
        if self._has_company:
            chain.share_estimate()
        stats = {
            "pmh_acceptance_rate": accepted / max(moves, 1),
            "pmh_loglik": float(chain.record["loglik"]),
            "pmh_filter": chain.choices[0].method.kind.code,
            "pmh_n_particles": max(choice.n_particles for choice in chain.choices),
            "pmh_iterations": moves,
            "pmh_filter_runs": filter_runs,
            "pmh_rejection_run": longest_rejection,
        }
        point = point | self.target.unflatten(chain.position, chain.seeds)
        self._left_at = self.target.fingerprint(point)
        self.draws_done += 1
        state = f"{start} {self._snapshot(chain, point)}".strip()
        if message and self.tuning:
            state = homing(state, self._name, self.tuning)
        # These checks come after the snapshot, so that a resumed run equals one that never ended here.
        if not self.tune and self.draws_done == self._journal.stop:
            if self._plan is None:  # There was no warm-up, whose end checks them.
                require_valid_draws(chain, self.rng)
            message, self._left_at = self._warn(chain) or message, []
        self._narrator.speak_if_due()
        return point, [stats | {STAT: state, "warning": message}]

    def _move(self, chain: Chain) -> SamplerWarning | None:
        """Make one draw. The one that ends warm-up gives a message."""
        chain.counters.fill(0)
        if self.kernel is None:
            with _openblas().limit(limits=1):
                self._warm_up(chain)
            return self.kernel and SamplerWarning(WarningType.BAD_PARAMS, describe_tuning(chain), "info")
        if chain.kernel is not self.kernel:
            chain.load(self.kernel)
            chain.blocks["rejections"] = 0 if self.rejections is None else self.rejections
        idle = self.tune and not self.target.context and not self.iterations
        if not (idle or self._timed_from):
            self._timed_from = narration.now(), self.draws_done
        chain.run(1 if idle else self.kernel.sweeps_per_draw, self.rng)
        return None

    def _snapshot(self, chain: Chain, point: Point) -> str:
        draw, journal = self.draws_done - 1, self._journal
        if self.kernel is None or not (draw >= self.next_snapshot or journal.is_milestone(draw)):
            return ""
        self.rejections = chain.blocks["rejections"].copy()
        if draw >= self.next_snapshot:
            self.next_snapshot += journal.interval(point, self.kernel.sweeps_per_draw * chain.sweep_cost())
        return journal.write(draw, point, (float(chain.output[0]), float(chain.record["loglik"])))

    def _status(self) -> tuple[str, float | None]:
        """What the chain is doing, and the seconds that it needs: measured, or else by the cost model."""
        chain, tune, done = self._chain, self._journal.run.tune, self.draws_done
        if chain is None or not (self.kernel or self._plan):
            return "looking for a point of positive likelihood", None
        draws, left = self._journal.stop - tune, self._journal.stop - done
        doing = "warming up" if self.tune else f"{done - tune:,} of {draws:,} draws made"
        if self._timed_from and done > self._timed_from[1]:
            return doing, left * (narration.now() - self._timed_from[0]) / (done - self._timed_from[1])
        sweep = (self._warmup.pace if self._plan else Pace()).seconds(chain.sweep_cost())
        if self.kernel:
            return doing, min(left, draws) * self.kernel.sweeps_per_draw * sweep
        size = max(len(block.coordinates) for block in chain.kernel.blocks)
        per_draw = self.iterations or 1 + _USUAL_SWEEPS_PER_COORDINATE * size
        choices, filters = chain.choices[:], chain.filters[:1]  # The chain's thread may be filling them in.
        for loaded, series in filters:  # The search begins on the first rows.
            sweep *= loaded.n_steps / loaded.jobs["n_steps"][series]
        doing += f", for now on {describe_filters(choices)}" if choices else ""
        # Searches and trials of filters are as likely to be under half done as over.
        return doing, (self._sweeps_left(chain) + draws * per_draw) * sweep + self._warmup.pace.untimed()

    def _follow(self, point: Point) -> Chain:
        """The chain, at `point`. The estimate is held unless another step has changed its inputs."""
        if self._chain is not None and self.target.fingerprint(point) == self._left_at:
            self._chain.reclaim_filters()
            return self._chain
        position = self.target.flatten(point)
        if self._chain is None:
            self._chain = chain_for(self.target, position)
            if self.kernel is None:
                return self._start(self._chain)
            if self.tuning and not self.draws_done:
                return self._start_tuned(self._chain, self.tuning)
        self._chain.move_to(position, self.target.flatten_seeds(point))
        return self._chain

    def _start(self, chain: Chain) -> Chain:
        estimators = [likelihood.estimator for likelihood in chain.likelihoods]
        untuned = [estimator.spec.choice() for estimator in estimators for _ in range(estimator.n_series)]
        find_start(chain, first_choices(chain, self.rng) if self.tune else untuned, self.rng)
        chain.load(self._first_kernel(chain))
        if not self.tune or (self.proposal and self.target.leaves_nothing_open() and self.iterations):
            self.kernel = chain.kernel
        return chain

    def _start_tuned(self, chain: Chain, tuning: KeptTuning) -> Chain:
        """Where warm-up ended, unless `initvals` says otherwise."""
        if np.array_equal(moved := chain.position[: self.target.size], self._usual_start):
            moved[:] = tuning.position[: self.target.size]
        chain.seeds[:] = tuning.seeds
        chain.settle()
        find_start(chain, chain.choices, self.rng)
        return chain

    def _first_kernel(self, chain: Chain) -> Kernel:
        if self.proposal:
            kernel = joint_kernel(self.target.size, len(chain.units)).with_proposals([self.proposal])
        elif self.tune and self.target.is_large_panel:  # Its warm-up finds the blocks far faster.
            kernel = joint_kernel(0, len(chain.units))
        else:
            kernel = find_kernel(self.target, chain.position, len(chain.units))
        return replace(kernel, sweeps_per_draw=self.iterations or 1)

    def _warm_up(self, chain: Chain) -> None:
        """Run this draw's share of warm-up, and all that is left of it on the last tuning draw."""
        if self._plan is None:
            kind = PanelWarmup if self.target.is_large_panel else Warmup
            self._warmup = kind(chain, self.rng, fits_proposals=self.proposal is None)
            self._plan = self._warmup.plan(chain.kernel)
            self._wanted = next(self._plan)
        draws = 0.8 * (self._journal.run.tune - self.draws_done - 1)
        budget = math.ceil(self._sweeps_left(chain) / draws) if draws >= 1 and self.tune else math.inf
        try:
            while budget > 0:
                allowed = int(min(budget, self._wanted))
                budget -= allowed
                self._wanted = self._plan.send(allowed)
        except StopIteration as finished:
            sweeps = self.iterations or finished.value.sweeps_per_draw
            self.kernel = as_stored(replace(finished.value, sweeps_per_draw=sweeps))
            chain.load(self.kernel)
            require_valid_draws(chain, self.rng)
            origin = data_digest(self.target), self._journal.run.spawn_key
            self.tuning = KeptTuning(self.kernel, chain.position.copy(), chain.seeds.copy(), *origin)

    def _sweeps_left(self, chain: Chain) -> float:
        """Of warm-up, roughly."""
        done = self._warmup.sweeps_done
        return max(self._warmup.expected_sweeps(chain.kernel) - done, done / 2)

    def _warn(self, chain: Chain) -> SamplerWarning | None:
        trouble = describe_trouble(chain, self.longest_rejection, self.rng)
        if trouble and multiprocessing.parent_process():
            return SamplerWarning(WarningType.BAD_ACCEPTANCE, trouble, "warn")  # PyMC logs it in the parent.
        if trouble:
            warnings.warn(trouble, RuntimeWarning, stacklevel=2)
        return None

    @staticmethod
    def competence(var: Variable, has_grad: bool) -> Competence:
        suits = is_seed(var) or suits_pmh(var, has_grad=has_grad)
        return Competence.IDEAL if suits else Competence.INCOMPATIBLE


@functools.cache
def _openblas() -> ThreadpoolController:
    """Its threads spin after each of warm-up's small products, and PyMC does not limit them under fork."""
    return ThreadpoolController().select(internal_api="openblas")


def _fixed_walk(covariance: Any, size: int) -> BlockProposal:
    covariance = np.asarray(covariance, dtype=float)
    if covariance.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"proposal_cov has shape {covariance.shape}. PMH moves {size} values, so give ({size}, {size})."
        )
    covariance = covariance if covariance.ndim == 2 else covariance * np.eye(size)
    if not np.allclose(covariance, covariance.T) or not np.all(np.linalg.eigvalsh(covariance) > 0):
        raise ValueError("proposal_cov is not symmetric and positive definite. Give a covariance matrix.")
    return BlockProposal(np.linalg.cholesky(covariance))


STEP_METHODS.append(PMH)
amend_traces(gathered)
