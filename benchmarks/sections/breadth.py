"""How every public call grows with its input, and how soon it answers Ctrl-C."""

from benchmarks.harness.markdown import paragraphs, table
from benchmarks.harness.measurement import Measurement, Results

TITLE = "Every call"

_AFTER_A_FIT = ["filter_states, trace", "sample_states", "forecast"]
_WHAT_IF = ["simulate", "forecast, counterfactual", "compare"]
_PLOTS = [
    "plot_states",
    "plot_filter",
    "plot_residuals",
    "plot_forecast",
    "plot_comparison",
    "plot_particles",
]
_PROCESSES = {
    "particles": {
        "herd": [
            *("build", "pm.sample_prior_predictive", "pm.sample_posterior_predictive", "estimate_loglik"),
            *("filter_states, point", *_AFTER_A_FIT, "sample_states, no seed", "predictive_scores"),
            *(*_WHAT_IF, "simulate, prior", "resume", "diagnose", "compare_posteriors", *_PLOTS),
        ],
    },
    "others": {
        "track": ["build", "estimate_loglik", *_AFTER_A_FIT, "most_likely_states", "pm.sample", "profile"],
        "regimes": [
            *("build", "estimate_loglik", "filter_states, point", *_AFTER_A_FIT, *_WHAT_IF),
            *("most_likely_states", "pm.sample", "SMC2, variational"),
        ],
        "panel": ["build", "exact_model", "sample_states", "simulate", "diagnose"],
        "volatility": ["build", "forecast, point", "maximize", "SMC2, variational"],
        "level": ["build", "SMC2, particle learning"],
    },
}
_MODELS = {
    "herd": "`StateSpace`, Gamma moves",
    "track": "`LinearGaussian`, 4 states",
    "regimes": "`HiddenMarkov`, 4 states",
    "panel": "`LGSS`, series of 30 rows",
    "volatility": "`StochasticVolatility`",
    "level": "`LocalLevel`",
}


def measurements(quick: bool) -> list[Measurement]:
    rows, waiting = (60, {"scale": 0.05, "seconds": 0.05}) if quick else (300, {"scale": 1, "seconds": 1})
    return [
        *(
            Measurement(
                name, "benchmarks.product.breadth:growth", {"calls": calls, "rows": rows}, expected_seconds=60
            )
            for name, calls in _PROCESSES.items()
        ),
        Measurement("interrupts", "benchmarks.product.breadth:interrupts", waiting, wall_clock=True),
    ]


_GROWTH = """
CPU seconds, and the rise in peak memory, on models that no other section uses. Calls share a process, with
compiled code cached on disk. A trace has 200 draws of 64 particles. `filter_states`, `predictive_scores`,
`compare` and `diagnose` use 4 or 5 of them, and `sample_states` with no seed 10. Prior predictive sampling
makes 1,000 draws, `pm.sample` takes 100 steps of NUTS, and a forecast is a tenth of the series. `resume` adds
20 draws, `maximize` and `profile` have two starts, and `SMC2` has 256 draws.
"""
_INTERRUPTS = """
The longest that a real SIGINT waited, when one was sent every 20 ms through the first second of a long call.
The last of them ends the call. Numba drops one that lands while it generates machine code, which PyMC's
predictive sampling does for a moment at the start of each call; then it takes a second Ctrl-C.
"""


def _call(name: str) -> str:
    function, comma, rest = name.partition(",")
    return name if function == "build" or " " in function else f"`{function}`{comma}{rest}"


def render(results: Results) -> str:
    own = results["breadth"]
    runs = [own[name] for name in _PROCESSES if name in own]
    rows = runs[0]["rows"] if runs else 0
    header = ["Model", "Call", "First, s", f"{rows:,} rows, s", f"{10 * rows:,} rows, s"]
    header += [f"{rows:,} rows, MB", f"{10 * rows:,} rows, MB"]
    costs = [
        [_MODELS[each["model"]], _call(each["call"])]
        + [f"{seconds:.2f}" for seconds in each["seconds"]]
        + [f"{megabytes:.0f}" for megabytes in each["megabytes"]]
        for run in runs
        for each in run["calls"]
    ]
    waits = [
        [_call(name.split("; ")[0]), name.split("; ")[1], f"{seconds:.2f}"]
        for name, seconds in own.get("interrupts", {}).items()
    ]
    return paragraphs(_GROWTH, table(header, costs), _INTERRUPTS, table(["Call", "Input", "Seconds"], waits))
