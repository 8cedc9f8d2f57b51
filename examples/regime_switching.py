"""Returns that switch between a calm and a wild regime. The likelihood is exact, so NUTS samples it."""

import argparse

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc


def simulate(days: int = 300) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    regimes = np.cumsum(rng.random(days) < 0.04) % 2
    return regimes, rng.normal(0, np.array([0.6, 2.0])[regimes])


def main(draws: int) -> None:
    regimes, returns = simulate()
    with pm.Model(coords={"regime": ["calm", "wild"]}):
        leave = pm.Beta("leave", 1, 10, dims="regime")
        calm = pm.HalfNormal("calm", 1)
        # The wild regime has the larger scale, so the two cannot swap labels.
        scale = pm.Deterministic("scale", pt.stack([calm, calm + pm.HalfNormal("excess", 2)]), dims="regime")
        smc.HiddenMarkov(
            "returns",
            P=pt.stack([[1 - leave[0], leave[0]], [leave[1], 1 - leave[1]]]),
            observation=lambda k: pm.Normal.dist(0, scale[k]),
            initial=[0.5, 0.5],
            observed=returns,
        )
        trace = smc.sample_states(pm.sample(draws, tune=draws, random_seed=1), random_seed=1)

    print(az.summary(trace, var_names=["leave", "scale"]))
    chance_of_wild = trace.states["returns_state"].mean(["chain", "draw"]).values
    print(
        f"\nThe likelier regime is the true one on {np.mean(chance_of_wild.round() == regimes):.0%} of days."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run, as a check that it works")
    main(draws=100 if parser.parse_args().quick else 1000)
