"""The reproduction number Rt from daily cases, by the renewal equation, with a forecast of the next week.

Today's cases are Rt times a weighted sum of earlier ones, so `observation` reads them from `y_past`.
"""

import argparse

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pmc_smc as smc

LAGS = 14
# The share of a case's infections that falls 1, 2, ... days later.
SERIAL_INTERVAL = np.diff(stats.gamma.cdf(np.arange(LAGS + 1), 3, scale=1.5))
TRUE_RT = np.interp(np.arange(70), [0, 20, 30, 55, 70], [1.6, 1.6, 0.7, 0.8, 1.2])


def simulate() -> pd.Series:
    rng, cases = np.random.default_rng(1), [10] * LAGS
    for rt in TRUE_RT:
        cases.append(rng.poisson(rt * SERIAL_INTERVAL @ cases[: -LAGS - 1 : -1]))
    return pd.Series(cases, pd.date_range("2024-03-01", periods=len(cases)))


def main(draws: int) -> None:
    cases = simulate()
    with pm.Model():
        sigma = pm.HalfNormal("sigma", 0.2)
        smc.StateSpace(
            "cases",
            initial=pm.Normal.dist(0, 1),
            transition=lambda log_rt: pm.Normal.dist(log_rt, sigma),
            observation=lambda log_rt, y_past: pm.Poisson.dist(pt.exp(log_rt) * (SERIAL_INTERVAL @ y_past)),
            derived=lambda log_rt: {"Rt": pt.exp(log_rt)},
            presample=cases[:LAGS],
            observed=cases[LAGS:],
        )
        trace = smc.sample_states(pm.sample(draws, random_seed=1), random_seed=1)
        trace = smc.forecast(trace, 7, random_seed=1)

    print(az.summary(trace, var_names=["sigma"]))
    low, high = trace.states["cases_Rt"].quantile([0.05, 0.95], ["chain", "draw"]).values
    print(
        f"\nThe 90% interval holds the true Rt on {np.mean((low < TRUE_RT) & (high > TRUE_RT)):.0%} of days."
    )
    smc.plot_forecast(trace, var_names=["cases", "cases_Rt"], history=70).savefig("reproduction_number.png")
    print("Saved reproduction_number.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    main(draws=100 if parser.parse_args().quick else 1000)
