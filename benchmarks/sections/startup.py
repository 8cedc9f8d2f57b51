"""Wall time as a user feels it: the first posterior, a second core, and the import."""

import importlib
import statistics
import tempfile
import time
from collections.abc import Iterator

from benchmarks.harness.clock import timed
from benchmarks.harness.markdown import paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.harness.process import call_in_process
from benchmarks.posterior import ess_per_second, summarise
from benchmarks.sections.sampling import NUTS_FORMS, QUICK_BUDGET
from benchmarks.workloads import WORKLOADS

TITLE = "Start-up and cores"

NUTS_FORM = NUTS_FORMS["w2"]
PARALLEL_WORKLOADS = ("w2", "w1b", "influenza", "volatility_10000")
PARALLEL_SEEDS = 6


def measurements(quick: bool) -> Iterator[Measurement]:
    budget = QUICK_BUDGET if quick else {}
    scripts = {
        PRODUCT: ("benchmarks.product.sampling:first_posterior", {"budget": budget}, summarise),
        "nutpie": ("benchmarks.peers.nutpie_nuts:start", {"form": NUTS_FORM}, dict),
    }
    for name, (target, arguments, digest) in scripts.items():
        script = {"target": target, "arguments": {"workload": "w2"} | arguments}
        yield Measurement(
            f"first/{name}", f"{__name__}:cold_then_warm", script, digest=digest, wall_clock=True
        )
    for workload in PARALLEL_WORKLOADS:
        arguments = {"workload": workload, "budget": budget, "seeds": 1 if quick else PARALLEL_SEEDS}
        target = "benchmarks.product.sampling:two_chains"
        yield Measurement(f"cores/{workload}", target, arguments, cores=2, wall_clock=True)
    yield Measurement("import", f"{__name__}:median_imports", {"repeats": 1 if quick else 3}, wall_clock=True)


def cold_then_warm(target: str, arguments: dict) -> dict:
    """Run a script twice, starting from empty caches. It reports when it had finished, to leave out exit."""
    result = {}
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            "PMC_SMC_CACHE_DIR": f"{folder}/pmc_smc",
            "NUMBA_CACHE_DIR": f"{folder}/numba",
            "PYTENSOR_FLAGS": f"base_compiledir={folder}/pytensor",
        }
        for state in ("cold", "warm"):
            launched_at = time.time()
            result |= call_in_process(target, arguments, variables=caches)
            result[state] = result.pop("finished_at") - launched_at
    return result


def imports() -> dict:
    return {
        name: timed(lambda name=name: importlib.import_module(name), time.perf_counter)[1]
        for name in ("pymc", PRODUCT)
    }


def median_imports(repeats: int) -> dict:
    runs = [call_in_process(f"{__name__}:imports", {}) for _ in range(repeats)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def _first_posterior_rows(results: Results) -> Iterator[list]:
    own, peer = (results["startup"].get(f"first/{name}", {}) for name in (PRODUCT, "nutpie"))
    peer_run = results["sampling"].get(f"w2/nutpie-{NUTS_FORM}")
    for state in ("cold", "warm") if own or peer else ():
        peer_total = (
            peer[state] + own["ess"] / ess_per_second(peer_run) if own and peer and peer_run else None
        )
        ratio = peer_total and peer_total / own[state]
        yield [state, own.get(state), own.get("ess"), peer.get(state), peer_total, speedup(ratio)]


def _core_rows(results: Results) -> Iterator[list]:
    for workload in PARALLEL_WORKLOADS:
        if run := results["startup"].get(f"cores/{workload}"):
            for part, label in (("loop", "sampling loop"), ("call", "whole call")):
                one, two = run["one_core"][part], run["two_cores"][part]
                yield [WORKLOADS[workload].title, label, one, two, speedup(one / two)]


def _import_line(results: Results) -> str:
    if seconds := results["startup"].get("import"):
        return f"`import pmc_smc` adds {seconds[PRODUCT]:.2f} s to `import pymc` ({seconds['pymc']:.2f} s)."
    return ""


_FIRST_POSTERIOR = """
Wall seconds from starting Python to a finished W2 posterior, on one core. Cold means that the pmc_smc, Numba
and PyTensor caches are empty. nutpie's total is worked out: its measured start-up, plus the same ESS at its
rate in the sampling table.
"""

_CORES = f"""
Wall seconds for two chains, with warm caches, as a mean over {PARALLEL_SEEDS} seeds. Each chain tunes itself,
and two cores wait for the slower one. Under Python's default way to start processes, each one first imports
PyMC and loads the compiled code, which takes longer than a short fit. On Linux, `mp_ctx="fork"` avoids that.
"""


def render(results: Results) -> str:
    first_header = ["Caches", "pmc_smc, s", "ESS", "nutpie start-up, s", "nutpie total, s", "Speed-up"]
    return paragraphs(
        _FIRST_POSTERIOR,
        table(first_header, _first_posterior_rows(results)),
        _CORES,
        table(["Workload", "Part", "One core, s", "Two cores, s", "Speed-up"], _core_rows(results)),
        _import_line(results),
    )
