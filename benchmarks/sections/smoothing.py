"""The cost of a smoothed path for every posterior draw."""

from benchmarks.harness.markdown import paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.harness.process import PARTICLES_PYTHON

TITLE = "Smoothing"


def measurements(quick: bool) -> list[Measurement]:
    own = {"paths": 40 if quick else 4000}
    peer = own | {"timed_paths": 1 if quick else 15}
    return [
        Measurement(PRODUCT, "benchmarks.product.smoothing:paths", own, expected_seconds=30),
        Measurement("particles", "benchmarks.peers.particles.smoothing:paths", peer, python=PARTICLES_PYTHON),
    ]


_METHOD = """
CPU seconds for one path at each of {paths:,} posterior draws of W2, with compiled code cached. Each draw has
its own parameters, so each needs its own run of a filter. `particles` is timed on a few draws with 128
particles, and scaled up.
"""
_ONE_POINT = """
For a different job, {paths:,} paths at one fixed set of parameters, `particles` shares one run of {paths:,}
particles among all paths and takes {seconds:.2f} s. pmc_smc has no such shortcut.
"""
_MEMORY = "Beyond its result, `sample_states` held {:.1f} MB for {:,} draws and {:.1f} MB for twice as many."


def render(results: Results) -> str:
    own, peer = (results["smoothing"].get(name, {}) for name in (PRODUCT, "particles"))
    times = {"`sample_states`": own.get("seconds"), "`pm.sample`, for the draws": own.get("sampling_seconds")}
    times |= {f"particles, {method}": seconds for method, seconds in peer.get("seconds", {}).items()}
    rows = [
        [name, seconds, speedup(seconds / own["seconds"] if own and name != "`sample_states`" else None)]
        for name, seconds in times.items()
        if seconds is not None
    ]
    paths = (own or peer).get("paths", 0)
    return paragraphs(
        _METHOD.format(paths=paths),
        table(["Call", "Seconds", "`sample_states` is faster by"], rows),
        _MEMORY.format(own["megabytes"][0], paths, own["megabytes"][1]) if own else "",
        _ONE_POINT.format(paths=paths, seconds=peer["one_point_seconds"]) if peer else "",
    )
