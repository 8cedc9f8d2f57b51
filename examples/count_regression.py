"""Poisson regression of monthly counts on a season, with a latent AR(1) for what the covariates miss."""

import argparse

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc


def simulate(months: int = 120) -> tuple[pd.DataFrame, np.ndarray]:
    rng, x = np.random.default_rng(1), 0.0
    angle = 2 * np.pi * np.arange(months) / 12
    design = pd.DataFrame({"intercept": 1.0, "sine": np.sin(angle), "cosine": np.cos(angle)})
    latent = [x := rng.normal(0.7 * x, 0.3) for _ in range(months)]
    return design, rng.poisson(np.exp(design @ [1.5, 0.5, -0.3] + latent))


def main(draws: int) -> None:
    design, counts = simulate()
    with pm.Model(coords={"term": design.columns}):
        X = pm.Data("X", design.to_numpy())
        beta = pm.Normal("beta", 0, 2, dims="term")
        phi = pm.Uniform("phi", -1, 1)
        sigma = pm.HalfNormal("sigma", 1)
        smc.StateSpace(
            "counts",
            initial=pm.Normal.dist(0, sigma / pt.sqrt(1 - phi**2)),
            transition=lambda x: pm.Normal.dist(phi * x, sigma),
            observation=lambda x, eta: pm.Poisson.dist(pt.exp(eta + x)),
            covariates={"eta": X @ beta},
            observed=counts,
        )
        trace = pm.sample(draws, random_seed=1)
        # The season repeats, so next year's covariates are last year's.
        trace = smc.forecast(trace, 12, covariates={"X": design.tail(12).to_numpy()}, random_seed=1)

    print(az.summary(trace, var_names=["beta", "phi", "sigma"]))
    print("\nNext year")
    print(az.summary(trace, group="predictions", var_names="counts", kind="stats"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    main(draws=100 if parser.parse_args().quick else 1000)
