"""From draws to the figures that the tables show."""

import math

import numpy as np

from benchmarks.workloads import Estimate

# Loose on purpose: the peers' chains are short, and this only has to flag a meaningless ESS.
MAX_RHAT = 1.05
MIN_ESS = 50


def draws_of(trace, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    """A (chain, draw) array for each scalar among the named variables."""
    draws = {}
    for name in names:
        values = trace.posterior[name].values
        for index in np.ndindex(values.shape[2:]):
            draws[name + (str(list(index)) if index else "")] = values[:, :, *index]
    return draws


def summarise(result: dict) -> dict:
    """The result with its draws replaced by each parameter's summary and the worst ESS and R-hat."""
    parameters = {name: _summary(np.asarray(chains)) for name, chains in result["draws"].items()}
    return {key: value for key, value in result.items() if key != "draws"} | {
        "parameters": parameters,
        "ess": float(np.min([each["ess"] for each in parameters.values()])),
        "tail_ess": float(np.min([each["tail_ess"] for each in parameters.values()])),
        "rhat": float(np.max([each["rhat"] for each in parameters.values()])),
    }


def summarise_seeds(result: dict) -> dict:
    """The summary of the run whose rate is the median, with the lowest rate and the worst R-hat of all."""
    runs = [summarise({"call_seconds": run.get("loop_seconds")} | run) for run in result["runs"]]
    ranked = sorted(runs, key=lambda run: ess_per_second(run, "call_seconds"))
    return ranked[len(runs) // 2] | {
        "seeds": len(runs),
        "lowest_rate": ess_per_second(ranked[0], "call_seconds"),
        "worst_rhat": max(run["rhat"] for run in runs),
        "compile_seconds": runs[0].get("compile_seconds"),
    }


@np.errstate(divide="ignore", invalid="ignore")
def _summary(chains: np.ndarray) -> dict[str, float]:
    from arviz_stats.base import array_stats

    if np.ptp(chains) == 0:
        # ArviZ gives a chain that never moved its full length as ESS.
        stuck = {"sd": 0.0, "mcse": math.nan, "ess": 1.0, "tail_ess": 1.0, "rhat": math.inf}
        return {"mean": float(chains.mean())} | stuck
    compared = chains if len(chains) > 1 else chains[0, : chains.size // 2 * 2].reshape(2, -1)
    return {
        "mean": float(chains.mean()),
        "sd": float(chains.std()),
        "mcse": float(array_stats.mcse(chains, method="mean")),
        "ess": float(array_stats.ess(chains, method="bulk")),
        "tail_ess": float(array_stats.ess(chains, method="tail", prob=(0.05, 0.95))),
        "rhat": float(array_stats.rhat(compared)),
    }


def converged(summary: dict) -> bool:
    return summary["rhat"] <= MAX_RHAT and summary["ess"] >= MIN_ESS


def ess_per_second(summary: dict, clock: str = "loop_seconds") -> float:
    return summary["ess"] / summary[clock]


def estimates(summary: dict) -> dict[str, Estimate]:
    return {name: Estimate(each["mean"], each["mcse"]) for name, each in summary["parameters"].items()}


def largest_deviation(summary: dict, reference: dict[str, Estimate]) -> float:
    """In standard errors of the difference between the two means."""
    own = estimates(summary)
    deviations = [
        abs(own[name].mean - other.mean) / math.hypot(own[name].error, other.error)
        for name, other in reference.items()
    ]
    return float(np.max(deviations))
