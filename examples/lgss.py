"""A linear Gaussian model fitted twice: by particle Metropolis-Hastings, and by NUTS on the Kalman filter."""

import argparse

import arviz as az
import numpy as np
import pymc as pm

import pmc_smc as smc


def simulate(phi: float = 0.9, sigma_v: float = 1.0, sigma_e: float = 1.0, length: int = 500) -> np.ndarray:
    rng, x = np.random.default_rng(1), 0.0
    states = [x := rng.normal(phi * x, sigma_v) for _ in range(length)]
    return rng.normal(states, sigma_e)


def main(draws: int) -> None:
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1)
        sigma_v = pm.HalfNormal("sigma_v", 2)
        sigma_e = pm.HalfNormal("sigma_e", 2)
        smc.LGSS("y", phi=phi, sigma_v=sigma_v, sigma_e=sigma_e, x0=0.0, observed=simulate())
        particle = pm.sample(draws, random_seed=1)
    exact = pm.sample(draws, tune=draws, model=smc.exact_model(model), random_seed=1)

    print(az.summary(particle, var_names=["phi", "sigma_v", "sigma_e"]))
    print("\nParticle (a) against exact (b). z is the difference of the means, in Monte Carlo errors.")
    print(smc.compare_posteriors(particle, exact).round(3).to_string())
    smc.plot_comparison(particle, exact).savefig("lgss.png")
    print("\nSaved lgss.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    main(draws=100 if parser.parse_args().quick else 1000)
