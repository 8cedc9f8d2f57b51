"""`HiddenMarkov`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pmc_smc.data.covariates import Shared
from pmc_smc.model.graphs import Functions, as_tensor, shape_of
from pmc_smc.model.lowering.draws import SUM_TOLERANCE
from pmc_smc.variables.build import Built
from pmc_smc.variables.named.arguments import indexed, read_argument
from pmc_smc.variables.named.stationary import stationary
from pmc_smc.variables.request import Definition
from pmc_smc.variables.state_space import StateSpace


class HiddenMarkov(StateSpace):
    """HiddenMarkov(name, P, observation, initial=None): a state in 0..K-1 that moves by the rows of P.

    `observation(k)` gives the distribution in state k. `initial` holds the probabilities of x_0, and is
    the stationary distribution by default. In a panel it may have a row for each series. P may have time or
    the series as a first axis, or both, as (series or 1, time or 1, K, K). For a chain in continuous time
    with generator Q, give P as a function of the gap: `lambda dt: pt.linalg.expm(Q * dt)`. The default filter
    is "exact".
    """

    default_filter = "exact"

    @classmethod
    def _build(cls, name: str, *args: Any, shape: Any = None, **kwargs: Any) -> Built:
        """The first of P's three axes is time if it fits the rows, and otherwise the series."""
        given = dict(zip(("P", "observation", "initial"), args, strict=False)) | kwargs
        if callable(given.get("P")):
            return super()._build(name, *args, shape=shape, **kwargs)
        if len(given) < len(args) + len(kwargs) or "P" not in given:
            return super()._build(name, *args, shape=shape, **kwargs)  # It names what is wrong with the call.
        P = read_argument("P", given["P"], low=0, high=1, most_axes=4)

        def built_with(P: Variable) -> Built:
            start = (
                ()
                if given.get("initial") is None
                else shape_of(read_argument("initial", given["initial"], most_axes=2))
            )
            counts = {"P": shape_of(P)[0] if P.ndim == 4 else 1, "initial": start[0] if start[1:] else 1}
            has_size = shape or any(given.get(key) is not None for key in ("observed", "size"))
            size = {} if has_size or max(counts.values()) == 1 else {"size": max(counts.values())}
            built = super(HiddenMarkov, cls)._build(name, shape=shape, **given | size | {"P": P})
            for argument, count in counts.items():
                if count not in (1, built.n_series):
                    raise ValueError(
                        f"`{argument}` is given for {count} series, but {name} has {built.n_series}. "
                        "Give it once, or once for each series."
                    )
            return built

        if P.ndim != 3:
            return built_with(P)
        try:
            built = built_with(P)
        except ValueError as over_time:
            try:
                return built_with(indexed(P, np.s_[:, None]))
            except ValueError as by_series:
                raise ValueError(" ".join(dict.fromkeys(map(str, (over_time, by_series))))) from None
        if built.n_series == built.n_rows > 1:
            raise ValueError(
                f"`P` holds {built.n_rows} matrices, and {name} has as many series as rows. "
                "Give P[:, None] for one a series, or P[None] for one a row."
            )
        return built

    @staticmethod
    def _define(P: Any, observation: Callable[..., Any], initial: Any = None) -> Definition:
        over = P if callable(P) else None
        P = read_argument("P", over(as_tensor(1.0)) if over else P, 0, 1, most_axes=2 if over else 4)
        if P.ndim < 2 or shape_of(P)[-1] != shape_of(P)[-2]:
            raise ValueError(f"`P` has shape {shape_of(P)}. Give a square matrix with a row for each state.")
        _require_unit_sums("P", P)
        n_states, is_own = shape_of(P)[-1], P.ndim == 4 and shape_of(P)[0] > 1
        if P.ndim == 4:
            P = indexed(P, (np.s_[:] if is_own else 0, np.s_[:] if shape_of(P)[1] > 1 else 0))
        varying: dict[str, Any] = {"P": P if is_own else Shared(P)} if P.ndim == 3 + is_own else {}
        first = indexed(P, (np.s_[:],) * is_own + (0,)) if varying else P
        initial = (
            _stationary(first) if initial is None else read_argument("initial", initial, 0, 1, most_axes=2)
        )
        initial = indexed(initial, 0) if shape_of(initial)[:-1] == (1,) else initial
        if shape_of(initial)[-1:] != (n_states,):
            raise ValueError(
                f"`initial` has shape {shape_of(initial)}. Give {n_states} probabilities, one a state."
            )
        _require_unit_sums("initial", initial)

        def start(series: Variable) -> Variable:
            return pm.Categorical.dist(initial[series] if initial.ndim == 2 else initial)

        def move(k: Variable, series: Variable, **offered: Variable) -> Variable:
            if over:
                return pm.Categorical.dist(as_tensor(over(offered["dt"]))[k])
            return pm.Categorical.dist((offered["P"] if varying else P[series] if is_own else P)[k])

        return Definition(
            Functions(start, move, observation), {"P": P, "initial": initial}, covariates=varying
        )


def _stationary(P: Variable) -> Variable:
    """Of one matrix, or of each series' own."""
    n_states = shape_of(P)[-1]
    if P.ndim == 2:
        return stationary(P, n_states)
    for matrix in np.unique(P.data, axis=0) if isinstance(P, Constant) else ():
        stationary(pt.constant(matrix), n_states)  # Refuses one that has several.
    return pt.vectorize(lambda matrix: stationary(matrix, n_states), "(k,k)->(k)")(P)


def _require_unit_sums(name: str, value: Variable) -> None:
    if isinstance(value, Constant) and np.abs(value.data.sum(axis=-1) - 1).max() > SUM_TOLERANCE:
        raise ValueError(f"`{name}` has sums {value.data.sum(axis=-1)}. Make each row sum to 1.")
