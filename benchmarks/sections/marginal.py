"""Models whose states are integrated out, beside nutpie."""

from benchmarks import posterior
from benchmarks.harness.markdown import paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results

TITLE = "States integrated out"

# Each one's title, and the draws in a chain for pmc_smc and for nutpie.
_WORKLOADS = {
    "trend": ("Trend inflation", 2000, 1000),
    "factor": ("A factor with volatility, 6 series", 2000, 1000),
    "var": ("Drifting VAR, 15 states", 1000, 300),
    "hamilton": ("Hamilton's switching AR(4)", 2000, 1000),
    "kim": ("Switching trend and cycle", 1000, 300),
    "captures": ("Capture-recapture, 380 animals", 1000, 1000),
    "counts": ("Dail-Madsen, 200 sites", 500, 400),
}
_QUICK_DRAWS = 20

_METHOD = """
Each model is a plain `StateSpace` under default settings. The rate is the smallest bulk ESS of two chains per
CPU second, warm-up counted and compilation apart, for one seed. nutpie has continuous states as variables,
and discrete ones summed out by hand. Its models share no code with the filters, so they are the reference:
*Deviation* is the largest distance between the two posterior means, in standard errors. The first three use
statsmodels' US macroeconomic data, and the others simulated data.
"""
_HEADER = ("Model", "Filter", "Call, s", "ESS", "R-hat", "Rate", "nutpie (R-hat)", "Ratio", "Deviation")


def measurements(quick: bool) -> list[Measurement]:
    return [
        Measurement(
            f"{workload}/{sampler}",
            f"benchmarks.marginal.{module}:sample",
            {"workload": workload, "draws": _QUICK_DRAWS if quick else draws},
            digest=posterior.summarise,
            expected_seconds=30,
        )
        for workload, (_, *lengths) in _WORKLOADS.items()
        for sampler, module, draws in zip((PRODUCT, "nutpie"), ("product", "nuts"), lengths, strict=True)
    ]


def render(results: Results) -> str:
    rows = []
    for workload, (title, *_) in _WORKLOADS.items():
        own, peer = (results["marginal"].get(f"{workload}/{sampler}") for sampler in (PRODUCT, "nutpie"))
        if own and peer:
            rate, rival = (posterior.ess_per_second(run, "call_seconds") for run in (own, peer))
            deviation = posterior.largest_deviation(own, posterior.estimates(peer))
            figures = own["call_seconds"], own["ess"], f"{own['rhat']:.3f}", rate
            compared = f"{rival:,.1f} ({peer['rhat']:.2f})", speedup(rate / rival), f"{deviation:.1f}"
            rows.append([title, f"{own['filter']}, {own['particles']:,}", *figures, *compared])
    return paragraphs(_METHOD, table(_HEADER, rows))
