"""Filters and fits of published epidemic models beside pypomp's, and the jump process beside a plain loop."""

import itertools

import numpy as np

from benchmarks.harness.clock import timed
from benchmarks.harness.markdown import paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.posterior import draws_of, summarise

TITLE = "Epidemic models"

_TITLES = {"measles": "London measles, 5,110 sub-steps", "cholera": "Dhaka cholera, 12,000 sub-steps"}
_PARTICLES, _RUNS = 1_000, 30
# Each model's title, and the model whose pypomp run is its unit of cost.
_FITS = {"measles": ("London measles", "measles"), "cholera": ("Dhaka cholera", "cholera")}
_FITS |= {"blowflies": ("Blowflies", "measles"), "age_groups": ("SIR, 20 age groups", "measles")}
_DRAWS = dict.fromkeys(("measles", "age_groups"), 500)  # In a chain, to bound the time.
_IF2 = {"n_particles": 2_000, "iterations": 20, "rounds": 5}
# The best log-likelihood known, and the CPU seconds after which IF2 gives up.
_IF2_GOALS = {"measles": (-3799.5, 2_000), "cholera": (-3745.5, 3_000)}
_JUMPS = {"rates": [1, 0.005, 0.6], "start": [50, 100], "duration": 2.0, "observed": 160.0}


def measurements(quick: bool) -> list[Measurement]:
    size = {"n_particles": 16 if quick else _PARTICLES, "runs": 2 if quick else _RUNS}
    found = []
    for name in _TITLES:
        found += [
            Measurement(f"{name}/{own}", f"{__name__}:own_runs", size | {"name": name, "filter_name": own})
            for own in ("bootstrap", "tilted")
        ]
        found.append(
            Measurement(f"{name}/pypomp", f"{__name__}:peer_runs", size | {"name": name}, expected_seconds=60)
        )
    for name in () if quick else _FITS:  # Warm-up alone takes minutes.
        slow = {"arguments": {"name": name}, "expected_seconds": 600}
        found.append(Measurement(f"fit/{name}", f"{__name__}:fit", digest=summarise, **slow))
        if name in _TITLES:
            found += [
                Measurement(f"{call}/{name}", f"{__name__}:{call}", **slow) for call in ("maximum", "if2")
            ]
    jumps = _JUMPS | {"count": 100 if quick else 500_000}
    return [
        *found,
        Measurement(f"jumps/{PRODUCT}", f"{__name__}:own_jumps", jumps),
        Measurement("jumps/numba", "benchmarks.peers.numba_jumps:simulate", jumps),
    ]


def own_runs(name: str, filter_name: str, n_particles: int, runs: int) -> dict:
    import pmc_smc as smc
    from benchmarks.product.epidemics import MODELS

    build, point = MODELS[name]
    options = {"model": build(), "filter": filter_name, "n_particles": n_particles, "random_seed": 1}
    smc.estimate_loglik(point, replicates=1, **options)
    logliks, seconds = timed(lambda: smc.estimate_loglik(point, replicates=runs, **options))
    return {"logliks": logliks, "seconds": seconds / runs}


def fit(name: str) -> dict:
    import pymc as pm

    from benchmarks.product.epidemics import MODELS

    build, point = MODELS[name]
    options = {"model": build(), "chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    trace, seconds = timed(lambda: pm.sample(_DRAWS.get(name, 1_000), **options))
    return {"draws": draws_of(trace, tuple(point)), "seconds": seconds}


def maximum(name: str) -> dict:
    import pmc_smc as smc
    from benchmarks.product.epidemics import MODELS

    model = MODELS[name][0]()
    found, seconds = timed(lambda: smc.maximize(model=model, random_seed=1, progressbar=False))
    return {"loglik": found.loglik, "error": found.loglik_error, "seconds": seconds}


def if2(name: str) -> dict:
    """Search from one draw of the prior after another. Our tilted filter judges each round's estimate."""
    import pymc as pm

    import pmc_smc as smc
    from benchmarks.peers.pypomp_published import iterated_filtering
    from benchmarks.product.epidemics import MODELS

    model, names = MODELS[name][0](), list(MODELS[name][1])
    options = {"model": model, "filter": "tilted", "n_particles": _PARTICLES, "random_seed": 1}
    best_known, allowed = _IF2_GOALS[name]
    best, seconds = -np.inf, 0.0
    for starts in itertools.count(1):
        start = dict(zip(names, pm.draw([model[each] for each in names], random_seed=starts), strict=True))
        for point, cost in iterated_filtering(name, start, **_IF2):
            logliks = smc.estimate_loglik(point, replicates=4, **options)
            best = max(best, np.logaddexp.reduce(logliks) - np.log(len(logliks)))
            seconds += cost
            if best > best_known - 2 or seconds > allowed:
                return {"loglik": best, "seconds": seconds, "starts": starts}


def peer_runs(name: str, n_particles: int, runs: int) -> dict:
    from benchmarks.peers.pypomp_published import filter_runs
    from benchmarks.product.epidemics import MODELS

    return filter_runs(name, MODELS[name][1], n_particles, runs)


def own_jumps(rates: list[float], start: list[int], duration: float, observed: float, count: int) -> dict:
    import pymc as pm

    import pmc_smc as smc

    def hazards(x):
        return [rates[0] * x[0], rates[1] * x[0] * x[1], rates[2] * x[1]]

    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial=np.array(start),
            transition=lambda x: smc.gillespie(x, hazards, [[1, 0], [-1, 1], [0, -1]], duration),
            observation=lambda x: pm.Normal.dist(x[0], 10),
            observed=[observed],
        )
    options = {"model": model, "filter": "bootstrap", "random_seed": 1}
    smc.estimate_loglik({}, n_particles=8, **options)
    (loglik,), seconds = timed(lambda: smc.estimate_loglik({}, n_particles=count, replicates=1, **options))
    return {"seconds": seconds, "loglik": loglik}


_METHOD = f"""
{_RUNS} runs of {_PARTICLES:,} particles at the published estimates, through `estimate_loglik`. Variance
times time is what a run of unit variance would cost, and so sets the cost of a fit. So few runs give a
variance only to within a half.
"""
_HEADER = ("Model", "Filter", "Run, s", "Faster by", "Mean log L", "Variance", "Variance x time", "Lower by")


def _rows(runs: dict[str, dict]) -> list[list]:
    rows = []
    for name, title in _TITLES.items():
        own = {key.partition("/")[2]: run for key, run in runs.items() if key.startswith(f"{name}/")}
        costs = {key: np.var(run["logliks"], ddof=1) * run["seconds"] for key, run in own.items()}
        for key, run in own.items():
            peer = own.get("pypomp") if key != "pypomp" else None
            rows.append(
                [
                    title,
                    key,
                    run["seconds"],
                    speedup(peer and peer["seconds"] / run["seconds"]),
                    f"{np.mean(run['logliks']):.1f}",
                    costs[key] / run["seconds"],
                    costs[key],
                    speedup(peer and costs["pypomp"] / costs[key]),
                ]
            )
    return rows


_FITTING = """
`pm.sample()` and `maximize` with their defaults, from the priors' centres. The fits have two chains, of
500 draws for measles and the age groups. The time includes loading or compiling the filters. A pypomp run is
one of 1,000 particles: on cholera for cholera, and on measles for the others. The last column scales the
time by 400 over the ESS.
"""
_FIT_HEADER = ("Model", "Parameters", "CPU, s", "Least ESS", "Worst R-hat", "pypomp runs for ESS 400")
_MAXIMISING = """
IF2 is pypomp's. From each draw of the prior it makes {rounds} rounds of {iterations} iterations with
{n_particles:,} particles, and steps of 0.02 that shrink each round. The tilted filter judges each round. It
stops within 2 of the best value known, or when its time is up.
""".format(**_IF2)
_MAXIMUM_HEADER = ("Model", "`maximize`, s", "Its log L (error)", "IF2, s", "Starts", "Its best log L")


def _fit_rows(runs: dict[str, dict]) -> list[list]:
    rows = []
    for name, (title, unit) in _FITS.items():
        if run := runs.get(f"fit/{name}"):
            peer = runs.get(f"{unit}/pypomp")
            cost = run["seconds"] / peer["seconds"] * 400 / run["ess"] if peer else "-"
            rows.append(
                [title, len(run["parameters"]), run["seconds"], run["ess"], f"{run['rhat']:.3f}", cost]
            )
    return rows


def _maximum_rows(runs: dict[str, dict]) -> list[list]:
    rows = []
    for name, (title, _) in _FITS.items():
        if run := runs.get(f"maximum/{name}"):
            peer = runs.get(f"if2/{name}")
            rival = [peer["seconds"], peer["starts"], f"{peer['loglik']:.1f}"] if peer else [None] * 3
            rows.append([title, run["seconds"], f"{run['loglik']:.1f} ({run['error']:.1f})", *rival])
    return rows


def render(results: Results) -> str:
    runs = results["epidemics"]
    blocks = [_METHOD, table(_HEADER, _rows(runs))]
    if rows := _fit_rows(runs):
        blocks += [_FITTING, table(_FIT_HEADER, rows)]
    if rows := _maximum_rows(runs):
        blocks += [table(_MAXIMUM_HEADER, rows), _MAXIMISING]
    if (own := runs.get(f"jumps/{PRODUCT}")) and (peer := runs.get("jumps/numba")):
        blocks.append(
            f"`gillespie` moves predators and prey {peer['seconds'] / own['seconds']:.1f} times as fast as "
            "the direct method in a plain Numba loop, with the rest of the filter counted against it. Their "
            f"log-likelihoods of one count are {own['loglik']:.3f} and {peer['loglik']:.3f}."
        )
    return paragraphs(*blocks)
