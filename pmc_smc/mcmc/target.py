"""What PMH needs of a model: the log density of everything but the filters, and the filters' inputs."""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.math import Sum

from pmc_smc.filters.estimator import Estimator, has_exact_gradient, has_gradient
from pmc_smc.filters.spec import Inputs, Spec
from pmc_smc.machine.particles.job import coarse
from pmc_smc.mcmc.kernel.reparameterisation import Reparameterisation, natural_rate
from pmc_smc.mcmc.leapfrog.hierarchy import Hierarchy, find_children
from pmc_smc.model.flat_function import FlatFunction
from pmc_smc.model.graphs import as_tensor, evaluate_once, shape_of
from pmc_smc.model.parameters import Input
from pmc_smc.variables.exact.loglik import exact_loglik
from pmc_smc.variables.misuse import require_plain_summands
from pmc_smc.variables.ops import ParticleLoglik, estimator_for
from pmc_smc.variables.past import for_data
from pmc_smc.variables.terms import flat_function

_COMPILED = ("_built", "prior", "pullback", "hierarchy", "exact")
_COSTLIEST_PRIOR = 5e3  # Nanoseconds.
# Series. With fewer, NumPy's overhead exceeds the filters' cost, and a search of each series is affordable.
_LARGE_PANEL = 40


@dataclass(frozen=True)
class Likelihood:
    """One state-space variable. Its parameters, and covariates that vary, are in the target's output."""

    estimator: Estimator
    seed: Variable
    fixed: Inputs
    parameters: slice  # Laid out as (series or 1, column).
    covariates: slice  # Laid out as (series or 1, row, column), or by step if there is a `Forcing`.

    @property
    def repeats(self) -> int:
        """How many steps each entry of `covariates` serves."""
        spec = self.estimator.spec
        return 1 if spec.layout.knots else spec.substeps

    @property
    def is_per_series(self) -> bool:
        """Whether each series has a row of `parameters`."""
        return self.parameters.stop - self.parameters.start == self.fixed.parameters.size

    def _by_series(self, output: np.ndarray) -> np.ndarray:
        own, shape = output[self.parameters], self.fixed.parameters.shape
        return own.reshape(shape) if self.is_per_series else np.broadcast_to(own, shape)

    def inputs(self, output: np.ndarray) -> Inputs:
        covariates = self.fixed.covariates
        if self.covariates.stop > self.covariates.start:
            rows = output[self.covariates].reshape(len(covariates), -1, covariates.shape[1])
            entries = np.maximum(np.arange(-1, covariates.shape[2] - 1), 0) // self.repeats
            covariates = rows[:, entries].transpose(0, 2, 1)
        return Inputs(coarse(self._by_series(output)), coarse(covariates), self.fixed.times)

    def series_in(self, marked: np.ndarray) -> np.ndarray:
        """For each series, whether any of its inputs is among the `marked` outputs."""
        parameters = self._by_series(marked).any(axis=1)
        return parameters | marked[self.covariates].reshape(len(self.fixed.covariates), -1).any(axis=1)


class Target:
    """A function of one flat vector: the `moved` variables, then the others that they interact with.

    Its output is the log density without the particle filters, then each `Likelihood`'s inputs, and in a
    large panel then the `terms` that add up to that density.
    """

    def __init__(
        self,
        model: pm.Model,
        moved: Sequence[Variable],
        point: Mapping[str, np.ndarray],
        summands: Sequence[Variable] | None = None,
    ) -> None:
        """`summands` replace the terms of the model's log density."""
        self.moved, self.nodes, terms = list(moved), list[Apply](), []
        summands = list(map(as_tensor, model.logp(sum=False) if summands is None else summands))
        require_plain_summands([pt.add(0.0, *(term.sum() for term in summands))])
        for term in summands:
            found = [v.owner for v in ancestors([term]) if v.owner and isinstance(v.owner.op, ParticleLoglik)]
            self.nodes += found
            if not found and not set(graph_inputs([term])).isdisjoint(moved):
                terms.append(term)
        self.log_density = pt.add(0.0, 0.0, *(term.sum() for term in terms))
        roots = set(graph_inputs([self.log_density, *(v for node in self.nodes for v in node.inputs[1:])]))
        self.context = [
            variable for variable in model.value_vars if variable in roots and variable not in moved
        ]
        self.seeds = [node.inputs[0] for node in self.nodes]
        self.shapes = {v.name: np.shape(point[v.name]) for v in (*self.moved, *self.context, *self.seeds)}
        self.size = sum(int(np.prod(self.shapes[variable.name])) for variable in self.moved)
        rvs = [model.values_to_rvs[variable] for variable in self.moved]
        rates = [natural_rate(model.rvs_to_transforms.get(rv), rv) for rv in rvs]
        self._children = find_children(model, self.moved)
        self.reparam = Reparameterisation(
            np.repeat(rates, [np.size(point[variable.name]) for variable in self.moved])
        )
        n_series = (shape_of(node.inputs[1])[0] for node in self.nodes if node.op.spec.is_panel)
        self.is_large_panel = sum(n_series) >= _LARGE_PANEL
        self._terms = [each for term in terms if self.is_large_panel for each in _entries(term)]
        self.places: dict[str, np.ndarray] = {}  # Of each variable in the flat vector.
        self._layout, end = [], 0
        for variable in (*self.moved, *self.seeds):
            shape = self.shapes[variable.name]
            self.places[variable.name] = where = np.arange(end, end := end + math.prod(shape)).reshape(shape)
            self._layout.append((variable.name, where if shape else int(where), np.dtype(variable.dtype)))
        self._data = [root for root in roots if isinstance(root, SharedVariable)]
        self._data_seen: list[np.ndarray] = []
        self._thread = threading.get_ident()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in _COMPILED}

    def flatten(self, point: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([(), *(point[v.name] for v in (*self.moved, *self.context))], axis=None)

    def flatten_seeds(self, point: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([point[seed.name] for seed in self.seeds], axis=None)

    def unflatten(self, position: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        """The values of the moved variables and the seeds."""
        flat = np.concatenate([position[: self.size], seeds])
        return {name: np.asarray(flat[where], dtype) for name, where, dtype in self._layout}

    def fingerprint(self, point: Mapping[str, np.ndarray]) -> list[bytes]:
        """Equal for two points just when all that the chain holds of them is."""
        return [point[name].tobytes() for name in self.shapes]

    def leaves_nothing_open(self) -> bool:
        """Whether the user has fixed every filter and its particle count."""
        return all(
            node.op.spec.options.n_particles and len(node.op.spec.methods()) == 1 for node in self.nodes
        )

    def follow_data(self) -> None:
        """Forget what was built if `pm.set_data` has changed the data since, or if the thread is another."""
        current = [shared.get_value() for shared in self._data]
        if self._thread != threading.get_ident() or not all(
            np.array_equal(*pair, equal_nan=True) for pair in zip(current, self._data_seen, strict=False)
        ):
            for name in _COMPILED:
                vars(self).pop(name, None)
        self._data_seen, self._thread = current, threading.get_ident()

    @property
    def function(self) -> FlatFunction:
        return self._built[0]

    @property
    def likelihoods(self) -> list[Likelihood]:
        return self._built[1]

    @property
    def terms(self) -> slice:
        return slice(self.likelihoods[-1].covariates.stop, None)

    @cached_property
    def pullback(self) -> FlatFunction:
        """From a position and then a weight for each output, to the gradient by the moved coordinates."""
        return self.function.pullback(len(self.moved))

    @cached_property
    def exact(self) -> FlatFunction | None:
        """The sum of the log-likelihoods that have an exact gradient, and then that gradient."""
        specs = (likelihood.estimator.spec for likelihood in self.likelihoods)
        logliks = [
            exact_loglik("", spec, *node.inputs[1:]).sum()
            for spec, node in zip(specs, self.nodes, strict=True)
            if has_exact_gradient(spec)
        ]
        if not logliks:
            return None
        total = flat_function([*self.moved, *self.context], self.function.shapes, [pt.add(0.0, *logliks)])
        return total.with_gradient(len(self.moved))

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy(self._children, [*self.moved, *self.context], self.shapes, len(self.moved))

    @property
    def has_gradient(self) -> bool:
        """Whether `ApproximateTarget` can be made."""
        try:
            specs = (likelihood.estimator.spec for likelihood in self.likelihoods)
            return all(map(has_gradient, specs)) and bool(self.pullback)
        except NotImplementedError, NullTypeGradError:
            return False

    @cached_property
    def prior(self) -> FlatFunction | None:
        """A compiled function whose first output is the log density without the filters, if one is cheap."""
        prior = self.function
        if not prior.address or any(lk.covariates.stop > lk.covariates.start for lk in self.likelihoods):
            prior = flat_function(
                [*self.moved, *self.context], prior.shapes, [self.log_density], n_densities=1
            )
        return prior if prior.cost < _COSTLIEST_PRIOR else None

    @cached_property
    def _built(self) -> tuple[FlatFunction, list[Likelihood]]:
        variables = [*self.moved, *self.context]
        outputs, likelihoods, end = [self.log_density], [], 1
        for node in self.nodes:
            spec, (seed, observed, times, *values) = node.op.spec, node.inputs
            description, panel = spec.description, spec.as_panel(evaluate_once(observed))
            spec = for_data(spec, panel, values)
            (n_series, n_rows, _), count = panel.shape, len(description.parameters)
            varying = not set(graph_inputs(values[count:])).isdisjoint(variables)
            blank = [np.zeros((n_series,) * p.per_series + p.shape) for p in description.parameters]
            blank += [
                np.zeros(shape_of(value)) if varying else evaluate_once(value) for value in values[count:]
            ]
            fixed = spec.inputs(n_series, n_rows, evaluate_once(times), *blank)

            if any(parameter.per_series for parameter in description.parameters):
                outputs += _joined(description.parameters, values[:count], (n_series,))
                parameters = slice(end, end := end + fixed.parameters.size)
            else:
                outputs += values[:count]
                parameters = slice(end, end := end + description.n_parameters)
            outputs += _covariates(spec, fixed, values[count:]) if varying else []
            n_values = fixed.covariates[..., 1:].size // (1 if spec.layout.knots else spec.substeps)
            covariates = slice(end, end := end + varying * n_values)
            n_blocks = int(np.prod(self.shapes[seed.name])) // n_series
            estimator = estimator_for(spec, panel, fixed.times, n_blocks)
            likelihoods.append(Likelihood(estimator, seed, fixed, parameters, covariates))
        shapes = [self.shapes[variable.name] for variable in variables]
        return flat_function(variables, shapes, outputs + self._terms, n_densities=1), likelihoods


def _entries(term: Variable) -> list[Variable]:
    """Arrays that add up to a term, with the sums undone that a user has taken in a `pm.Potential`."""
    if term.ndim or not term.owner:
        return [term]
    op, inputs = term.owner.op, term.owner.inputs
    if isinstance(op, Sum | ViewOp) or op == pt.add:
        return [entries for part in inputs for entries in _entries(part)]
    if op in (pt.neg, pt.sub):
        added = [entries for part in inputs[:-1] for entries in _entries(part)]
        return added + [-entries for entries in _entries(inputs[-1])]
    if op == pt.mul and len(inputs) == 2:
        summed, factor = sorted(inputs, key=lambda part: not any(each.ndim for each in _entries(part)))
        return [factor * entries for entries in _entries(summed)]
    return [term]


def _covariates(spec: Spec, fixed: Inputs, values: Sequence[Variable]) -> list[Variable]:
    known, (n_series, _, n_steps) = spec.description.covariates, fixed.covariates.shape
    if not spec.layout.knots:
        return _joined(known.values(), values, (n_series, (n_steps - 1) // spec.substeps))
    steps = spec.steps(fixed.times).mapped(pt.constant)
    columns = [
        pt.broadcast_to(
            spec.covariate_steps(name, value, steps, pt), (n_series, n_steps - 1, known[name].size)
        )
        for name, value in zip(known, values, strict=True)
    ]
    return [pt.concatenate(columns, axis=-1)]


def _joined(inputs: Iterable[Input], values: Sequence[Variable], leading: tuple[int, ...]) -> list[Variable]:
    """Inputs side by side, as (series, ..., column), in as few Ops as will do."""
    if leading == (1,):
        return list(values)
    columns = [
        pt.broadcast_to(
            value.reshape((leading[0] if known.per_series else 1, *leading[1:], known.size)),
            (*leading, known.size),
        )
        for known, value in zip(inputs, values, strict=True)
    ]
    return [pt.concatenate(columns, axis=-1)] if columns else []
