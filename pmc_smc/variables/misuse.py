"""Refuse the uses of a series' log-likelihood that would look sound and be wrong.

A particle filter's estimate is unbiased, so a sampler whose target has it as one factor is exact (Andrieu and
Roberts 2009). No other function of it is unbiased, and its maximum over the seed means nothing. PyMC has no
hook that says what a log density is wanted for, so the graph is inspected when it is compiled.
"""

from collections.abc import Callable, Sequence

import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.traversal import explicit_graph_inputs, toposort

from pmc_smc.filters.spec import Spec
from pmc_smc.model.pymc_hooks import locals_of

USE_PMH = (
    "A particle filter gives a noisy estimate of the likelihood, which only a sampler such as PMH can use. "
    "Call pm.sample() with no step, or use pmc_smc.exact_model(model) if the model has an exact likelihood."
)
USED_TWICE = (
    "A Potential or another variable uses a particle filter's log-likelihood. That is a noisy "
    "estimate, so PMH is exact only if it enters the model once, as the series' own term. "
    'Remove that use, or give filter="exact" if the model has an exact likelihood.'
)
_NOT_POINTWISE = (
    "A state-space series has no pointwise log-likelihood for az.loo or az.compare, since its rows depend on "
    "one another. Compare models by pmc_smc.predictive_scores, or by the evidence from pmc_smc.SMC2."
)


class Estimate(Op):
    """An Op whose output is a noisy estimate of the log-likelihood of `spec`."""

    spec: Spec


def require_plain_summands(outputs: Sequence[Variable]) -> None:
    """Each estimate may enter a sum once, and may not be turned into a loss."""
    estimates: dict[Variable, set[Spec]] = {}
    for node in toposort(outputs):
        parts = [estimates[v] for i, v in enumerate(node.inputs) if v in estimates and _reads_value(node, i)]
        found = {node.op.spec} if isinstance(node.op, Estimate) else set()
        if found := found.union(*parts):
            estimates |= dict.fromkeys(node.outputs, found)
        if node.op == pt.add and sum(map(len, parts)) > len(found):
            raise ValueError(USED_TWICE)
    if any(output in estimates and output.owner.op == pt.neg for output in outputs):
        raise ValueError(
            "An optimiser such as find_MAP cannot climb a particle filter's estimate. Call "
            "pmc_smc.maximize(), with prior=True for the posterior's mode, or pm.sample() for PMH."
        )


def _reads_value(node: Apply, position: int) -> bool:
    """The gradient for another variable reads only an estimate's shape."""
    return not hasattr(node.op, "connection_pattern") or any(node.op.connection_pattern(node)[position])


def mark_as_whole(term: Variable, spec: Spec) -> None:
    """`term` is one number for a whole series, or a noisy one, so it is no pointwise log-likelihood."""
    term.tag.whole_series = True
    # pm.sample would ask for it only after sampling, and the refusal would then lose the draws.
    call = locals_of(pm.sample)
    wanted = (call.get("idata_kwargs") or {}).get("log_likelihood") or ()
    if wanted is True or any(getattr(call["model"][name].owner.op, "spec", None) is spec for name in wanted):
        raise ValueError(
            f"{_NOT_POINTWISE} In `idata_kwargs`, let `log_likelihood` name only other variables."
        )


def _require_pointwise(outputs: Sequence[Variable]) -> None:
    """Outputs that are the observed variables' own terms are what `pm.compute_log_likelihood` asks for."""
    whole = [output for output in outputs if hasattr(output.tag, "whole_series")]
    priors = {f"{value.name}_logprob" for value in explicit_graph_inputs(outputs)} if whole else set()
    if whole and priors.isdisjoint(output.name for output in outputs):
        raise ValueError(f"{_NOT_POINTWISE} Give `var_names` for the terms of other variables.")


class _Guard(GraphRewriter):
    """It checks where requirements are added: before any rewrite, and where errors are not swallowed."""

    def __init__(self, check: Callable[[Sequence[Variable]], None]) -> None:
        self.check = check

    def add_requirements(self, fgraph: FunctionGraph) -> None:
        self.check(fgraph.outputs)

    def apply(self, fgraph: FunctionGraph) -> None:
        pass


optdb["canonicalize"].register("pmc_smc_summands", _Guard(require_plain_summands), "fast_run", "fast_compile")
# Only PyMC's own `compile` asks for these tags. So `model.debug`, which prints each term, goes unchecked.
optdb.register(
    "pmc_smc_pointwise",
    _Guard(_require_pointwise),
    "local_check_parameter_to_ninf_switch",
    "local_remove_check_parameter",
)
