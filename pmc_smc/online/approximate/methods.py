"""The values of `SMC2(method=)`."""

from pmc_smc.filters.beliefs.belief import Integrates
from pmc_smc.online.approximate.approximation import Approximation
from pmc_smc.online.approximate.liu_west import LiuWest
from pmc_smc.online.approximate.particle_learning import ParticleLearning
from pmc_smc.online.approximate.variational import Variational
from pmc_smc.online.problem import Problem
from pmc_smc.variables.terms import Term

METHODS: dict[str, type[Approximation] | None] = {
    "smc2": None,
    "liu-west": LiuWest,
    "particle-learning": ParticleLearning,
    "variational": Variational,
}


def problem_for(method: str, terms: list[Term], number: int, integrates: Integrates) -> Problem:
    if method not in METHODS:
        raise ValueError(f"method={method!r} is not known. Choose one of {list(METHODS)}.")
    if (kind := METHODS[method]) is None:
        return Problem(terms, number, integrates)
    if len(terms) > 1:
        raise NotImplementedError(
            f"method={method!r} follows one state-space variable, and the model has "
            f'{[term.name for term in terms]}. Join them in a panel or a vector observation, or use "smc2".'
        )
    return Problem(terms, number, integrates, kind.needs_statistics, kind.forgets)
