"""A model's parameters as one unconstrained vector, and the way back to the user's scale."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.basic import Variable

from pmc_smc.model.flat_function import FlatFunction
from pmc_smc.model.graphs import as_tensor, shape_of
from pmc_smc.variables.terms import flat_function, is_seed

_ROUNDED = 0.02  # Probabilities that were rounded for a start may miss a sum of one by this much.
_NUDGE = 1e-6  # For central differences, whose error is then about 1e-10.


class Coordinates:
    """The continuous free variables of `model`. An entry is one number of one of them, on its own scale."""

    def __init__(self, model: pm.Model) -> None:
        self.model, self.rvs = model, [rv for rv in model.free_RVs if not is_seed(rv)]
        if not self.rvs:
            raise ValueError(
                "The model has no parameters to estimate. Use estimate_loglik({}) for its value."
            )
        if discrete := [rv.name for rv in self.rvs if "float" not in rv.dtype]:
            raise ValueError(
                f"Only continuous parameters can be maximised over, and {discrete} are discrete. "
                "Fix them with pm.do, and compare the maxima."
            )
        self.values = [model.rvs_to_values[rv] for rv in self.rvs]
        self.initial_point = model.initial_point(0)
        self.initial = self.flatten(self.initial_point)
        self.is_transformed = np.repeat(
            [model.rvs_to_transforms[rv] is not None for rv in self.rvs],
            [np.size(self.initial_point[value.name]) for value in self.values],
        )

    def flatten(self, point: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([point[value.name] for value in self.values], axis=None, dtype=float)

    def function(self, outputs: Sequence[Variable]) -> FlatFunction:
        """Expressions of the value variables, as a function of the vector."""
        shapes = [np.shape(self.initial_point[value.name]) for value in self.values]
        return flat_function(self.values, shapes, outputs)

    @cached_property
    def entries(self) -> FlatFunction:
        return self.function(self.model.replace_rvs_by_values(self.rvs))

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [shape_of(as_tensor(rv)) for rv in self.rvs]

    @cached_property
    def labels(self) -> list[str]:
        pairs = zip(self.rvs, self._shapes, strict=True)
        return [label for rv, shape in pairs for label in labels_of(rv.name, shape, self.model)]

    def named(self, entries: np.ndarray) -> dict[str, Any]:
        """A float or an array for each variable."""
        parts = np.split(entries, np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes])[:-1])
        return {
            rv.name: part.reshape(shape) if shape else part.item()
            for rv, part, shape in zip(self.rvs, parts, self._shapes, strict=True)
        }

    def jacobian(self, position: np.ndarray) -> np.ndarray:
        """(entry, coordinate)."""
        return slopes(self.entries, position)

    def positions(self, given: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Of points on the user's scale. Variables that a point leaves out have their initial values."""
        transforms, defaults = self.model.rvs_to_transforms, self.named(self.entries(self.initial))
        free = [transforms[rv].forward(rv, *rv.owner.inputs) if transforms[rv] else rv for rv in self.rvs]
        forward, found = flat_function(self.rvs, self._shapes, free), []
        for point in given:
            if unknown := [name for name in point if name not in defaults]:
                raise ValueError(
                    f"A start gives {unknown}, which are not free variables. Choose from {list(defaults)}."
                )
            parts = []
            for (name, value), shape in zip((defaults | dict(point)).items(), self._shapes, strict=True):
                if np.shape(value) not in (shape, ()):
                    raise ValueError(f"A start gives {name!r} shape {np.shape(value)}. Give {shape}.")
                parts.append(np.broadcast_to(np.asarray(value, float), shape))
            found.append(forward(entries := np.concatenate(parts, axis=None)))
            if not (np.isfinite(found[-1]).all() and np.allclose(self.entries(found[-1]), entries, _ROUNDED)):
                raise ValueError(
                    f"The start {dict(point)} is not inside the priors' support. Move it inside."
                )
        return np.array(found)


def labels_of(name: str, shape: tuple[int, ...], model: pm.Model | None = None) -> list[str]:
    """As in ArviZ's summaries: `beta[rain]`, or `beta[0]` without coords."""
    if not shape:
        return [name]
    coords, dims = (model.coords, model.named_vars_to_dims.get(name)) if model else ({}, None)
    dims = dims or [None] * len(shape)
    axes = [coords.get(dim) or range(length) for dim, length in zip(dims, shape, strict=True)]
    return [f"{name}[{', '.join(map(str, labels))}]" for labels in pd.MultiIndex.from_product(axes)]


def slopes(function: Any, position: np.ndarray) -> np.ndarray:
    """The Jacobian of a cheap, smooth function, as (output, coordinate)."""
    nudges = np.diag(_NUDGE * (1 + np.abs(position)))
    return np.stack([function(position + d) - function(position - d) for d in nudges], -1) / (
        2 * nudges.sum(0)
    )
