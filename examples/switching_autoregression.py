"""Quarterly growth as an AR(2) whose intercept switches between recession and expansion, with a forecast.

The lags are observed, so the likelihood is still exact and NUTS samples it. The forecast feeds its own draws
back as lags.
"""

import argparse

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc

ORDER = 2


def simulate(quarters: int = 200) -> tuple[np.ndarray, pd.Series]:
    rng, regimes, growth = np.random.default_rng(1), [1] * ORDER, [1.0] * ORDER
    for _ in range(quarters):
        regimes.append(int(rng.random() < [0.25, 0.92][regimes[-1]]))
        growth.append(rng.normal([-0.8, 0.9][regimes[-1]] + 0.3 * growth[-1] - 0.15 * growth[-2], 0.5))
    return np.array(regimes[ORDER:]), pd.Series(growth, pd.date_range("1975", periods=len(growth), freq="QS"))


def main(draws: int) -> None:
    regimes, growth = simulate()
    with pm.Model(coords={"regime": ["recession", "expansion"], "lag": [1, 2]}):
        stay = pm.Beta("stay", 8, 2, dims="regime")
        intercept = pm.Normal("intercept", [-1, 1], 0.5, dims="regime")
        ar = pm.Normal("ar", 0, 0.3, dims="lag")
        sigma = pm.HalfNormal("sigma", 1)
        smc.HiddenMarkov(
            "growth",
            P=pt.stack([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]),
            observation=lambda k, y_past: pm.Normal.dist(intercept[k] + ar @ y_past, sigma),
            initial=[0.5, 0.5],
            presample=growth[:ORDER],
            observed=growth[ORDER:],
        )
        trace = smc.sample_states(pm.sample(draws, tune=draws, random_seed=1), random_seed=1)
        trace = smc.forecast(trace, 4, random_seed=1)

    print(az.summary(trace, var_names=["stay", "intercept", "ar", "sigma"]))
    likelier = trace.states["growth_state"].mean(["chain", "draw"]).values.round()
    print(f"\nThe likelier regime is the true one in {np.mean(likelier == regimes):.0%} of quarters.\n")
    print(az.summary(trace, group="predictions", var_names=["growth"], kind="stats"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    main(draws=25 if parser.parse_args().quick else 1000)
