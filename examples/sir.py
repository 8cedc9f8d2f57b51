"""An SIR epidemic with Binomial moves, seen through daily case reports. NUTS cannot sample its states."""

import argparse

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc

POPULATION, FIRST_CASES, DAYS, SUBSTEPS = 500, 5, 30, 2
FALSE_REPORTS = 0.1  # A day. With none, a particle whose epidemic has ended could not explain a report.


def simulate(beta: float = 0.6, gamma: float = 0.25, reported: float = 0.5) -> np.ndarray:
    rng, cases = np.random.default_rng(1), np.zeros(DAYS)
    susceptible, infected = POPULATION - FIRST_CASES, FIRST_CASES
    for day in np.repeat(range(DAYS), SUBSTEPS):
        new = rng.binomial(susceptible, 1 - np.exp(-beta * infected / POPULATION / SUBSTEPS))
        cured = rng.binomial(infected, 1 - np.exp(-gamma / SUBSTEPS))
        susceptible, infected = susceptible - new, infected + new - cured
        cases[day] += new
    return rng.poisson(reported * cases + FALSE_REPORTS)


def main(draws: int) -> None:
    with pm.Model():
        beta = pm.LogNormal("beta", np.log(0.5), 0.5)
        gamma = pm.LogNormal("gamma", np.log(0.25), 0.2)
        reported = pm.Beta("reported", 5, 5)
        pm.Deterministic("R0", beta / gamma)

        def move(x, dt):
            new = pm.Binomial.dist(x["S"], 1 - pt.exp(-beta * x["I"] / POPULATION * dt))
            cured = pm.Binomial.dist(x["I"], 1 - pt.exp(-gamma * dt))
            return {"S": x["S"] - new, "I": x["I"] + new - cured, "cases": x["cases"] + new}

        smc.StateSpace(
            "reports",
            initial={"S": POPULATION - FIRST_CASES, "I": FIRST_CASES, "cases": 0},
            transition=move,
            observation=lambda x: pm.Poisson.dist(reported * x["cases"] + FALSE_REPORTS),
            substeps=SUBSTEPS,
            accumulate=["cases"],
            observed=simulate(),
        )
        trace = smc.sample_states(pm.sample(draws, random_seed=1), random_seed=1)

    print(az.summary(trace, var_names=["beta", "gamma", "reported", "R0"]))
    smc.plot_states(trace).savefig("sir.png")
    print("\nSaved sir.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    main(draws=100 if parser.parse_args().quick else 1000)
