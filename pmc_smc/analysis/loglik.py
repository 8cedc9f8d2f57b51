"""`estimate_loglik`: run a model's filters at a point."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm

from pmc_smc.filters.beliefs.series import replicate_loglik
from pmc_smc.filters.choice import require_count
from pmc_smc.filters.estimator import Estimator
from pmc_smc.machine.limits import require_memory
from pmc_smc.variables.terms import find_terms


def estimate_loglik(
    point: Mapping[str, Any],
    *,
    replicates: int = 1,
    filter: str | None = None,
    n_particles: int | None = None,
    resampling: str | None = None,
    ess_threshold: float | None = None,
    noise: str | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
) -> np.ndarray:
    """`replicates` independent estimates of the log-likelihood of the model's state-space data.

    Their exponentials are unbiased. `point` maps free variables' names to values on their natural scale.
    Options that are not given are the distribution's own; an open particle count is tuned for an sd below 1.
    """
    require_count(replicates, "replicates")
    require_memory(16 * replicates, f"replicates={replicates:,}")
    rng, total = np.random.default_rng(random_seed), np.zeros(replicates)
    for term in find_terms(model):
        spec = term.spec_with(
            filter=filter,
            n_particles=n_particles,
            resampling=resampling,
            ess_threshold=ess_threshold,
            noise=noise,
        )
        inputs = term.inputs_at(point)
        estimator = Estimator(spec, term.observed, inputs.times)
        total += replicate_loglik(estimator, inputs, replicates, rng)
    return total
