"""How the cost of an effective draw grows with the length of the series."""

import math
from collections.abc import Iterator

from benchmarks.harness.markdown import paragraphs, table
from benchmarks.harness.measurement import Measurement, Results
from benchmarks.posterior import converged, ess_per_second, summarise
from benchmarks.sections.sampling import QUICK_BUDGET

TITLE = "Long series"

LENGTHS = (1_000, 10_000, 100_000)


def measurements(quick: bool) -> Iterator[Measurement]:
    budget = QUICK_BUDGET if quick else {}
    for length in LENGTHS[: 1 if quick else None]:
        yield Measurement(
            str(length),
            "benchmarks.product.sampling:sample",
            {"workload": f"volatility_{length}", "chains": 2, "budget": budget},
            digest=summarise,
            expected_seconds=20 + length / 1000,
        )


def _rows(runs: dict[str, dict]) -> Iterator[list]:
    shorter = None
    for name, run in runs.items():
        length, cost = int(name), 1 / ess_per_second(run)
        exponent = f"{math.log(cost / shorter[1], length / shorter[0]):.2f}" if shorter else None
        shorter = length, cost
        yield [
            f"{length:,}" if converged(run) else f"{length:,} (not converged)",
            1e3 * cost,
            1e3 / ess_per_second(run, "call_seconds"),
            exponent,
            run["ess"],
            f"{run['rhat']:.3f}",
            run["setting"],
        ]


_METHOD = """
CPU milliseconds for each effective draw, warm-up counted, on simulated volatility with phi = 0.95. The
exponent is the power of T by which the loop's cost grew from the row above: 1 is linear.
"""


def render(results: Results) -> str:
    header = ["T", "Loop, ms", "Whole call, ms", "Exponent", "ESS", "R-hat", "Run"]
    return paragraphs(_METHOD, table(header, _rows(results["scaling"])))
