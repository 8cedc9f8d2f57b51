"""The bootstrap filter on W2, through `estimate_loglik`."""

import pmc_smc as smc
from benchmarks.harness.clock import timed
from benchmarks.product.models import build
from benchmarks.workloads import WORKLOADS


def bootstrap(point: dict, particle_counts: list[int], particle_steps: float) -> dict:
    y = WORKLOADS["w2"].load()
    model = build("volatility", y)
    free = {"mu": point["mu"], "phi_unit": (point["phi"] + 1) / 2, "sigma": point["sigma"]}

    def measure(n_particles: int) -> dict:
        options = {"filter": "bootstrap", "n_particles": n_particles, "ess_threshold": 1.0, "model": model}
        replicates = max(2, round(particle_steps / n_particles / len(y)))
        smc.estimate_loglik(free, replicates=1, random_seed=0, **options)
        logliks, seconds = timed(
            lambda: smc.estimate_loglik(free, replicates=replicates, random_seed=1, **options)
        )
        return {"nanoseconds": 1e9 * seconds / (replicates * n_particles * len(y)), "loglik": logliks.mean()}

    return {str(count): measure(count) for count in particle_counts}
