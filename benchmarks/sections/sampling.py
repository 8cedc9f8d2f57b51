"""Smallest bulk ESS per CPU second, on every workload."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import posterior
from benchmarks.harness.markdown import ABSENT, number, paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.harness.process import PARTICLES_PYTHON
from benchmarks.posterior import converged, ess_per_second
from benchmarks.workloads import COMPARED, Estimate

TITLE = "Sampling"

QUICK_BUDGET = {"draws": 40, "tune": 60}

SEEDS, CHAINS, DRAWS = 5, 2, 2000

# nutpie's better form for each workload.
NUTS_FORMS = dict.fromkeys(("w1b", "w3", "polio", "student", "laplace", "logistic", "binomial"), "centred")
NUTS_FORMS |= dict.fromkeys(("w2", "pound_dollar", "omxs30"), "noncentred") | {"w1": "residual"}
PMH_SECONDS = {"w1": 15, "w2": 20, "w3": 20, "student": 25, "laplace": 25, "influenza": 40}
STOCHVOL_DRAWS = {"w2": 30_000, "pound_dollar": 30_000}


def measurements(quick: bool) -> Iterator[Measurement]:
    """A peer that might be the fastest on a workload gets all the seeds, and a much slower one gets one."""
    equal = {"chains": CHAINS, "budget": QUICK_BUDGET if quick else {"draws": DRAWS}}

    def run(workload: str, sampler: str, module: str, given: dict, is_close: bool, **options) -> Measurement:
        arguments = {
            "target": f"benchmarks.{module}:sample",
            "arguments": {"workload": workload} | given,
            "seeds": SEEDS if is_close and not quick else 1,
        }
        name, digest = f"{workload}/{sampler}", posterior.summarise_seeds
        return Measurement(name, "benchmarks.repeats:with_seeds", arguments, digest=digest, **options)

    for workload in COMPARED:
        yield run(workload, PRODUCT, "product.sampling", equal, True, expected_seconds=20)
        if form := NUTS_FORMS.get(workload):
            given, is_close = equal | {"form": form}, workload not in STOCHVOL_DRAWS
            seconds = 100 if form == "noncentred" else 20
            yield run(
                workload, f"nutpie-{form}", "peers.nutpie_nuts", given, is_close, expected_seconds=seconds
            )
        if draws := STOCHVOL_DRAWS.get(workload):
            yield run(workload, "stochvol", "peers.stochvol", {"draws": 200 if quick else draws}, True)
        if workload in PMH_SECONDS:
            given = {"seconds": 0.5 if quick else PMH_SECONDS[workload]}
            yield run(workload, "jax", "peers.jax_by_hand", given, workload == "w1", expected_seconds=35)
            yield run(workload, "pypomp", "peers.pypomp_pmh", given, False, expected_seconds=35)
            if workload not in ("influenza", "laplace"):
                yield run(workload, "particles", "peers.particles.pmh", given, False, python=PARTICLES_PYTHON)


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


def _rate(run: dict) -> float:
    return ess_per_second(run, "call_seconds")


def _label(name: str, run: dict) -> str:
    return name if converged(run) else f"{name} †"


def _races(results: Results) -> list[tuple[str, dict, dict[str, dict]]]:
    """Each workload with our run and the peers' from the fastest; the widest lead first."""
    races = []
    for workload in COMPARED:
        peers = _runs(results, workload)
        if (own := peers.pop(PRODUCT, None)) and peers:
            races.append((workload, own, dict(sorted(peers.items(), key=lambda item: -_rate(item[1])))))
    return sorted(races, key=lambda race: max(map(_rate, race[2].values())) / _rate(race[1]))


def headline(results: Results) -> str:
    rows = []
    for workload, own, peers in _races(results):
        name, best = next(iter(peers.items()))
        rates = f"{number(_rate(own))} ({number(own['lowest_rate'])})"
        lead = speedup(_rate(own) / _rate(best)) if best["ess"] >= _FEWEST_FOR_A_RATE else "did not converge"
        rows.append([COMPARED[workload].title, rates, _label(name, best), _rate(best), lead])
    return paragraphs(
        table(("Workload", "pmc_smc (lowest seed)", "Fastest peer", "Its rate", "Ratio"), rows),
        f"† R-hat above {posterior.MAX_RHAT} or ESS below {posterior.MIN_ESS}, so the rate is rough.",
    )


def _detail_rows(results: Results) -> Iterator[list]:
    for workload, own, peers in _races(results):
        source, reference = _reference(workload, peers)
        deviation = f"{posterior.largest_deviation(own, reference):.1f}, {source}" if reference else ABSENT
        others = ", ".join(
            f"{_label(name, run)} {number(_rate(run))}" for name, run in list(peers.items())[1:]
        )
        best = next(iter(peers.values()))
        tails = [run["tail_ess"] / run["call_seconds"] for run in (own, best) if converged(run)]
        figures = [own["call_seconds"], own["compile_seconds"], own["ess"], own["tail_ess"]]
        figures += [speedup(tails[0] / tails[1]) if len(tails) == 2 else ABSENT, f"{own['worst_rhat']:.3f}"]
        yield [COMPARED[workload].title, *figures, deviation, others or ABSENT]


_FEWEST_FOR_A_RATE = 10  # Effective draws.
_METHOD = f"""
The rate is the smallest bulk ESS over the parameters, per CPU second of the whole `pm.sample(cores=1)` call
with default settings, warm-up counted and compilation apart. It is the median over {SEEDS} seeds, of {CHAINS}
chains of {DRAWS:,} draws. nutpie runs chains of the same length on explicit states, in its better form.
stochvol is a sampler for the volatility model alone. The PMH peers (jax, which is written by hand, pypomp and
particles) start at the posterior mean and get the proposal and the particle count for free. A peer that is
far slower than another, or does not converge, runs one seed.
"""
_DETAILS = """
For pmc_smc's median seed: *Compile* is building the model plus the first call's extra, with the disk caches
as they were. *Deviation* is the largest distance of a posterior mean from the reference, in standard errors.
Overrelaxation helps the bulk more than the tails, so the ratio to the fastest peer is given for tail ESS too.
"""
_DETAIL_HEADER = (
    "Workload",
    "Call, s",
    "Compile, s",
    "ESS",
    "Tail ESS",
    "Ratio in the tails",
    "Worst R-hat",
    "Deviation",
    "Other peers' rates",
)


def render(results: Results) -> str:
    return paragraphs(
        _METHOD,
        headline(results),
        "![Effective samples per CPU second, by workload and sampler](performance.png)",
        _DETAILS,
        table(_DETAIL_HEADER, _detail_rows(results)),
    )


def plot(results: Results, folder: Path) -> None:
    from benchmarks.rate_plot import draw

    runs = {spec.title: _runs(results, workload) for workload, spec in COMPARED.items()}
    if any(runs.values()):
        draw({title: each for title, each in runs.items() if each}, folder / "performance.png")
