"""Choose the filters of a large panel from a few of its series.

The series are ranked by how hard they look, and cut into tiers that grow geometrically. Each tier gets
what tuning and its audit choose for the hardest few. Tuning is asked for quieter filters until the noise
that the shared parameters bear, which adds up over the series, is small.
"""

from dataclasses import dataclass, field

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.measure import Gauge
from pmc_smc.filters.spec import Inputs
from pmc_smc.filters.tuning import Pilot
from pmc_smc.mcmc.panel.chain import PanelChain
from pmc_smc.mcmc.settings.panel import Tiers
from pmc_smc.mcmc.starting import find_start


@dataclass
class PanelFilterChooser:
    chain: PanelChain
    rng: np.random.Generator
    _fewest: dict[tuple[int, int], dict[str, float]] = field(default_factory=dict)  # See `Pilot.fewest`.

    def __post_init__(self) -> None:
        self._loads = np.full(len(self.chain.likelihoods), Tiers.first_load)

    def choose(self, outputs: list[np.ndarray], final: bool) -> None:
        """Restart the chain on filters that suit each series alone, at these outputs of the target."""
        chain, choices = self.chain, list[Choice]()
        for term, (likelihood, own) in enumerate(
            zip(chain.likelihoods, chain.by_term(chain.choices), strict=True)
        ):
            estimator, points = likelihood.estimator, list(map(likelihood.inputs, outputs))
            ranked, own = self._ranked(estimator, points[-1], own), list(own)
            ends = Tiers.piloted * Tiers.tier_growth ** np.arange(
                np.log(len(own) / Tiers.piloted) / np.log(Tiers.tier_growth)
            )
            spec, methods = estimator.spec, estimator.spec.methods()
            for tier, members in enumerate(np.split(ranked, ends.astype(int))):
                few = members[: Tiers.piloted]
                gauge = Gauge(
                    estimator.of_series(few),
                    [_of_series(p, few) for p in points],
                    self.rng,
                    self._loads[term],
                )
                pilot = Pilot(gauge, final, fewest=self._fewest.setdefault((term, tier), {}))
                chosen = pilot.choose([own[few[0]]] * len(few), methods).choices
                # A variable's paths are read in one way, so all its series' particles must hold the same.
                held = type(spec.belief_of(chosen[0].method))
                methods = [method for method in methods if type(spec.belief_of(method)) is held]
                typical = sorted(chosen, key=lambda choice: choice.n_particles)[len(few) // 2]
                for rank, series in enumerate(members):
                    own[series] = chosen[rank] if rank < len(few) else typical
            choices += own
        find_start(chain, choices, self.rng)

    def _ranked(self, estimator: Estimator, inputs: Inputs, choices: list[Choice]) -> np.ndarray:
        """The series from the hardest: by noise for each particle, and by any height that a referee finds."""
        referee = [Choice(estimator.spec.referee(fitted=True), Tiers.referee_particles)] * len(choices)
        own = estimator.replicate(inputs, choices, Tiers.ranking_runs, self.rng)
        found = estimator.replicate(inputs, referee, 2, self.rng).min(axis=0)
        with np.errstate(invalid="ignore"):
            noise = own.var(axis=0) + 2 * np.maximum(found - own.max(axis=0), 0)
        return np.argsort(-np.nan_to_num(noise * [c.n_particles for c in choices], nan=np.inf), kind="stable")

    def choose_for_moves(self, outputs: list[np.ndarray], root: np.ndarray, final: bool) -> None:
        """As `choose`, until moves of theta are quiet too. `root` is a square root of its covariance."""
        chain = self.chain
        for _ in range(Tiers.most_choices):
            self.choose(outputs, final)
            steps = np.sqrt(2) * self.rng.standard_normal((Tiers.noise_points, len(root))) @ root.T
            noises = np.mean([seed_noises(chain, chain.theta + step, self.rng) for step in steps], axis=0)
            noises[[bool(own.estimator.spec.n_particles) for own in chain.likelihoods]] = 0
            if noises.sum() < Tiers.tolerable:
                return
            self._loads[np.argmax(noises)] *= np.clip(noises.sum() / Tiers.tolerable, *Tiers.load_growth) ** 2


def seed_noises(chain: PanelChain, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each state-space variable, the variance that its seeds add to a move to `theta`."""
    there, seeds = chain.carried(theta), chain.fresh_seeds(rng)
    again = chain.logliks(there.output, seeds) - chain.logliks(chain.output, seeds)
    gaps = np.nan_to_num(there.logliks - chain.units["loglik"] - again).clip(
        -Tiers.largest_gap, Tiers.largest_gap
    )
    return np.array([own @ own / 2 for own in chain.by_term(gaps)])


def _of_series(inputs: Inputs, series: np.ndarray) -> Inputs:
    covariates = inputs.covariates[series] if len(inputs.covariates) > 1 else inputs.covariates
    times = inputs.times[series] if inputs.times.ndim > 1 else inputs.times
    return Inputs(inputs.parameters[series], covariates, times)
