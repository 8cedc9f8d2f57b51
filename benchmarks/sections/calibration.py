"""Whether the posteriors are right, over many simulated data sets."""

from benchmarks.harness.markdown import paragraphs, table
from benchmarks.harness.measurement import Measurement, Results
from benchmarks.uniformity import LEVEL, Uniformity

TITLE = "Calibration"

_RUNS = {
    "lgss": ("LGSS", "default_sampler", "lgss"),
    "volatility": ("Volatility", "default_sampler", "volatility"),
    "ricker": ("Ricker", "default_sampler", "ricker"),
    "shocks": ("Student-t moves, counts", "default_sampler", "shocks"),
    "sir": ("SIR", "default_sampler", "sir"),
    "seir": ("SEIR with gamma noise", "default_sampler", "seir"),
    "trend": ("Trend with volatility, integrated out", "default_sampler", "trend"),
    "regression": ("Counts, 50 parameters, hierarchical prior", "default_sampler", "regression"),
    "reestimating": ("LGSS, wrong sampler", "reestimating_sampler", "lgss"),
}


def measurements(quick: bool) -> list[Measurement]:
    return [
        Measurement(
            name,
            f"benchmarks.product.calibration:{sampler}",
            {"case": case, "data_sets": 10 if quick else 200},
            expected_seconds=60,
        )
        for name, (_, sampler, case) in _RUNS.items()
    ]


_METHOD = """
Each data set has {rows} rows, simulated in plain NumPy from parameters drawn from the prior. It gets one
chain of {draws} draws under default settings, and paths from `sample_states`. If the posterior is right,
the true value's rank among the draws is uniform. "state" is the state halfway through; for epidemics, the
number infectious. "beta" is the first coefficient.

"Too high" and "too wide" say how far the draws err in that way, in standard errors. p is from Neyman's
smooth test of order 4, and a row is rejected below {level} divided by its model's number of rows. The wrong
sampler shows that the test can fail: it estimates the current likelihood afresh at each iteration, with few
particles.
"""


def render(results: Results) -> str:
    runs, rows = results["calibration"], []
    for name, run in runs.items():
        for quantity, ranks in run["ranks"].items():
            found = Uniformity.of(ranks)
            figures = [f"{found.too_high:.1f}", f"{found.too_wide:.1f}", f"{found.p_value:.2g}"]
            verdict = "**rejected**" if found.is_rejected(len(run["ranks"])) else "passes"
            rows.append([_RUNS[name][0], quantity, len(ranks), *figures, verdict])
    return paragraphs(
        _METHOD.format(level=LEVEL, **next(iter(runs.values()))) if runs else "",
        table(["Model", "Quantity", "Data sets", "Too high", "Too wide", "p", "Verdict"], rows),
    )
