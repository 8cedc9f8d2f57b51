"""Lower a model's graphs to its `Description`."""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob import conditional_logp
from pymc.pytensorf import compile as compile_function
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph.basic import Variable

from pmc_smc.compiler import description as columns
from pmc_smc.compiler.calculus import depends_on
from pmc_smc.compiler.description import Description, RandomMap, StateLayout, leaves, observed_leaves
from pmc_smc.compiler.draws import NoiseSupply
from pmc_smc.compiler.graphs import Graphs, shape_of
from pmc_smc.compiler.lower import MAX_ENTRIES, Lowering, Unsupported
from pmc_smc.compiler.matrices import as_array, elementwise, normal_logpdf
from pmc_smc.compiler.parameters import Input, cut_parameters
from pmc_smc.compiler.structure import gaussian_form
from pmc_smc.kernels.simd.expr import NOISE, Expr, Source, evaluate, every, leaf, total, truth, walk, where

_ANOTHER_SERIES = leaf(Source.OTHER, -1)
_FUNCTIONS = ("initial", "transition", "observation", "proposal", "lookahead")
_NO_DENSITY = (NotImplementedError, RuntimeError, ValueError, AssertionError, KeyError, TypeError)


@dataclass(frozen=True)
class Setting:
    """What the compiler needs to know besides the graphs."""

    covariates: Mapping[str, Input]
    n_series: int
    broadcast: bool  # The expressions are written for all series at once, along their first axis.
    even_interval: float | None
    substeps: int
    accumulate: Collection[Any]
    is_model_variable: Callable[[Variable], bool]


@dataclass
class _Binding:
    """Ties placeholders to leaves, and lowers graphs for one series."""

    bound: dict[Variable, np.ndarray]
    n_broadcast: int  # How many series the graphs hold at once; zero if they are written for one.

    def spread(self, variable: Variable, values: np.ndarray) -> np.ndarray:
        if not (self.n_broadcast and variable.ndim > values.ndim):
            return values
        everyone = np.full((self.n_broadcast, *values.shape), _ANOTHER_SERIES, dtype=object)
        everyone[self.n_broadcast // 2, ...] = values
        return everyone

    def bind(self, variable: Variable, values: Any) -> None:
        self.bound[variable] = self.spread(variable, as_array(values))

    def lower(self, outputs: list[Variable], noise: NoiseSupply | None = None) -> list[np.ndarray]:
        results = list(map(Lowering(self.bound, noise), outputs))
        if self.n_broadcast:
            results = [r[self.n_broadcast // 2, ...] if len(r.shape) else r for r in results]
            if _ANOTHER_SERIES in set(walk(entry for result in results for entry in result.flat)):
                raise Unsupported("a step that mixes the series of a panel")
        return results

    def random_map(self, outputs: list[Variable], shapes: Collection[tuple[int, ...]] = ()) -> RandomMap:
        noise = NoiseSupply()
        results = self.lower(outputs, noise)
        for result, shape in zip(results, shapes, strict=False):
            if result.shape != shape:
                raise ValueError(
                    f"it turns a state of shape {shape} into one of shape {result.shape}. Give `initial` that "
                    "shape or, if the extra entries are values over time, pass them in `covariates`"
                )
        return RandomMap.of(np.concatenate([result.ravel() for result in results]), noise)


def describe(graphs: Graphs, setting: Setting) -> tuple[Description, list[Variable]]:
    """The description, and the expressions of model variables that are its parameters."""
    arguments = graphs.arguments
    outputs = [output for name in _FUNCTIONS for output in getattr(graphs, name)]
    placeholders = [*graphs.states, *arguments.values()]
    outputs, cuts = cut_parameters(
        outputs,
        placeholders,
        setting.is_model_variable,
        arguments["series"],
        setting.n_series,
        setting.broadcast,
    )
    remaining = iter(outputs)
    graphs = replace(
        graphs, **{name: [next(remaining) for _ in getattr(graphs, name)] for name in _FUNCTIONS}
    )

    binding, parameters = _Binding({}, setting.n_series * setting.broadcast), list[Input]()
    for cut in cuts:
        parameters.append(Input(cut.shape, cut.per_series, sum(parameter.size for parameter in parameters)))
        if parameters[-1].size > MAX_ENTRIES:
            raise ValueError(
                f"The functions use a variable of shape {cut.shape}, past the limit of {MAX_ENTRIES:,} entries. "
                "Pass values over time in `covariates`."
            )
        own = leaves(Source.PARAMETER, cut.shape, parameters[-1].column)
        binding.bound[cut.stand_in] = binding.spread(cut.stand_in, own) if cut.broadcast else own
    for name, covariate in setting.covariates.items():
        binding.bind(arguments[name], leaves(Source.COVARIATE, covariate.shape, covariate.column))
    binding.bind(arguments["t"], columns.TIME)
    binding.bind(arguments["dt"], setting.even_interval or columns.INTERVAL)

    shapes = tuple(() if setting.broadcast else state.type.shape for state in graphs.states)
    layout = StateLayout(graphs.state_names, shapes, tuple(state.dtype == "int64" for state in graphs.states))
    states = leaves(Source.STATE, layout.size)
    for placeholder, component in zip(graphs.states, layout.split(states), strict=True):
        binding.bind(placeholder, component)
    observation_shape = () if setting.broadcast else graphs.observation_shape
    observed, _ = observed_leaves(int(np.prod(observation_shape)))
    binding.bind(arguments["y"], observed.reshape(observation_shape))

    restart = truth(columns.RESTARTS) if setting.substeps > 1 else 1
    restarted = {
        state: where(restart, 0, state) for state in _accumulators(setting.accumulate, layout, states)
    }
    fields: dict[str, Any] = {"proposal": None, "log_proposal": None, "lookahead": None}
    argument = "initial"
    try:
        fields["initial"] = binding.random_map(graphs.initial)
        argument = "transition"
        fields["transition"] = binding.random_map(graphs.transition, shapes).given(restarted)
        argument = "observation"
        fields |= _observation_fields(graphs.observation, binding, len(observed))
        if graphs.proposal:
            argument = "proposal"
            fields["proposal"] = binding.random_map(graphs.proposal, shapes).given(restarted)
            fields["log_proposal"] = _log_density(graphs.proposal, binding, layout, restarted)
        if graphs.lookahead:
            argument = "lookahead"
            fields["lookahead"] = _lookahead(graphs.lookahead[0], arguments["y"], binding)
    except Unsupported as error:
        raise NotImplementedError(
            f"`{argument}` uses {error}, which cannot be compiled for each particle. Write it with elementwise "
            "functions, indexing, sums and small matrix products; pass values over time in `covariates`."
        ) from None
    except (ValueError, IndexError) as error:
        raise ValueError(f"`{argument}` cannot be used: {error}.") from error
    description = Description(
        layout=layout,
        parameters=tuple(parameters),
        covariates=dict(setting.covariates),
        observation_shape=observation_shape,
        draw_observation=_GeneralDraw(graphs.observation, binding),
        derive_log_transition=partial(_log_density, graphs.transition, binding, layout, restarted),
        **fields,
    )
    return description, [cut.value for cut in cuts]


def _accumulators(accumulate: Collection[Any], layout: StateLayout, states: np.ndarray) -> list[Expr]:
    known: dict[Any, Any] = dict(zip(layout.names, layout.split(states), strict=True)) if layout.names else {}
    known = known or {i: states[i : i + 1] for i in range(len(states))}
    for key in accumulate:
        if key not in known:
            raise ValueError(
                f"`accumulate` names {key!r}, but the states are {list(known)}. Name one of those."
            )
    return [state for key in accumulate for state in known[key].flat]


def _logp(distribution: Variable, value: Variable) -> Variable:
    if not find_rng_nodes([distribution]):
        raise ValueError("it returns a value, not a distribution. Return one such as pm.Normal.dist(x, 1.0)")
    try:
        log_density = pm.logp(distribution, value, warn_rvs=False)
    except _NO_DENSITY as error:
        raise ValueError(f"pm.logp finds no density for it ({error}). Return one distribution") from None
    return log_density


def _observation_fields(parts: list[Variable], binding: _Binding, size: int) -> dict[str, Any]:
    (observed, seen), first = observed_leaves(size), 0
    terms, counted, inseparable = list[Expr](), list[bool](), list[range]()
    for part in parts:
        shape = () if binding.n_broadcast else shape_of(part)
        span = range(first, first := first + int(np.prod(shape)))
        op, value = getattr(part.owner, "op", None), part.type()
        log_density = _logp(part, value)
        counted += ["int" in part.dtype and getattr(op, "name", None) != "discrete_uniform"] * len(span)
        if getattr(op, "name", None) == "multivariate_normal" and len(shape) == 1:
            gaussian = gaussian_form(binding.random_map([part]))
            assert gaussian is not None
            terms.append(normal_logpdf(observed[span] - gaussian.mean, gaussian.covariance, seen[span]))
            continue
        binding.bind(value, observed[span].reshape(shape))
        densities = binding.lower([log_density])[0].ravel()
        for density, group in zip(densities, np.split(np.array(span), len(densities)), strict=True):
            terms.append(where(every(seen[group]), density, 0))
            inseparable += [range(group[0], group[-1] + 1)] * (len(group) > 1)
    try:
        sampler = binding.random_map(parts)
    except Unsupported:
        sampler = None
    return {
        "log_observation": total(terms),
        "observation": sampler if sampler is not None and depends_on(sampler.values, NOISE) else None,
        "counted": tuple(counted),
        "inseparable": tuple(inseparable),
    }


def _log_density(
    moves: list[Variable], binding: _Binding, layout: StateLayout, restarted: dict[Expr, Expr]
) -> Expr | None:
    """The joint log density of a move, unless part of it is determined by the rest."""
    values = [move.type() for move in moves]
    binding = replace(binding, bound=dict(binding.bound))
    for value, component in zip(values, layout.split(leaves(Source.OTHER, layout.size)), strict=True):
        binding.bind(value, component)
    try:
        with warnings.catch_warnings(action="ignore"):
            terms = conditional_logp(dict(zip(moves, values, strict=True)), warn_rvs=False)
        lowered = binding.lower([terms[value] for value in values])
    except (*_NO_DENSITY, Unsupported):
        return None
    return (
        RandomMap(as_array([total(entry for term in lowered for entry in term.flat)]))
        .given(restarted)
        .values[0]
    )


def _lookahead(result: Variable, observed: Variable, binding: _Binding) -> Expr:
    """A log weight, or a distribution that is scored at the coming observation."""
    if find_rng_nodes([result]):
        result = _logp(result, pt.cast(observed, result.dtype))
    return total(binding.lower([result])[0].flat)


@dataclass
class _GeneralDraw:
    """Draws observations through PyTensor, one at a time, for distributions that have no sampler here."""

    parts: list[Variable]
    binding: _Binding

    @cached_property
    def _compiled(self) -> tuple[Any, list[np.random.Generator]]:
        function = compile_function(list(self.binding.bound), self.parts, on_unused_input="ignore")
        return function, find_rng_nodes(self.parts)

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.parts, "binding": self.binding}

    def __call__(
        self, read: Callable[[Source, int], Any], count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """`count` flat observations, where `read` gives each leaf's values as a scalar or `count` long."""
        function, generators = self._compiled
        reseed_rngs(generators, int(rng.integers(2**62)))
        middle, inputs = self.binding.n_broadcast // 2, []
        for variable, entries in self.binding.bound.items():
            if _ANOTHER_SERIES in entries.ravel().tolist():
                entries = elementwise(lambda own, _: own, entries[middle, ...], entries)
            values = [np.broadcast_to(value, count) for value in evaluate(entries.flat, read)]
            inputs.append(np.stack(values, axis=-1).reshape(count, *entries.shape).astype(variable.dtype))
        draws = [np.concatenate([np.ravel(d) for d in function(*row)]) for row in zip(*inputs, strict=True)]
        return np.array(draws, dtype=float)[:, slice(1) if self.binding.n_broadcast else slice(None)]
