"""Which of a model's variables PMH should move."""

import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pmc_smc.variables.terms import Term, is_state_space


def _filtered_terms(model: pm.Model) -> list[Term]:
    terms = (Term(model, rv) for rv in model.observed_RVs if is_state_space(rv))
    return [term for term in terms if term.seed is not None]


def seeds_of(model: pm.Model) -> list[Variable]:
    """The value variables of the filters' seeds."""
    model_seeds = [term.seed for term in _filtered_terms(model)]
    if not model_seeds:
        raise ValueError(
            "PMH needs an observed state-space variable with a particle filter, and this model has none. "
            "With an exact filter, call pm.sample() and it will use NUTS."
        )
    return [model.rvs_to_values[seed] for seed in model_seeds if seed in model.free_RVs]


def suits_pmh(rv: Variable, model: pm.Model | None, has_grad: bool | None = None) -> bool:
    """Continuous variables that a filter depends on directly, and in a panel their hyperparameters too.

    A panel's hyperparameters need several moves for each of the series', and PMH gives them those for free.
    Under `pm.sample(model=m)` there is no model to ask, so the distribution has left a tag on its ancestors.
    """
    if "float" not in rv.dtype:
        return False
    if model is None or rv not in model.free_RVs:
        role = getattr(rv.tag, "feeds_filter", "")
    else:
        fed = [term for term in _filtered_terms(model) if rv in ancestors(term.arguments)]
        role = "panel" if any(term.spec.is_panel for term in fed) else "series" if fed else ""
        has_grad = not any(rv in term.parents for term in fed) if has_grad is None else has_grad
    return role == "panel" or (role == "series" and not has_grad)
