"""What PMH tells the user: its choices after warm-up, and whether the chain was stuck or noisy."""

from typing import Any

import numpy as np

from pmc_smc.filters.choice import Choice
from pmc_smc.filters.measure import Gauge
from pmc_smc.filters.simulation.strays import POINTS_CHECKED, may_stray, require_no_strays
from pmc_smc.filters.tuning import particles_for
from pmc_smc.mcmc.chain import Chain

_SUSPICIOUS_RUN = 60  # Rejections in a row. A healthy chain seldom has so many, so the noise is measured.
_STUCK_DRAWS = 100  # A run that spans so many draws shows in any summary, whatever its cause.
_NOISY, _QUIET = 3.0, 2.0  # Variances of the log-likelihood estimate: one to warn of, and one to advise.
_NOISE_RUNS = 16  # They give a variance to about a third, which is enough for advice.
_MOST_MEASURED = 20_000  # Particles. A larger count is extrapolated, to keep the warning quick.
_NUDGE = 1e-7  # Frees a chain from a start that is the only point at which some size is a whole number.


def require_valid_draws(chain: Chain, rng: np.random.Generator) -> None:
    """Raise if invalid draws touch the posterior, which the chain must have reached. It moves a little."""
    if not any(may_stray(likelihood.estimator.spec) for likelihood in chain.likelihoods):
        return
    outputs = []
    for _ in range(POINTS_CHECKED):
        chain.run(chain.kernel.sweeps_per_draw, rng)
        nudge = _NUDGE * (np.arange(len(chain.position)) < chain.target.size)
        outputs.append(chain.target.function(chain.position + nudge).copy())
    for likelihood in chain.likelihoods:
        estimator = likelihood.estimator
        require_no_strays(estimator.spec, estimator.data, list(map(likelihood.inputs, outputs)))


def describe_filters(choices: list[Choice]) -> str:
    counts = sorted({choice.n_particles for choice in choices})
    names = " and ".join(sorted({choice.method.filter for choice in choices}))
    particles = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
    return f"the {names} filter" + f" with {particles} particles" * (counts != [1])


def describe_tuning(chain: Chain) -> str:
    """The log line after warm-up."""
    moves = chain.kernel.sweeps_per_draw * sum(block.repeats for block in chain.kernel.blocks)
    is_correlated = 0 < chain.kernel.blocks[0].seeds_refreshed < chain.units["n_seeds"].max()
    block = chain.kernel.blocks[0]
    kind = "leapfrog" if block.leapfrog else "screened" if block.screen else "proposed"
    return (
        f"PMH: warm-up chose {describe_filters(chain.choices)} to estimate the likelihood. "
        f"Each draw follows {moves:,} {kind} move{'s' * (moves > 1)}."
    ) + " Successive estimates are correlated, which saves particles." * bool(is_correlated)


def describe_trouble(chain: Chain, longest_rejection: int, rng: np.random.Generator) -> str | None:
    """A warning for a chain with long runs of rejections, if noise caused them or they span many draws."""
    if longest_rejection < _SUSPICIOUS_RUN:
        return None
    run = f"PMH's longest rejection run was {longest_rejection:,} iterations"
    for likelihood, choices in zip(chain.likelihoods, chain.by_term(chain.choices), strict=True):
        renewed = chain.kernel.blocks[0].seeds_refreshed
        refreshed = renewed if renewed < likelihood.estimator.n_blocks else None
        gauge = Gauge(
            likelihood.estimator,
            [likelihood.inputs(chain.output)] * _NOISE_RUNS,
            rng,
            seeds_refreshed=refreshed,
        )
        combined: Any = np.sum if len(chain.kernel.blocks) == 1 and renewed else np.max
        method, count = choices[0].method, max(choice.n_particles for choice in choices)
        if (variance := combined(gauge.noise(choices))) > _NOISY:
            enough = particles_for(variance, count, method)
            while (
                enough < _MOST_MEASURED
                and (left := combined(gauge.noise([Choice(method, enough)] * len(choices)))) > _QUIET
            ):
                enough = particles_for(left, enough, method)
            untuned = ", or leave n_particles=None" * bool(likelihood.estimator.spec.options.n_particles)
            return (
                f"{run}: with {count:,} particles the log-likelihood estimate is too noisy (sd at least "
                f"{np.sqrt(variance):.1f}). Use about n_particles={enough}{untuned}."
            )
    if longest_rejection < _STUCK_DRAWS * chain.kernel.sweeps_per_draw:
        return None
    return f"{run}, so the chain was stuck and its draws may mislead. Call pmc_smc.diagnose for the cause."
