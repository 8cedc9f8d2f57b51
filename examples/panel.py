"""Counts at several sites, surveyed for unequal times. The sites' levels share a hierarchical prior."""

import argparse

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc

PHI = 0.6


def simulate(sites: int = 8) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(1)

    def survey(level: float, x: float = 0.0) -> np.ndarray:
        latent = np.array([x := rng.normal(PHI * x, 0.3) for _ in range(rng.integers(15, 31))])
        return rng.poisson(np.exp(level + latent))

    return {f"site {number}": survey(level) for number, level in enumerate(rng.normal(2, 0.7, sites))}


def main(draws: int) -> None:
    counts = simulate()
    with pm.Model(coords={"site": list(counts)}):
        mean = pm.Normal("mean", 2, 2)
        spread = pm.HalfNormal("spread", 1)
        level = pm.Normal("level", mean, spread, dims="site")
        sigma = pm.HalfNormal("sigma", 0.5)
        smc.StateSpace(
            "counts",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(PHI * x, sigma),
            observation=lambda x, series: pm.Poisson.dist(pt.exp(level[series] + x)),
            observed=counts,
            dims=("site", "time"),
        )
        trace = pm.sample(draws, random_seed=1)

    print(az.summary(trace, var_names=["mean", "spread", "sigma", "level"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    main(draws=100 if parser.parse_args().quick else 1000)
