"""Covariates may be blank where the likelihood does not read them, as the size of a survey not held."""

import numpy as np
import pandas as pd

from pmc_smc.data.observed import Labelled, locate
from pmc_smc.model.description import Description, leaves, observed_leaves
from pmc_smc.symbolic.expr import Expr, Source, substitute, walk


def require_complete(table: Labelled, name: str, needed: np.ndarray | bool = True) -> None:
    if (lacking := np.isnan(table.values) & needed).any():
        raise ValueError(
            f"covariate {name!r} is missing at {locate(table, lacking)}, where the model reads it. "
            "Fill it in, for example with .interpolate()."
        )


def without_blanks(
    table: Labelled, name: str, description: Description, seen: np.ndarray, moves: np.ndarray | bool = True
) -> np.ndarray:
    """The values of a covariate that has its rows first, with each blank that nothing reads filled in.

    `seen` tells which components are observed, as (row, series, component), and `moves` the rows and series
    whose transition counts. A blank takes the last value before it, so that all arithmetic stays finite.
    """
    if not np.isnan(table.values).any():
        return table.values
    covariate = description.covariates[name]
    columns = leaves(Source.COVARIATE, covariate.size, covariate.column)

    def read_by(expressions: list[Expr]) -> np.ndarray:
        reached = set(walk(expressions, _without_checks))
        return np.array([column in reached for column in columns])

    def read_when(flags: np.ndarray) -> np.ndarray:
        unseen = dict.fromkeys(observed_leaves(len(flags))[1][~flags], 0)
        guides = [description.lookahead, *(description.proposal.values if description.proposal else ())]
        return read_by(substitute([description.log_observation], unseen)) | (
            flags.any() & read_by([guide for guide in guides if guide is not None])
        )

    patterns, places = np.unique(seen.reshape(-1, seen.shape[2]), axis=0, return_inverse=True)
    needed = np.array([read_when(flags) for flags in patterns])[places.reshape(seen.shape[:2])]
    needed |= np.expand_dims(moves, -1) & read_by(list(description.transition.values))
    needed[0] |= read_by(list(description.initial.values))
    needed |= read_by(list(description.quantities.values if description.quantities else ()))
    needed |= bool(description.matrices)
    needed = needed if covariate.per_series else needed.any(axis=1)
    require_complete(table, name, needed.reshape(table.values.shape))
    filled = pd.DataFrame(table.values.reshape(len(seen), -1)).ffill().bfill().fillna(1.0)
    return filled.to_numpy(copy=True).reshape(table.values.shape)


def _without_checks(node: Expr) -> tuple[Expr, ...]:
    """PyMC checks the parameters of all components at once, which is no reading of those not seen."""
    is_check = node.op == "where" and node.args[2].op == "constant" and not np.isfinite(node.args[2].value)
    return node.args[1:] if is_check and Source.DATA not in node.args[0].sources else node.args
