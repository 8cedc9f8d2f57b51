"""Whether PMH or NUTS is the better tool where the likelihood is exact."""

from collections.abc import Iterator

from benchmarks import posterior
from benchmarks.harness.markdown import paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.sections.sampling import CHAINS, DRAWS, QUICK_BUDGET

TITLE = "PMH or NUTS on an exact likelihood"

_CASES = {
    "autoregression": "Linear Gaussian, 3 parameters",
    "regression": "Linear Gaussian, 53 parameters",
    "regimes": "Three regimes, 10 parameters",
}
_SAMPLERS, _SEEDS = (PRODUCT, "nutpie"), 3


def measurements(quick: bool) -> Iterator[Measurement]:
    given = {"chains": CHAINS, "budget": QUICK_BUDGET if quick else {"draws": DRAWS}}
    for case in _CASES:
        for sampler in _SAMPLERS:
            arguments = {
                "target": "benchmarks.product.tools:sample",
                "arguments": given | {"case": case, "sampler": sampler},
                "seeds": 1 if quick else _SEEDS,
            }
            yield Measurement(
                f"{case}/{sampler}",
                "benchmarks.repeats:with_seeds",
                arguments,
                digest=posterior.summarise_seeds,
                expected_seconds=30,
            )


_METHOD = f"""
`pm.sample()` beside nutpie on `exact_model`, each with {CHAINS} chains of {DRAWS:,} draws on 1,000 rows. The
rate is the smallest bulk ESS per CPU second, the median over {_SEEDS} seeds. *First call* is the CPU seconds
of compiling and of a short run, which the rate leaves out.
"""
_HEADER = ("Model", "PMH", "nutpie", "Ratio", "First call: PMH", "nutpie")


def _rows(runs: dict[str, dict]) -> Iterator[list]:
    for case, title in _CASES.items():
        pair = [runs[name] for sampler in _SAMPLERS if (name := f"{case}/{sampler}") in runs]
        if len(pair) == len(_SAMPLERS):
            own, peer = map(posterior.ess_per_second, pair)
            yield [title, own, peer, speedup(own / peer), *(run["compile_seconds"] for run in pair)]


def render(results: Results) -> str:
    return paragraphs(_METHOD, table(_HEADER, _rows(results["tools"])))
