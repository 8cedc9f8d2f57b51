"""Find a state at which the likelihood estimate is not zero."""

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.settings.search import Starting


def _progress(chain: Chain) -> float:
    """How many steps the filters got through."""
    if not np.isfinite(chain.output[0]):
        return -np.inf
    jobs = [loaded.jobs[series] for loaded, series in chain.filters]
    return sum(job["n_steps"] if job["failed_step"] < 0 else job["failed_step"] for job in jobs)


def find_start(chain: Chain, choices: list[Choice], rng: np.random.Generator) -> None:
    """Try more particles, then climb towards parameters at which the filters get further."""
    chain.reseed(choices, rng)
    while not np.isfinite(chain.log_density) and np.isfinite(chain.output[0]):
        if (
            max(choice.n_particles for choice in choices) >= Starting.most_particles
            or chain.run_costs.sum() > Starting.costliest_run
        ):
            break
        choices = [
            Choice(choice.method, min(Starting.particle_growth * choice.n_particles, Starting.most_particles))
            for choice in choices
        ]
        chain.reseed(choices, rng)
    if np.isfinite(chain.log_density):
        return

    reason, moved = _explain(chain), chain.position[: chain.target.size]
    best, furthest = moved.copy(), _progress(chain)
    choices = [
        Choice(choice.method, min(choice.n_particles, Starting.particles_in_attempts)) for choice in choices
    ]
    for _ in range(Starting.attempts):
        reach = np.exp(rng.uniform(*Starting.log_steps))
        reach *= np.where(rng.random(len(best)) < Starting.relative_share, 1 + np.abs(best), 1)
        moved[:] = best + reach * rng.standard_normal(len(best))
        chain.reseed(choices, rng)
        if np.isfinite(chain.log_density):
            return
        if _progress(chain) > furthest:
            best, furthest = moved.copy(), _progress(chain)
    moved[:] = best
    chain.reseed(choices, rng)
    if not np.isfinite(chain.log_density):
        raise ValueError(
            f"PMH found no start of positive likelihood, with more particles or at "
            f"{Starting.attempts} other points. "
            f"At the initial point {reason}; at the best point {_explain(chain)}. "
            "Check that observation against the model, or start nearer to the data with `initvals`."
        )


def _explain(chain: Chain) -> str:
    if not np.isfinite(chain.output[0]):
        return "the prior density is zero"
    unit = int(np.argmin(chain.units["loglik"]))
    likelihood = chain.likelihoods[np.searchsorted(chain.unit_ends, unit, side="right") - 1]
    return likelihood.estimator.explain_failure(*chain.filters[unit])
