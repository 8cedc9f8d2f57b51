"""Smallest bulk ESS per CPU second, on every workload."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import posterior
from benchmarks.harness.markdown import ABSENT, paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.harness.process import PARTICLES_PYTHON
from benchmarks.posterior import converged, ess_per_second
from benchmarks.workloads import COMPARED, Estimate

TITLE = "Sampling"

QUICK_BUDGET = {"draws": 40, "tune": 60}

# Form: draws for each of two chains. Both forms run where neither is clearly better.
NUTS_FORMS = {
    "w1": {"residual": 2000},
    "w1b": {"centred": 2000, "noncentred": 1000},
    "w2": {"noncentred": 1500},
    "w3": {"centred": 2000},
    "pound_dollar": {"noncentred": 1500},
    "omxs30": {"noncentred": 1500},
    "polio": {"centred": 2000, "noncentred": 2000},
    "student": {"centred": 2000, "noncentred": 2000},
    "laplace": {"centred": 2000, "noncentred": 2000},
    "logistic": {"centred": 2000, "noncentred": 2000},
    "binomial": {"centred": 2000, "noncentred": 2000},
}
# Where the race is close, both sides also run one longer job: a short run is good to only a quarter.
EQUAL_WORKLOADS, EQUAL_CHAINS, EQUAL_DRAWS = ("w1", "w3", "student"), 4, 2000
PMH_SECONDS = {"w1": 15, "w2": 20, "w3": 20, "student": 25, "laplace": 25, "influenza": 40}
STOCHVOL_DRAWS = {"w2": 30_000, "pound_dollar": 30_000}


def measurements(quick: bool) -> Iterator[Measurement]:
    budget = QUICK_BUDGET if quick else {}

    def run(
        workload: str, sampler: str, module: str, arguments: dict, group: str = "", **options
    ) -> Measurement:
        target, arguments = f"benchmarks.{module}:sample", {"workload": workload} | arguments
        return Measurement(
            f"{group}{workload}/{sampler}", target, arguments, digest=posterior.summarise, **options
        )

    equal = {"chains": EQUAL_CHAINS, "budget": {"draws": EQUAL_DRAWS} | budget}
    for workload in EQUAL_WORKLOADS:
        form = {"form": next(iter(NUTS_FORMS[workload]))}
        yield run(workload, PRODUCT, "product.sampling", equal, "equal-", expected_seconds=20)
        yield run(workload, "nutpie", "peers.nutpie_nuts", equal | form, "equal-", expected_seconds=15)
    for workload in COMPARED:
        yield run(workload, PRODUCT, "product.sampling", {"chains": 2, "budget": budget}, expected_seconds=40)
        for form, draws in NUTS_FORMS.get(workload, {}).items():
            arguments = {"form": form, "chains": 2, "budget": {"draws": draws} | budget}
            yield run(workload, f"nutpie-{form}", "peers.nutpie_nuts", arguments, expected_seconds=25)
        if workload in STOCHVOL_DRAWS:
            yield run(
                workload, "stochvol", "peers.stochvol", {"draws": 200 if quick else STOCHVOL_DRAWS[workload]}
            )
        if workload in PMH_SECONDS:
            arguments = {"seconds": 0.5 if quick else PMH_SECONDS[workload]}
            yield run(workload, "jax", "peers.jax_by_hand", arguments, expected_seconds=35)
            yield run(workload, "pypomp", "peers.pypomp_pmh", arguments, expected_seconds=35)
            if workload not in ("influenza", "laplace"):
                options = {"python": PARTICLES_PYTHON, "expected_seconds": 30}
                yield run(workload, "particles", "peers.particles_pmh", arguments, **options)


def _runs(results: Results, workload: str) -> dict[str, dict]:
    prefix = f"{workload}/"
    return {
        name.removeprefix(prefix): run for name, run in results["sampling"].items() if name.startswith(prefix)
    }


def _reference(workload: str, peers: dict[str, dict]) -> tuple[str, dict[str, Estimate]]:
    if COMPARED[workload].reference:
        return "known means", COMPARED[workload].reference
    usable = [name for name, run in peers.items() if converged(run)]
    if not usable:
        return "none", {}
    best = max(usable, key=lambda name: peers[name]["ess"])
    return best, posterior.estimates(peers[best])


def _label(sampler: str, run: dict) -> str:
    return sampler if converged(run) else f"{sampler} †"


def _ratios(own: dict | None, peer: dict) -> list[str]:
    return [
        speedup(ess_per_second(own, clock) / ess_per_second(peer)) if own else ABSENT
        for clock in ("loop_seconds", "call_seconds")
    ]


def _own_rows(results: Results) -> Iterator[list]:
    for workload, spec in COMPARED.items():
        peers = _runs(results, workload)
        if own := peers.pop(PRODUCT, None):
            source, reference = _reference(workload, peers)
            yield [
                _label(spec.title, own),
                ess_per_second(own),
                ess_per_second(own, "call_seconds"),
                own["loop_seconds"],
                own["call_seconds"],
                own["compile_seconds"],
                own["ess"],
                f"{own['rhat']:.3f}",
                f"{posterior.largest_deviation(own, reference):.1f}" if reference else ABSENT,
                source,
            ]


def _peer_rows(results: Results) -> Iterator[list]:
    for workload, spec in COMPARED.items():
        peers = _runs(results, workload)
        own = peers.pop(PRODUCT, None)
        for rank, name in enumerate(sorted(peers, key=lambda name: -ess_per_second(peers[name]))):
            run = peers[name]
            yield [
                "" if rank else spec.title,
                _label(name, run),
                ess_per_second(run),
                *_ratios(own, run),
                run["loop_seconds"],
                run.get("compile_seconds"),
                run["ess"],
                f"{run['rhat']:.3f}",
                run["setting"],
            ]


def _equal_rows(results: Results) -> Iterator[list]:
    for workload in EQUAL_WORKLOADS:
        runs = _runs(results, f"equal-{workload}")
        if (own := runs.get(PRODUCT)) and (peer := runs.get("nutpie")):
            rates = (ess_per_second(own), ess_per_second(own, "call_seconds"), ess_per_second(peer))
            yield [COMPARED[workload].title, *rates, *_ratios(own, peer), peer["setting"]]


_METHOD = """
The measure is the smallest bulk ESS over the parameters, per CPU second, with warm-up counted and
compilation apart. pmc_smc runs `pm.sample(chains=2, cores=1)` with its defaults, after a tiny call that
fills the caches. *Loop* runs from the first warm-up draw to the last draw; *call* is all of `pm.sample()`.
*Compile* is building the model plus the first call's extra, with the disk caches as they were.
*Deviation* is the largest distance of a posterior mean from the reference, in standard errors of the
difference. The logistic and Binomial workloads were not used in tuning pmc_smc. A row is one seed: its rate
varies by about a fifth, and falls to a third or less in the odd run where a chain sticks in a tail.
"""
_PEERS = f"""
nutpie samples every state, in the form named. The PMH peers (jax, which is written by hand, pypomp and
particles) start at the posterior mean and get the proposal covariance and particle count for free, so they
pay no warm-up. The two ratios are pmc_smc's ESS per second over the peer's. † marks R-hat above
{posterior.MAX_RHAT} or ESS below {posterior.MIN_ESS}: read that rate as an order of magnitude.
"""
_EQUAL = f"""
Above, nutpie has longer chains than a bare `pm.sample()`, which spreads its warm-up further. Here both
run {EQUAL_CHAINS} chains of {EQUAL_DRAWS:,} draws, on the workloads where nutpie comes closest.
"""
_EQUAL_HEADER = (
    "Workload",
    "ESS/s, loop",
    "ESS/s, call",
    "nutpie",
    "Ratio, loop",
    "Ratio, call",
    "nutpie's run",
)
_QUALITY = ("Compile, s", "ESS", "R-hat")
_OWN_HEADER = (
    "Workload",
    "ESS/s, loop",
    "ESS/s, call",
    "Loop, s",
    "Call, s",
    *_QUALITY,
    "Deviation",
    "Reference",
)
_PEER_HEADER = ("Workload", "Peer", "ESS/s", "Ratio, loop", "Ratio, call", "Run, s", *_QUALITY, "Run")


def render(results: Results) -> str:
    return paragraphs(
        _METHOD,
        "![Effective samples per CPU second, by workload and sampler](performance.png)",
        table(_OWN_HEADER, _own_rows(results)),
        _PEERS,
        table(_PEER_HEADER, _peer_rows(results)),
        _EQUAL,
        table(_EQUAL_HEADER, _equal_rows(results)),
    )


def plot(results: Results, folder: Path) -> None:
    from benchmarks.rate_plot import draw

    runs = {spec.title: _runs(results, workload) for workload, spec in COMPARED.items()}
    if any(runs.values()):
        draw({title: each for title, each in runs.items() if each}, folder / "performance.png")
