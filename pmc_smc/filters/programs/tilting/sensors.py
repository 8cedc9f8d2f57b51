"""The observation density, split by component."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from pmc_smc.filters.programs.stand_ins import rebuilt
from pmc_smc.model.description import Description, observed_leaves
from pmc_smc.symbolic.expr import Expr, Source, every, walk, where
from pmc_smc.symbolic.matrices import as_array, substituted


def sensors_of(model: Description) -> list[Expr]:
    """The log density of each component that can be seen alone, and of each group that cannot."""
    seen = observed_leaves(model.n_observed)[1]
    groups = [*model.inseparable]
    groups += [
        range(i, i + 1) for i in range(len(seen)) if not any(i in group for group in model.inseparable)
    ]
    smooth = rebuilt(as_array([model.log_observation]), _alone)
    return [substituted(smooth, dict.fromkeys(np.delete(seen, group), 0)).item() for group in groups]


def _alone(node: Expr, *args: Expr) -> Expr | None:
    """A change that drops rounding, and the checks that a density shares with those of other states."""
    if node.op == "where" and args[2].op == "constant" and not np.isfinite(args[2].value):
        parts = walk([args[0]], lambda part: part.args if part.op == "logical_and" else ())
        own = _states_in(args[1])
        checks = (part for part in parts if part.op != "logical_and" and _states_in(part) <= own)
        return where(every(checks), *args[1:])
    return args[0] if node.op in ("trunc", "rint") and Source.STATE in node.sources else None


def _states_in(value: Expr) -> set[Expr]:
    return {node for node in walk([value]) if node.op == "leaf" and Source.STATE in node.sources}


def observed_blocks(model: Description) -> np.ndarray:
    """As (block, state): sets of states in which the density factorises. Unread states are in none."""
    reads = np.array([[state in own for state in model.states] for own in map(_states_in, sensors_of(model))])
    count, labels = connected_components(reads.T @ reads)
    return np.array([block for block in labels == np.arange(count)[:, None] if reads[:, block].any()])
