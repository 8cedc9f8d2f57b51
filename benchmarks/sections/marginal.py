"""Models from econometrics and ecology, most with states that are integrated out, beside nutpie."""

from benchmarks import posterior
from benchmarks.harness.markdown import ABSENT, number, paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results

TITLE = "Econometrics and ecology"

# Each one's title, the draws in a chain, and the seeds.
_WORKLOADS = {
    "trend": ("Trend inflation", 2000, 3),
    "factor": ("A factor with volatility, 6 series", 2000, 3),
    "hamilton": ("Hamilton's switching AR(4)", 2000, 3),
    "shadow": ("Shadow rate, censored", 2000, 3),
    "cir_euler": ("CIR diffusion, Euler steps", 2000, 3),
    "cir_exact": ("CIR diffusion, exact", 2000, 3),
    "captures": ("Capture-recapture, 380 animals", 1000, 1),
    "var": ("Drifting VAR, 15 states", 1000, 1),
    "kim": ("Switching trend and cycle", 1000, 1),
    "counts": ("Dail-Madsen, 200 sites", 1000, 1),
}
_SHORTENED = dict.fromkeys(("var", "kim", "counts"), 200)
_STAND_INS = {"cir_exact": "cir_euler"}  # NUTS has no gradient for the exact transition's density.
_QUICK_DRAWS = 20

_METHOD = """
Each model is a plain `StateSpace` under default settings. The rate is the smallest bulk ESS of two chains per
CPU second, warm-up counted and compilation apart. It is the median of three seeds in the first six rows, and
of one in the others. nutpie has continuous states as variables, and discrete ones summed out by hand. In the
last three rows its chains are of 200 draws, and beside the exact diffusion it runs the Euler one. Its models
share no code with the filters, so they are the reference: *Deviation* is the largest distance between the two
posterior means, in standard errors. The switching and the ecological models use simulated data, and the
others statsmodels' US macroeconomic data.
"""
_HEADER = (
    "Model",
    "Filter",
    "Call, s",
    "ESS",
    "R-hat",
    "Rate (lowest)",
    "nutpie (R-hat)",
    "Ratio",
    "Deviation",
)


def measurements(quick: bool) -> list[Measurement]:
    def run(workload: str, sampler: str, module: str, draws: int) -> Measurement:
        arguments = {
            "target": f"benchmarks.marginal.{module}:sample",
            "arguments": {"workload": workload, "draws": _QUICK_DRAWS if quick else draws},
            "seeds": 1 if quick else _WORKLOADS[workload][2],
        }
        name, digest = f"{workload}/{sampler}", posterior.summarise_seeds
        return Measurement(
            name, "benchmarks.repeats:with_seeds", arguments, digest=digest, expected_seconds=30
        )

    lengths = {workload: draws for workload, (_, draws, _) in _WORKLOADS.items()}
    peers = {
        workload: draws for workload, draws in (lengths | _SHORTENED).items() if workload not in _STAND_INS
    }
    return [run(workload, PRODUCT, "product", draws) for workload, draws in lengths.items()] + [
        run(workload, "nutpie", "nuts", draws) for workload, draws in peers.items()
    ]


def render(results: Results) -> str:
    rows, runs = [], results["marginal"]
    for workload, (title, *_) in _WORKLOADS.items():
        if not (own := runs.get(f"{workload}/{PRODUCT}")):
            continue
        rate, compared = posterior.ess_per_second(own, "call_seconds"), [ABSENT] * 3
        if peer := runs.get(f"{_STAND_INS.get(workload, workload)}/nutpie"):
            rival = posterior.ess_per_second(peer, "call_seconds")
            compared[:2] = f"{number(rival)} ({peer['worst_rhat']:.2f})", speedup(rate / rival)
            if workload not in _STAND_INS:
                compared[2] = f"{posterior.largest_deviation(own, posterior.estimates(peer)):.1f}"
        figures = own["call_seconds"], own["ess"], f"{own['worst_rhat']:.3f}"
        rates = f"{number(rate)} ({number(own['lowest_rate'])})"
        rows.append([title, f"{own['filter']}, {own['particles']:,}", *figures, rates, *compared])
    return paragraphs(_METHOD, table(_HEADER, rows))
