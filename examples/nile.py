"""The Nile's yearly flow at Aswan, 1871-1970, as a level that wanders. The data need no scaling."""

import argparse

import arviz as az
import pymc as pm
from statsmodels.datasets import nile

import pmc_smc as smc


def main(draws: int) -> None:
    flow = nile.load().data.astype({"year": int}).set_index("year")["volume"]
    with pm.Model():
        sigma_v = pm.HalfNormal("sigma_v", 100)
        sigma_e = pm.HalfNormal("sigma_e", 300)
        smc.LocalLevel("flow", sigma_v, sigma_e, x0=pm.Normal.dist(1000, 500), observed=flow, dims="year")
        trace = pm.sample(draws, random_seed=1)
        trace = smc.sample_states(trace, random_seed=1)
        trace = smc.forecast(trace, 10, random_seed=1)

    print(az.summary(trace, var_names=["sigma_v", "sigma_e"]))
    level = trace.states["flow_state"]
    fall = level.sel(year=1895) - level.sel(year=1902)
    print(f"\nFrom 1895 to 1902 the level fell by {fall.mean():.0f}, with sd {fall.std():.0f}.")
    smc.plot_forecast(trace, history=len(flow)).savefig("nile.png")
    print("Saved nile.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    main(draws=100 if parser.parse_args().quick else 1000)
