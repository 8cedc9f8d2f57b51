"""Online learning: the cost of an accurate evidence, of one update, and of sharing the work."""

import statistics

import numpy as np

from benchmarks.harness.markdown import paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.harness.process import PARTICLES_PYTHON

TITLE = "Online learning"

_OWN, _PEER = "benchmarks.product.online", "benchmarks.peers.particles.smc2:evidence"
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
    "error_hierarchy": ("Hierarchy of 16 parameters", "hierarchy", "plain", 20, 24),
}
_STOPS = [2_000, 20_000, 100_000]
# The method, the filter, the draws and how many of the stops. The first gives the exact posterior.
_STREAMS = {
    "stream_exact": ("smc2", "exact", 2000, 3),
    "stream_exact_variational": ("variational", "exact", 2000, 3),
    "stream_particles": ("smc2", "adapted", 512, 1),
    "stream_variational": ("variational", "adapted", 512, 3),
    "stream_learning": ("particle-learning", "adapted", 512, 3),
}
_HIERARCHIES = {
    "hierarchy_particles": ("adapted", 100),
    "hierarchy_exact": ("auto", 100),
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
        *(
            Measurement(
                name,
                f"{_OWN}:stream",
                {"method": method, "filter": filter, "stops": _STOPS[:count], "draws": draws}
                | ({"stops": [100, 300], "draws": 64} if quick else {}),
                expected_seconds=40,
            )
            for name, (method, filter, draws, count) in _STREAMS.items()
        ),
        *(
            Measurement(
                name,
                f"{_OWN}:hierarchy",
                {"length": 5 if quick else length, "draws": stream["draws"], "filter": filter},
            )
            for name, (filter, length) in _HIERARCHIES.items()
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
_STREAM = """
A noisy autoregression with three parameters, on one core. The default is 2,000 draws. The time for a row is
since the line above. The errors are the largest of the three against SMC2 on the exact filter: of a mean in
posterior sds, and of an sd as a share. SMC2 with particles stops early: its time grows with the rows squared.
"""
_HIERARCHY = "SMC2 on 14 series whose persistences share a prior, which makes 16 parameters, on one core."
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


def _stream_table(runs: dict[str, dict]) -> str:
    exact, rows = {stop["rows"]: stop for stop in runs.get("stream_exact", {}).get("stops", [])}, []
    for name, (method, filter, draws, _) in _STREAMS.items():
        before = {"rows": 0, "seconds": 0.0}
        for stop in runs.get(name, {}).get("stops", []):
            errors = [None, None]
            if name != "stream_exact" and (truth := exact.get(stop["rows"])):
                gaps = np.subtract(stop["means"], truth["means"]), np.subtract(stop["sds"], truth["sds"])
                errors = [f"{np.abs(gap / truth['sds']).max():.2f}" for gap in gaps]
            each = 1e6 * (stop["seconds"] - before["seconds"]) / (stop["rows"] - before["rows"])
            figures = [stop["rows"], stop["seconds"], each, stop["bytes"] / 1e6]
            rows.append([method, filter, draws, *figures, *errors, "yes" if stop["warned"] else "no"])
            before = stop
    header = [
        "Method",
        "Filter",
        "Draws",
        "Rows",
        "Seconds",
        "A row, us",
        "Checkpoint, MB",
        "Mean off",
        "sd off",
        "Warned",
    ]
    return table(header, rows)


def _hierarchy_table(runs: dict[str, dict]) -> str:
    rows = [
        [filter, *(run[key] for key in ("rows", "seconds", "renewals", "sweeps"))]
        for name, (filter, _) in _HIERARCHIES.items()
        if (run := runs.get(name))
    ]
    return table(["Filter", "Rows", "Seconds", "Renewals", "Sweeps"], rows)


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
        _STREAM,
        _stream_table(runs),
        _HIERARCHY,
        _hierarchy_table(runs),
        _UPDATE,
        table(["Measure", "First", "Second", "Ratio"], rows),
        _TRAFFIC,
        table(["Job", "Rows", "MB", "Work, ms", "Work a byte, ns"], traffic),
    )
