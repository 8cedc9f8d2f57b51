"""Regressions with many coefficients, beside NUTS on explicit states."""

from collections.abc import Iterator

from benchmarks import posterior
from benchmarks.harness.markdown import ABSENT, number, paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.sections.sampling import CHAINS, DRAWS, QUICK_BUDGET
from benchmarks.workloads import MANY_PARAMETERS

TITLE = "Many parameters"

_SEEDS = 3  # For pmc_smc. nutpie is slow enough here to get one.
_FORM = "noncentred"  # nutpie's better one for all three.


def measurements(quick: bool) -> Iterator[Measurement]:
    given = {"chains": CHAINS, "budget": QUICK_BUDGET if quick else {"draws": DRAWS}}
    for workload in MANY_PARAMETERS:
        for sampler, module, extra, seeds in (
            (PRODUCT, "product.sampling", {}, 1 if quick else _SEEDS),
            ("nutpie", "peers.nutpie_nuts", {"form": _FORM}, 1),
        ):
            arguments = given | extra | {"workload": workload}
            yield Measurement(
                f"{workload}/{sampler}",
                "benchmarks.repeats:with_seeds",
                {"target": f"benchmarks.{module}:sample", "arguments": arguments, "seeds": seeds},
                digest=posterior.summarise_seeds,
                expected_seconds=20 if sampler == PRODUCT else 50,
            )


_METHOD = f"""
The rate is the smallest bulk ESS over all the parameters, per CPU second, measured as under Sampling. It
is the median over {_SEEDS} seeds for pmc_smc, and of one for nutpie, which samples the transition noise.
*Deviation* is the largest distance between the two samplers' posterior means, in standard errors. Among so
many parameters, chance alone takes it to about 3.
"""
_HEADER = ("Workload", "pmc_smc (lowest seed)", "Call, s", "Worst R-hat", "nutpie", "Ratio", "Deviation")


def _rows(runs: dict[str, dict]) -> Iterator[list]:
    for name, workload in MANY_PARAMETERS.items():
        if not (own := runs.get(f"{name}/{PRODUCT}")):
            continue
        rate, compared = posterior.ess_per_second(own, "call_seconds"), [ABSENT] * 3
        if peer := runs.get(f"{name}/nutpie"):
            deviation = posterior.largest_deviation(own, posterior.estimates(peer))
            other = posterior.ess_per_second(peer)
            compared = [number(other), speedup(rate / other), f"{deviation:.1f}"]
        rates = f"{number(rate)} ({number(own['lowest_rate'])})"
        yield [workload.title, rates, own["call_seconds"], f"{own['worst_rhat']:.3f}", *compared]


def render(results: Results) -> str:
    return paragraphs(_METHOD, table(_HEADER, _rows(results["parameters"])))
