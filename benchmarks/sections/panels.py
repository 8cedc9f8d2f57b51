"""How the cost of a panel grows with its series, and its effective draws beside nutpie's."""

from collections.abc import Iterator

from benchmarks.harness.markdown import ABSENT, number, paragraphs, speedup, table
from benchmarks.harness.measurement import Measurement, Results
from benchmarks.panel_cases import ROWS
from benchmarks.posterior import ess_per_second, summarise

TITLE = "Large panels"

SIZES, COMPARED = (100, 1_000, 10_000), 1_000
DRAWS, FEW_DRAWS = 1_000, 50
NUTS_STATES = {"pooled": "centred", "centred": "noncentred"}  # How nutpie writes the states, for each form.
LABELS = {"pooled": "Pooled", "centred": "Random effect"}


def measurements(quick: bool) -> Iterator[Measurement]:
    def own(form: str, size: int, draws: int) -> Measurement:
        arguments = {"n_series": size, "form": form, "draws": 20 if quick else draws}
        target = "benchmarks.product.panels:fit"
        return Measurement(
            f"{form}/{size}", target, arguments, digest=_digest, expected_seconds=20 + size / 100
        )

    compared = SIZES[0] if quick else COMPARED
    for form, states in NUTS_STATES.items():
        for size in SIZES[: 1 if quick else None]:
            yield own(form, size, DRAWS if size <= COMPARED else FEW_DRAWS)
        budget = {"draws": 20, "tune": 40} if quick else {"draws": DRAWS}
        arguments = {"n_series": compared, "form": form, "states": states, "budget": budget}
        target = "benchmarks.peers.nutpie_panels:sample"
        yield Measurement(f"{form}/nutpie", target, arguments, digest=_digest, expected_seconds=45)


def _digest(result: dict) -> dict:
    """Only the worst of thousands of parameters is kept."""
    return {key: value for key, value in summarise(result).items() if key != "parameters"}


def _costs(run: dict) -> list[float]:
    return [*run["phases"].values(), run["megabytes"]]


def _growth(runs: dict[str, dict]) -> Iterator[list]:
    for form in NUTS_STATES:
        smaller = None
        for size in (size for size in SIZES if f"{form}/{size}" in runs):
            costs = _costs(runs[f"{form}/{size}"])
            most = max(new / old for new, old in zip(costs, smaller, strict=True)) if smaller else None
            yield [LABELS[form], f"{size:,}", *costs, f"{number(most)}x" if most else ABSENT]
            smaller = costs


def _rates(runs: dict[str, dict]) -> Iterator[list]:
    for form in NUTS_STATES:
        if (own := runs.get(f"{form}/{COMPARED}")) and (peer := runs.get(f"{form}/nutpie")):
            rates = ess_per_second(own), ess_per_second(peer)
            yield [LABELS[form], *rates, speedup(rates[0] / rates[1])]


_GROWTH = f"""
Poisson counts with an autoregressive log rate, {ROWS} rows a series, one chain with default settings. CPU
seconds of each phase, and the peak memory that the fit adds. Build includes compiling, and Trace the
convergence checks. States and Forecast are for 10 draws. The largest fits make {FEW_DRAWS} draws, and the
others {DRAWS:,}.
"""
_RATES = f"""
Smallest bulk ESS per CPU second at {COMPARED:,} series, over the shared parameters and every series' level.
Warm-up is counted and compiling is not. Both make {DRAWS:,} draws, and nutpie samples the states.
"""


def render(results: Results) -> str:
    runs = results["panels"]
    phases = next((list(run["phases"]) for run in runs.values() if "phases" in run), [])
    growth = table(["Panel", "Series", *phases, "MB", "Largest growth"], _growth(runs))
    return paragraphs(
        _GROWTH, growth, _RATES, table(["Panel", "pmc_smc", "nutpie", "Speed-up"], _rates(runs))
    )
