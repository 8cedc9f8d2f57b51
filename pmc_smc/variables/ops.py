"""The PyTensor Ops behind a state-space distribution: the random variable, its seed and its likelihood."""

import hashlib
import itertools
import threading
import weakref
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numba
import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import grad_undefined
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import explicit_graph_inputs, graph_inputs
from pytensor.link.numba.dispatch.basic import get_numba_type, numba_njit, register_funcify_and_cache_key
from pytensor.tensor.random.basic import UniformRV
from pytensor.tensor.random.op import RandomVariable

from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.simulation.simulate import simulate_observations
from pmc_smc.filters.spec import Spec
from pmc_smc.machine.jit import source_stamp
from pmc_smc.model.graphs import evaluate_once
from pmc_smc.model.pymc_hooks import print_as, register_logp, register_resizing, register_support_point
from pmc_smc.variables.exact.loglik import exact_loglik, is_known
from pmc_smc.variables.misuse import USE_PMH, Estimate, mark_as_whole
from pmc_smc.variables.past import for_data

NO_SEED = pt.zeros((0,))


class SeedRV(UniformRV):
    """The randomness of a particle filter. See `choice.py` for what its bits hold."""


class _PythonOp(Op):
    """An Op whose `compute` runs compiled kernels of its own."""

    __props__ = ("spec",)

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def __str__(self) -> str:
        return type(self).__name__

    def compute(self, *values: Any) -> np.ndarray:
        raise NotImplementedError

    def perform(self, node: Apply, inputs: list[Any], storage: list[list[Any]]) -> None:
        storage[0][0] = self.compute(*inputs)

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False


# Compiled code names its model by a number and not by a closure, so PyTensor can cache it on disk.
_numbered: weakref.WeakValueDictionary[int, Spec] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _compute(kind: str, number: int, *values: Any) -> np.ndarray:
    return {"Simulate": Simulate, "ParticleLoglik": ParticleLoglik}[kind](_numbered[number]).compute(*values)


@register_funcify_and_cache_key(_PythonOp)
def _call_python(op: _PythonOp, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    result_type, kind = get_numba_type(node.outputs[0].type), str(op)
    if (number := op.spec.scratch.get("number")) is None:
        number = op.spec.scratch["number"] = next(_numbers)
        _numbered[number] = op.spec

    @numba_njit
    def call(*values: Any) -> Any:
        with numba.objmode(result=result_type):
            result = _compute(kind, number, *values)
        return result

    key = source_stamp(Path(__file__)), kind, number, str(result_type)
    return call, hashlib.sha256(repr(key).encode()).hexdigest()


class Simulate(_PythonOp):
    """(key, [series, rows], times, *parameters, *covariates) -> (series, row, component)."""

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [pt.dtensor3()])

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple]:
        return [(node.inputs[1][0], node.inputs[1][1], self.spec.description.n_observed)]

    def compute(self, key: np.ndarray, lengths: np.ndarray, *values: Any) -> np.ndarray:  # type: ignore[override]
        inputs = self.spec.inputs(*lengths, *values)
        return np.ascontiguousarray(simulate_observations(self.spec, inputs, np.random.default_rng(int(key))))


def estimator_for(spec: Spec, observed: np.ndarray, times: np.ndarray, n_blocks: int) -> Estimator:
    """The estimator that PMH and the model's log density share, so that neither repeats the other's runs.

    Filters run without the GIL, in memory of their own, so each thread has one.
    """
    own = vars(spec.scratch.setdefault("by_thread", threading.local()))
    latest = own.get("estimator")
    if (
        latest is None
        or latest.n_blocks != n_blocks
        or not np.array_equal(latest.observed, observed, equal_nan=True)
        or not np.array_equal(latest.times, times)
    ):
        latest = own["estimator"] = Estimator(spec, observed, times, n_blocks)
    return latest


class ParticleLoglik(_PythonOp, Estimate):
    """(seed, observed, times, *parameters, *covariates) -> the estimate for each series."""

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [pt.dvector()])

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple]:
        return [(shapes[1][0] if self.spec.is_panel else 1,)]

    def compute(self, seed: np.ndarray, observed: np.ndarray, *values: Any) -> np.ndarray:  # type: ignore[override]
        panel = self.spec.as_panel(observed)
        inputs, seeds = self.spec.inputs(*panel.shape[:2], *values), np.reshape(seed, (len(panel), -1))
        spec = for_data(self.spec, panel, values[1:])
        return estimator_for(spec, panel, inputs.times, seeds.shape[1]).loglik(inputs, seeds)

    def pullback(self, inputs: list[Variable], outputs: Any, cotangents: Any) -> list[Variable]:
        return [grad_undefined(self, i, variable, USE_PMH) for i, variable in enumerate(inputs)]


class SeriesNode(Apply):
    """A series in a graph. PyMC shows a step method one variable and no model, and a variable does not know
    what it feeds. So each of these nodes, however it was made, copied or unpickled, is listed while it lives.
    """

    living: ClassVar[weakref.WeakSet[SeriesNode]] = weakref.WeakSet()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.living.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self.living.add(self)


class StateSpaceRV(SymbolicRandomVariable):
    """Inputs: rng, seed, [series, rows], times, *parameters, *covariates."""

    default_output = 1
    spec: Spec

    @classmethod
    def build(cls, spec: Spec, label: str, seed: Variable, lengths: Variable, *values: Variable) -> Variable:
        outer = [pt.random.shared_rng(seed=None), seed, lengths, *values]
        rng, _, inner_lengths, *inner_values = inner = [variable.type() for variable in outer]
        next_rng, key = pt.random.integers(0, 2**62, rng=rng, return_next_rng=True)
        draws = Simulate(spec)(key, inner_lengths, *inner_values)
        leading = [inner_lengths[axis] for axis in range(not spec.is_panel, 2)]
        op = cls(
            inner, [next_rng, draws.reshape((*leading, *spec.row_shape))], ndim_supp=1 + len(spec.row_shape)
        )
        op.spec = spec
        print_as(op, label)
        return op(*outer)

    def make_node(self, *inputs: Variable) -> Apply:
        node = super().make_node(*inputs)
        return SeriesNode(self, node.inputs, [output.type() for output in node.outputs])

    def dist_params(self, node: Apply) -> list[Variable]:
        """What PyMC prints."""
        return node.inputs[4:]

    def update(self, node: Apply) -> dict[Variable, Variable]:
        return {node.inputs[0]: node.outputs[0]}


@register_resizing(StateSpaceRV)
def _resize(op: StateSpaceRV, rv: Variable, new_size: Any, expand: bool = False) -> Variable:
    raise NotImplementedError(f"{op.name} cannot be resized. Give it shape=(series, steps) when it is made.")


@register_support_point(StateSpaceRV)
def _refuse_unobserved(op: StateSpaceRV, rv: Variable, *inputs: Variable) -> Variable:
    raise ValueError(
        f"The state-space series {rv.name!r} is not observed, so neither PMH nor another sampler "
        "can fit it. Give it `observed` (NaN where missing), or draw it with pm.sample_prior_predictive."
    )


@register_logp(StateSpaceRV)
def _log_likelihood(op: StateSpaceRV, values: list[Variable], *inputs: Variable, **kwargs: Any) -> Variable:
    spec, (observed,), (_, seed, _, *arguments) = op.spec, values, inputs
    _unmask(observed)
    if spec.presample:
        known = spec.as_panel(evaluate_once(observed)) if is_known(observed) else np.ones((1, 1, 1))
        spec = for_data(spec, known, arguments[1:])
    if seed.type.shape != (0,):
        _refuse_fixed(seed)
        import_module("pmc_smc.mcmc.pmh")  # It registers itself with pm.sample, which asks for this first.
        by_series = ParticleLoglik(spec)(seed, observed, *arguments)
    else:
        by_series = exact_loglik(op.name, spec, observed, *arguments)
    term = by_series if spec.is_panel else by_series[0]
    # The exact terms of a panel serve to leave one series out. Only a model says whether it wants Jacobians.
    is_pointwise = spec.is_panel and observed.type.shape[0] != 1 and seed.type.shape == (0,)
    if "use_jacobian" in kwargs and not is_pointwise:
        mark_as_whole(term, op.spec)
    return term


def _unmask(observed: Variable) -> None:
    """`pm.set_data` turns NaN into a masked array, which Numba does not take."""
    for data in graph_inputs([observed]):
        if isinstance(data, SharedVariable) and np.ma.isMaskedArray(values := data.get_value(borrow=True)):
            data.set_value(values.filled(np.nan))


def _refuse_fixed(seed: Variable) -> None:
    """With the seed held still, an answer would look sound and be wrong."""
    is_random = seed.owner is not None and isinstance(seed.owner.op, RandomVariable)
    if not is_random and not list(explicit_graph_inputs(seed)):
        raise ValueError(
            "A particle filter's seed must stay a free variable, for PMH to sample. Do not fix it."
        )
