"""`exact_model`: the same model with the Kalman or forward likelihood."""

from dataclasses import replace

import pymc as pm
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph
from pymc.pytensorf import toposort_replace

from pmc_smc.variables.ops import NO_SEED, StateSpaceRV
from pmc_smc.variables.terms import is_state_space


def exact_model(model: pm.Model | None = None) -> pm.Model:
    """A copy of `model` in which every state-space variable uses its exact filter, so NUTS can sample it.

    The model must be linear Gaussian or hidden Markov, however it was written.
    """
    model = pm.modelcontext(model).root
    series = [rv for rv in model.basic_RVs if is_state_space(rv)]
    if not series:
        raise ValueError("The model has no state-space variable, so there is no filter to replace.")
    for rv in series:
        if reason := rv.owner.op.spec.derived.objection("exact"):
            raise ValueError(
                f"{rv.name!r} has no exact likelihood, which {reason}. Sample the model itself, with PMH."
            )

    # PyMC will not copy a model that has initial values, so they are carried over by name.
    bare = object.__new__(pm.Model)
    vars(bare).update(vars(model), rvs_to_initial_values=dict.fromkeys(model.rvs_to_initial_values))
    graph, copies = fgraph_from_model(bare)
    seeds = {copies[seed] for rv in series if (seed := rv.owner.inputs[1]) in model.free_RVs}
    replacements = []
    for rv in series:
        old = copies[rv].owner.inputs[0]
        op = old.owner.op
        spec = replace(op.spec, options=replace(op.spec.options, filter="exact"))
        replacements.append((old, StateSpaceRV.build(spec, op.name, NO_SEED, *old.owner.inputs[2:])))
    toposort_replace(graph, replacements, reverse=True)
    for seed in seeds:
        graph.remove_output(graph.outputs.index(seed))
    exact = model_from_fgraph(graph, mutate_fgraph=True)
    order = [rv.name for rv in model.free_RVs]
    exact.free_RVs.sort(key=lambda rv: order.index(rv.name))
    for rv in exact.free_RVs:
        exact.set_initval(rv, model.rvs_to_initial_values[model[rv.name]])
    return exact
