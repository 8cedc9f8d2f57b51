"""Whether the posteriors are right on models that are built to fool a filter or a search."""

import importlib

import numpy as np
from scipy import stats

from benchmarks.harness.markdown import paragraphs, table
from benchmarks.harness.measurement import Measurement, Results

TITLE = "Models built to fool it"

_GROUPS = {
    "filters": "Built to fool a filter:",
    "search": "Built to fool a search:",
    "held_out": "Written last, and never used to tune a filter or the search:",
}
_LEVEL = 0.05  # The chance that a sound sampler fails anywhere in the section.


def measurements(quick: bool) -> list[Measurement]:
    return [
        Measurement(
            f"{group}/{build.__name__}",
            "benchmarks.product.fooling.fits:fit_family",
            {"module": group, "title": title, "seeds": 2 if quick else 25},
            expected_seconds=30,
        )
        for group in _GROUPS
        for title, build in importlib.import_module(f"benchmarks.product.fooling.{group}").FAMILIES.items()
    ]


_METHOD = """
Each seed simulates its own data and runs `pm.sample(chains=2)` with default settings. The reference is a
forward or Kalman recursion on a grid, in plain NumPy. A fit gives three errors for each parameter, in Monte
Carlo standard errors: of the mean, and of the shares of draws below the exact 1% and 99% quantiles.

*Pooled* sums one kind of error over the seeds, in its own standard errors, and so shows a small bias that the
fits share. *Worst* is the largest single error. With probability {chance:.0%}, a sound sampler stays under
{pooled:.1f} and {worst:.1f} in the whole section.
"""
_HEADER = ("Family", "Seeds", "Pooled: mean", "1%", "99%", "Worst", "Median ESS/s", "Verdict")


def _errors(run: dict) -> np.ndarray:
    """As (seed, parameter, kind)."""
    return np.array([fit["errors"] for fit in run["fits"]])


def render(results: Results) -> str:
    if not (runs := results["fooling"]):
        return ""
    counts = np.sum([(_errors(run)[0].size, _errors(run).size) for run in runs.values()], axis=0)
    limits = stats.norm.isf(_LEVEL / 4 / counts)  # Two kinds of test, each with two sides.
    blocks = [_METHOD.format(pooled=limits[0], worst=limits[1], chance=1 - _LEVEL)]
    for group, caption in _GROUPS.items():
        rows = [_row(run, limits) for name, run in runs.items() if name.startswith(f"{group}/")]
        blocks += [caption, table(_HEADER, rows)] * bool(rows)
    return paragraphs(*blocks)


def _row(run: dict, limits: np.ndarray) -> list:
    errors = _errors(run)
    pooled, worst = errors.sum(axis=0) / np.sqrt(len(errors)), np.abs(errors).max()
    furthest = np.take_along_axis(pooled, np.abs(pooled).argmax(axis=0)[None], axis=0)[0]
    passes = np.abs(pooled).max() < limits[0] and worst < limits[1]
    rate = float(np.median([fit["ess"] / fit["seconds"] for fit in run["fits"]]))
    figures = [f"{each:.1f}" for each in (*furthest, worst)]
    return [run["title"], len(errors), *figures, rate, "passes" if passes else "**off**"]
