"""The observation: its log density with any components missing, and a way to draw it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.discrete import DiscreteUniformRV
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RNGConsumerOp

from pmc_smc.model.binding import Binding
from pmc_smc.model.description import RandomMap, observed_leaves
from pmc_smc.model.graphs import shape_of
from pmc_smc.model.lowering.lower import StrayDraw
from pmc_smc.model.lowering.scalar_ops import Unsupported
from pmc_smc.model.structure import gaussian_form
from pmc_smc.symbolic.evaluation import evaluate
from pmc_smc.symbolic.expr import Expr, Source, every, total, where
from pmc_smc.symbolic.matrices import normal_logpdf
from pmc_smc.symbolic.rounding import less_rounding

_MAY_BE_NEGATIVE = (DiscreteUniformRV, CustomDistRV, CustomSymbolicDistRV)


@dataclass(frozen=True)
class Observation:
    log_density: Expr
    sampler: RandomMap | None
    counted: tuple[bool, ...]
    inseparable: tuple[range, ...]


def lower_observation(parts: list[Variable], binding: Binding, size: int) -> Observation:
    """`parts` are independent, and have `size` components in all."""
    if sum(len(find_rng_nodes([part])) for part in parts) > len(find_rng_nodes(parts)):
        raise ValueError("its parts share a draw, so they are not independent. Make that draw a state")
    (observed, seen), first = observed_leaves(size), 0
    terms, counted, inseparable = list[Expr](), list[bool](), list[range]()
    for part in parts:
        shape = () if binding.n_broadcast else shape_of(part)
        span = range(first, first + math.prod(shape))
        first = span.stop
        counted += [_is_count(part)] * len(span)
        if len(shape) == 1 and part.owner and isinstance(part.owner.op, MvNormalRV):
            terms.append(_gaussian_margin(part, binding, observed[span], seen[span]))
            continue
        densities = binding.log_density(part, observed[span].reshape(shape))
        for density, group in zip(densities, np.split(np.array(span), len(densities)), strict=True):
            terms.append(where(every(seen[group]), density, 0))
            inseparable += [range(group[0], group[-1] + 1)] * (len(group) > 1)
    try:
        sampler = binding.random_map(parts)
    except Unsupported:
        sampler = None
    return Observation(less_rounding(total(terms)), sampler, tuple(counted), tuple(inseparable))


def _gaussian_margin(part: Variable, binding: Binding, observed: np.ndarray, seen: np.ndarray) -> Expr:
    gaussian = gaussian_form(binding.random_map([part]))
    if gaussian is None:
        raise StrayDraw(part.owner.op.name)
    return normal_logpdf(observed - gaussian.mean, gaussian.covariance, seen)


def _is_count(part: Variable) -> bool:
    if "int" not in part.dtype or not (part.owner and isinstance(part.owner.op, RNGConsumerOp)):
        return False
    makers = (variable.owner.op for variable in ancestors([part]) if variable.owner)
    return bool(find_rng_nodes([part])) and not any(isinstance(op, _MAY_BE_NEGATIVE) for op in makers)


@dataclass
class GeneralDraw:
    """Draws observations through PyTensor, one at a time, for distributions that have no sampler here."""

    parts: list[Variable]
    binding: Binding

    @cached_property
    def _compiled(self) -> tuple[Any, list[np.random.Generator]]:
        function = compile_function(list(self.binding.own), self.parts, on_unused_input="ignore")
        return function, find_rng_nodes(self.parts)

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.parts, "binding": self.binding}

    def __call__(
        self, read: Callable[[Source, int], Any], count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """`count` flat observations, where `read` gives each leaf's values as a scalar or `count` long."""
        function, generators = self._compiled
        reseed_rngs(generators, int(rng.integers(2**62)))
        n_broadcast, inputs = self.binding.n_broadcast, []
        for variable, entries in self.binding.own.items():
            columns = [np.broadcast_to(value, count) for value in evaluate(entries.flat, read)]
            values = np.stack(columns, axis=-1).reshape(count, *entries.shape).astype(variable.dtype)
            if variable.ndim > entries.ndim:
                values = np.broadcast_to(values[:, None], (count, n_broadcast, *entries.shape))
            inputs.append(values)
        draws = [np.concatenate([np.ravel(d) for d in function(*row)]) for row in zip(*inputs, strict=True)]
        return np.array(draws, dtype=float)[:, slice(1) if n_broadcast else slice(None)]
