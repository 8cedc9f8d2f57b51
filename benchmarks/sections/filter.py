"""The cost of the bootstrap filter for each particle and time step."""

from benchmarks.harness.markdown import paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results
from benchmarks.workloads import WORKLOADS

TITLE = "Bootstrap filter"


def measurements(quick: bool) -> list[Measurement]:
    problem = {
        "point": {name: estimate.mean for name, estimate in WORKLOADS["w2"].reference.items()},
        "particle_counts": [100] if quick else [100, 1_000, 10_000],
    }
    own = problem | {"particle_steps": 1e6 if quick else 2e8}
    peer = problem | {"budget": 0.02 if quick else 0.5}
    return [
        Measurement(PRODUCT, "benchmarks.product.filtering:bootstrap", own, expected_seconds=20),
        Measurement("jax", "benchmarks.peers.jax_by_hand:bootstrap", peer, expected_seconds=20),
    ]


_METHOD = """
Nanoseconds for each particle and step on W2, resampling at every step. pmc_smc runs the user-written model
through `estimate_loglik`. The JAX filter is written by hand, and is the fastest of four variants at each
size. The mean log-likelihood estimates show that both do the same job.
"""


def render(results: Results) -> str:
    own_by_count, peer_by_count = (results["filter"].get(name, {}) for name in (PRODUCT, "jax"))

    def row(count: str) -> list:
        own, peer = own_by_count.get(count, {}), peer_by_count.get(count, {})
        return [
            f"{int(count):,}",
            own.get("nanoseconds"),
            peer.get("nanoseconds"),
            speedup(peer["nanoseconds"] / own["nanoseconds"] if own and peer else None),
            *(f"{side['loglik']:.2f}" if side else None for side in (own, peer)),
        ]

    header = ["Particles", "pmc_smc, ns", "JAX, ns", "Speed-up", "pmc_smc, log L", "JAX, log L"]
    return paragraphs(_METHOD, table(header, map(row, own_by_count | peer_by_count)))
