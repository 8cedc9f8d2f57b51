"""Walk the few coordinates on which the approximation's error is most likely to depend.

That error is small for some values of a model's scales and large for others. Under Student t errors it goes
from nothing to tens of nats as the states take over from the errors. Trajectories shun a region where the
approximation is too low, so a chain can miss it and still look well. A walk follows the filter alone, and
finds it. The few coordinates are then left to walks, and trajectories move the rest with those held.
"""

from dataclasses import replace

import numpy as np

from pmc_smc.mcmc.adaptation.stages import Runner, Stage
from pmc_smc.mcmc.kernel.blocks import ALL_SEEDS, Kernel
from pmc_smc.mcmc.leapfrog.proposal import Basin
from pmc_smc.mcmc.leapfrog.surface import State
from pmc_smc.mcmc.loop.chain_records import Task
from pmc_smc.mcmc.settings.leapfrog import Walking
from pmc_smc.mcmc.target import Target


def few_coordinates(target: Target) -> np.ndarray:
    """Those of the smallest variables, and first the ones with bounds, which scales have."""
    sizes = [target.places[variable.name].size for variable in target.moved]
    ranks = np.repeat(sizes, sizes) * np.where(target.reparam.rates, 1, Walking.if_unbounded)
    count = np.clip(np.sum(ranks <= Walking.most_coordinates), 2, Walking.most_coordinates)
    return np.argsort(ranks, kind="stable")[:count]


def refit_walk(basin: Basin, few: np.ndarray, visited: np.ndarray | None = None) -> Basin:
    """Steps as wide as the few have been seen to spread. The rest follow by the metric's regression."""
    covariances = basin.root @ basin.root[few].T
    spread = covariances[few]
    if visited is not None:
        spread = np.cov(visited[:, few].T) + Walking.least_spread * spread
    return replace(basin, walk=covariances @ np.linalg.solve(covariances[few], np.linalg.cholesky(spread)))


def misses_mass(runner: Runner, kernel: Kernel, basin: Basin) -> Stage[bool]:
    """Whether the approximation is far too low at some likely point, by the walks that `kernel` makes.

    Each leg of the search starts where the one before it found the largest error.
    """
    chain, rng, afresh = runner.chain, runner.rng, kernel.with_block(seeds_refreshed=ALL_SEEDS)
    for leg in range(Walking.most_legs):
        states, trials = yield from runner.run(kernel, Walking.leg)
        assert chain.leapfrog is not None
        ends = State(np.array([move.end.row for move in chain.leapfrog.tried]))
        expected = ends.loglik + ends.point @ basin.correction
        if not leg:
            lowest = np.median(states.log_densities) - Walking.unlikely
        likely = np.flatnonzero(np.isfinite(expected) & (trials.log_densities > lowest))
        if len(likely) < Walking.suspects:
            return False
        suspects = likely[np.argsort((trials.logliks - expected)[likely])[-Walking.suspects :]]
        # They were picked for their luck too. The first trials show the usual error.
        chosen = np.repeat([suspects, likely[: Walking.suspects]][: 1 if leg else 2], Walking.repeats)
        gaps = chain.visit(afresh, ends.position[chosen], Task.SURVEY, rng).logliks - expected[chosen]
        gaps = np.nan_to_num(gaps, nan=-np.inf).reshape(-1, Walking.suspects, Walking.repeats)
        if not leg:
            usual = np.median(gaps[1])
        if np.median(gaps[0]) > usual + Walking.largest_gap:
            return True
        if gaps[0].max() < usual + Walking.least_gap:
            return False
        worst = suspects[np.argmax(np.median(gaps[0], axis=1))]
        chain.visit(afresh, ends.position[[worst]], Task.JUMP, rng)
    return False
