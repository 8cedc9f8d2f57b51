"""The routines of the smoother, which reads the path drawn so far as columns after the covariates.

look   the log weights of backward sampling, w_t f(x_{t+1} | x_t), where the move has a density f
tie    w_t among the particles that equal the path's own at t, which all share one f, known or not
score  the log weight that the filter would give each step of the path that is marked by NaN
"""

from dataclasses import replace

import numpy as np

from pmc_smc.filters.programs.plain import LOG_WEIGHT, Proposal, looking
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.routine import Loop, Routine
from pmc_smc.model.description import Description, leaves
from pmc_smc.model.structure import gaussian_form, on_log_scale
from pmc_smc.symbolic.expr import Expr, Source, equal, every, where
from pmc_smc.symbolic.matrices import as_array, normal_logpdf, substituted


def backward(model: Description, forward: Program, *, conditional: bool = False) -> Program:
    """For runs of the filter `forward`. Only `conditional` runs need `tie` and `score`."""
    if (
        forward.n_states != model.layout.size
    ):  # A belief depends on the whole past, so a path keeps its lineage.
        return replace(forward, routines={})
    size, first = model.layout.size, sum(covariate.size for covariate in model.covariates.values())
    (*path, gain), before = (
        leaves(Source.COVARIATE, size + 1, first),
        leaves(Source.COVARIATE, size, first, 1),
    )
    on_path = dict(zip(leaves(Source.OTHER, size), path, strict=True))
    density, move = (
        _log_move(on_log_scale(model)[0] if forward.logged_states else model),
        forward.routines["move"],
    )
    if model.layout.hidden:  # A shift of lags is no Gaussian move, and its density is on the natural scale.
        density = None if forward.logged_states else model.log_transition
    routines = {}
    if density is not None:
        routines["look"] = looking(LOG_WEIGHT + substituted(density, on_path).item())
    if conditional and density is not None and isinstance(move, Proposal):
        score = substituted(move.log_weight, on_path | dict(zip(model.states, before, strict=True))).item()
        scored = where(equal(gain, gain), gain, where(score < np.inf, score, -np.inf))
        routines["score"] = Routine(Loop.STEPS, {gain: scored})
    elif conditional and all(model.layout.integer):
        routines["tie"] = looking(
            where(every(map(equal, model.states, before, strict=True)), LOG_WEIGHT, -np.inf)
        )
    return Program(routines, model.n_parameters, model.n_data, size, logged_states=forward.logged_states)


def _log_move(model: Description) -> Expr | None:
    """The log density of a move from `STATE` to `OTHER`."""
    size = model.layout.size
    if move := gaussian_form(model.transition):
        if move.loading.shape[1] < size:
            return None
        gap = leaves(Source.OTHER, size) - move.mean
        return model.log_move(normal_logpdf(gap, move.covariance, as_array(np.ones(size))), model.idles)
    return model.log_transition
