"""Measles in a town: an SEIR model with seasonal transmission, births, and weekly case reports.

Time is in years. The moves take two days or less, and read the birth rate from a yearly table.
"""

import argparse

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc

POPULATION, VISITORS = 100_000, 2  # Infectious visitors start the disease again after it fades out.
ONSET, RECOVERY, DEATH = 365 / 8, 365 / 5, 0.02  # Rates a year.
BIRTHS = smc.Forcing(times=[0, 1, 2], values=[2_200, 2_600, 2_400])
TRUTH = {"R0": 18.0, "amplitude": 0.2, "reported": 0.5}


def measles_model(weeks: int) -> pm.Model:
    with pm.Model() as model:
        r0 = pm.LogNormal("R0", np.log(15), 0.3)
        amplitude = pm.Beta("amplitude", 2, 6)
        reported = pm.Beta("reported", 5, 5)

        def move(x, time, dt, births):
            contact = r0 * RECOVERY * (1 + amplitude * pt.cos(2 * np.pi * time))
            force = contact * (x["I"] + VISITORS) / POPULATION
            infected, s_died = smc.euler_multinomial(x["S"], [force, DEATH], dt)
            fell_ill, e_died = smc.euler_multinomial(x["E"], [ONSET, DEATH], dt)
            recovered, i_died = smc.euler_multinomial(x["I"], [RECOVERY, DEATH], dt)
            return {
                "S": x["S"] + pm.Poisson.dist(births * dt) - infected - s_died,
                "E": x["E"] + infected - fell_ill - e_died,
                "I": x["I"] + fell_ill - recovered - i_died,
                "cases": x["cases"] + recovered,
            }

        smc.StateSpace(
            "reports",
            initial={"S": 5_500, "E": 30, "I": 20, "cases": 0},
            transition=move,
            observation=lambda x: pm.NegativeBinomial.dist(mu=reported * x["cases"] + 0.1, alpha=20),
            covariates={"births": BIRTHS},
            times=np.arange(1, weeks + 1) / 52,
            t0=0,
            max_dt=2 / 365,
            accumulate=["cases"],
        )
    return model


def main(draws: int, weeks: int) -> None:
    model = measles_model(weeks)
    reports = pm.draw(pm.do(model, TRUTH)["reports"], random_seed=1)
    with pm.observe(model, {"reports": reports}):
        trace = smc.sample_states(pm.sample(draws, chains=2, random_seed=1), random_seed=1)

    print(az.summary(trace, var_names=list(TRUTH)).assign(truth=TRUTH))
    smc.plot_states(trace).savefig("measles.png")
    print("\nSaved measles.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    quick = parser.parse_args().quick
    main(draws=50 if quick else 500, weeks=10 if quick else 52)
