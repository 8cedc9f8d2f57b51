"""Online learning: the cost of an accurate evidence, of one update, and of sharing the work."""

import statistics

from benchmarks.harness.markdown import paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.harness.process import PARTICLES_PYTHON

TITLE = "Online learning"

_OWN, _PEER = "benchmarks.product.online", "benchmarks.peers.particles_smc2:evidence"
_COMPARED_ROWS = 100
_ERROR_DRAWS = 256
# The title, model, data, rows and seeds of each check of the evidence's error.
_ERRORS = {
    "error_linear": ("Linear Gaussian", "lgss", "w1", 250, 60),
    "error_volatility": ("Volatility", "volatility", "w2", 200, 40),
    "error_ricker": ("Ricker", "ricker", "w3", 100, 60),
    "error_bootstrap": ("Ricker, held to the bootstrap filter", "ricker_bootstrap", "w3", 100, 24),
    "error_influenza": ("Influenza", "influenza", "influenza", 14, 24),
    "error_nile": ("Nile, vague prior", "vague_level", "nile", 100, 150),
}


def measurements(quick: bool) -> list[Measurement]:
    stream = {"length": 60, "draws": 128} if quick else {"length": 500, "draws": 2000}
    own, peer = (
        ({"draws": 64, "runs": 2},) * 2 if quick else ({"draws": 512, "runs": 16}, {"draws": 50, "runs": 6})
    )
    compared = {"length": 10 if quick else _COMPARED_ROWS}
    return [
        Measurement(PRODUCT, f"{_OWN}:evidence", compared | own),
        Measurement("particles", _PEER, compared | peer, python=PARTICLES_PYTHON, expected_seconds=30),
        Measurement("update", f"{_OWN}:update", stream | {"length": min(stream["length"], 300)}),
        Measurement("threads", f"{_OWN}:threads", stream, cores=2),
        *(
            Measurement(
                name,
                f"{_OWN}:error",
                {"model": model, "data": data, "length": length, "draws": _ERROR_DRAWS, "seeds": seeds}
                | ({"length": 10, "seeds": 2} if quick else {}),
                expected_seconds=60,
            )
            for name, (_, model, data, length, seeds) in _ERRORS.items()
        ),
    ]


_EVIDENCE = f"""
The log evidence of the first {_COMPARED_ROWS} rows of W2, over repeated runs on one core. Variance falls as
1 / time, so the time to an error of 0.05 is the time of a run, scaled by its measured variance. pmc_smc's
time includes building the learner. So few runs give a variance only to a factor of about three.
"""
_ERROR = f"""
The spread of the log evidence between seeds, with its standard error, against the error that SMC2 claims, at
`draws={_ERROR_DRAWS}`. Each is a root mean square over all the rows.
"""
_UPDATE = """
One `update` that needs no move, on one core, against the bare filter loop on as many particles; and 500
rows of W2 on two threads against one, by the wall clock.
"""
_TRAFFIC = "What a cluster would carry, out and back, for the work that it would take over."


def _evidence_table(runs: dict[str, dict]) -> str:
    compared = {name: runs[name] for name in (PRODUCT, "particles") if name in runs}
    costs = {
        name: run["seconds"] * statistics.variance(run["estimates"]) / 0.05**2
        for name, run in compared.items()
    }
    rows = [
        [
            name,
            f"{len(run['estimates'])} of {run['draws']} draws",
            run["seconds"],
            f"{statistics.mean(run['estimates']):.2f}",
            statistics.stdev(run["estimates"]),
            run.get("claimed"),
            costs[name],
            speedup(costs[name] / costs[PRODUCT] if name != PRODUCT and PRODUCT in costs else None),
        ]
        for name, run in compared.items()
    ]
    header = ["Library", "Runs", "Seconds", "Mean", "sd", "Claimed sd", "Seconds to 0.05", "Speed-up"]
    return table(header, rows)


def _error_table(runs: dict[str, dict]) -> str:
    rows = [
        [
            title,
            run["rows"],
            run["seeds"],
            f"{run['true']:.3f} ({run['true_error']:.3f})",
            f"{run['claimed']:.3f}",
            f"{run['claimed'] / run['true']:.2f}",
        ]
        for name, (title, *_) in _ERRORS.items()
        if (run := runs.get(name))
    ]
    return table(["Model", "Rows", "Seeds", "True sd", "Claimed", "Ratio"], rows)


def render(results: Results) -> str:
    runs, rows, traffic = results["online"], [], []
    if update := runs.get("update"):
        own, bare = 1e3 * update["seconds"], 1e3 * update["bare_seconds"]
        rows.append(
            [f"Update of {update['draws']:,} x {update['n_particles']} / bare, ms", own, bare, own / bare]
        )
        for name, batch in update["traffic"].items():
            size, work = batch["bytes"], batch["seconds"]
            traffic.append([f"A {name}", batch["rows"], size / 1e6, 1e3 * work, 1e9 * work / size])
    if threads := runs.get("threads"):
        rows.append(["One thread / two, s", threads["one"], threads["two"], threads["one"] / threads["two"]])
    return paragraphs(
        _EVIDENCE,
        _evidence_table(runs),
        _ERROR,
        _error_table(runs),
        _UPDATE,
        table(["Measure", "First", "Second", "Ratio"], rows),
        _TRAFFIC,
        table(["Job", "Rows", "MB", "Work, ms", "Work a byte, ns"], traffic),
    )
