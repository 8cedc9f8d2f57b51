"""Yearly survival of marked animals, which are alive or dead but seen only sometimes (Cormack-Jolly-Seber).

Each animal is one series of a panel, and starts alive in the year that it was marked. The likelihood is
exact, so NUTS samples it.
"""

import argparse

import arviz as az
import numpy as np
import pymc as pm

import pmc_smc as smc

ANIMALS, YEARS = 200, np.arange(2015, 2025)


def simulate(survival: float = 0.7, detection: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
    """The year in which each animal was marked, and whether it was seen in each later one."""
    rng = np.random.default_rng(1)
    marked = rng.choice(YEARS[:-1], ANIMALS)
    died = marked + rng.geometric(1 - survival, ANIMALS)
    seen = rng.binomial(1, detection * (died[:, None] > YEARS))
    return marked, np.where(marked[:, None] < YEARS, seen, np.nan)


def main(draws: int) -> None:
    marked, sightings = simulate()
    with pm.Model(coords={"animal": range(ANIMALS), "year": YEARS}):
        survival = pm.Beta("survival", 1, 1)
        detection = pm.Beta("detection", 1, 1)
        smc.StateSpace(
            "seen",
            initial=1,
            transition=lambda alive: pm.Bernoulli.dist(survival * alive),
            observation=lambda alive: pm.Bernoulli.dist(detection * alive),
            times=YEARS,
            t0=marked,
            filter="exact",
            observed=sightings,
            dims=("animal", "year"),
        )
        trace = smc.sample_states(pm.sample(draws, tune=draws, random_seed=1), random_seed=1)

    print(az.summary(trace, var_names=["survival", "detection"]))
    alive = trace.states["seen_state"].sel(year=YEARS[-1]).sum("animal")
    low, high = alive.quantile([0.05, 0.95]).values
    print(f"\n{sightings[:, -1].sum():.0f} were seen in {YEARS[-1]}, and {low:.0f} to {high:.0f} were alive.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    main(draws=25 if parser.parse_args().quick else 1000)
