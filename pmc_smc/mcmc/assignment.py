"""Which of a model's variables PMH should move."""

import math

import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pmc_smc.filters.estimator import has_gradient
from pmc_smc.mcmc.settings.leapfrog import Leaping
from pmc_smc.model.graphs import shape_of
from pmc_smc.variables.ops import SeriesNode
from pmc_smc.variables.terms import Term, is_seed, is_state_space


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


def suits_pmh(rv: Variable, model: pm.Model | None = None, has_grad: bool | None = None) -> bool:
    """Continuous variables that a filter depends on directly, and sometimes their hyperparameters too.

    A panel's hyperparameters need several moves for each of the series', and PMH gives them those for free.
    Under leapfrog proposals they move with their children, which takes the funnel out of the prior.
    Give either `has_grad`, as PyMC does when it assigns steps, or the `model`.
    """
    if "float" not in rv.dtype:
        return False
    filtered = [node for node in SeriesNode.living if is_seed(node.inputs[1])]
    fed = [node for node in filtered if rv in ancestors(node.inputs[2:])]
    if has_grad is None and model is not None:
        has_grad = not any(rv in term.parents for term in _filtered_terms(model))
    return any(node.op.spec.is_panel or not has_grad or _follows_gradient(node) for node in fed)


def _follows_gradient(node: SeriesNode) -> bool:
    """Whether a series has enough parameters for leapfrog proposals, and a gradient."""
    draws = (v for v in ancestors(node.inputs[2:]) if v.owner and isinstance(v.owner.op, RNGConsumerOp))
    size = sum(math.prod(shape_of(rv)) for rv in draws if "float" in getattr(rv, "dtype", ""))
    return size >= Leaping.fewest_coordinates and has_gradient(node.op.spec)
