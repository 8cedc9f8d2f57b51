"""The weights of backward sampling, w_t f(x_{t+1} | x_t), as a routine for the smoother."""

import numpy as np

from pmc_smc.filters.programs.plain import LOG_WEIGHT, looking
from pmc_smc.machine.program import Program
from pmc_smc.model.description import Description, leaves
from pmc_smc.model.structure import gaussian_form, on_log_scale
from pmc_smc.symbolic.expr import Expr, Source
from pmc_smc.symbolic.matrices import as_array, normal_logpdf, substituted


def backward(model: Description, logged: tuple[int, ...]) -> Program:
    """For particles that hold the `logged` states as logarithms. Without a density it has no routine.

    The path drawn so far is read as the `TWIST` columns.
    """
    size = model.layout.size
    density = _log_move(on_log_scale(model)[0] if logged else model)
    routines = {} if density is None else {"look": looking(LOG_WEIGHT + density)}
    return Program(routines, model.n_parameters, model.n_data, size, logged_states=logged)


def _log_move(model: Description) -> Expr | None:
    size = model.layout.size
    following = leaves(Source.TWIST, size)
    if move := gaussian_form(model.transition):
        if move.loading.shape[1] < size:
            return None
        return normal_logpdf(following - move.mean, move.covariance, as_array(np.ones(size)))
    if model.log_transition is None:
        return None
    return substituted(
        model.log_transition, dict(zip(leaves(Source.OTHER, size), following, strict=True))
    ).item()
