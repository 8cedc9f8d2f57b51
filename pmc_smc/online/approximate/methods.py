"""The values of `SMC2(method=)`."""

import pymc as pm

from pmc_smc.filters.beliefs.belief import Integrates
from pmc_smc.online.approximate.approximation import Approximation
from pmc_smc.online.approximate.liu_west import LiuWest
from pmc_smc.online.approximate.particle_learning import ParticleLearning
from pmc_smc.online.approximate.variational import Variational
from pmc_smc.online.problem import Problem

METHODS: dict[str, type[Approximation] | None] = {
    "smc2": None,
    "liu-west": LiuWest,
    "particle-learning": ParticleLearning,
    "variational": Variational,
}


def problem_for(method: str, model: pm.Model | None, integrates: Integrates = Integrates.ALL) -> Problem:
    if method not in METHODS:
        raise ValueError(f"method={method!r} is not known. Choose one of {list(METHODS)}.")
    kind = METHODS[method]
    return (
        Problem(model, integrates, kind.needs_statistics, not kind.forgets)
        if kind
        else Problem(model, integrates)
    )
