"""Online learning: stream a series in, stop, resume from the checkpoint, and plot the posterior through time.

Then SMC2 and Liu and West's filter are set beside the exact answer, from the Kalman filter on a grid.
"""

import argparse
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

import pmc_smc as smc

SIGMA_E = 0.5


def build_model() -> pm.Model:
    """It observes nothing yet."""
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1)
        sigma_v = pm.HalfNormal("sigma_v", 2)
        smc.LGSS("y", phi, sigma_v, SIGMA_E, steps=1)
    return model


def stream(y: pd.Series, checkpoint: Path, options: dict) -> smc.SMC2:
    learner = smc.SMC2(build_model(), **options)
    for day in y.index[: len(y) // 2]:
        learner.update(y[[day]])
    learner.save(checkpoint)
    print("Stopped at", learner)

    # As if in another process, on another day.
    learner = smc.SMC2.load(checkpoint, build_model())
    for day in y.index[learner.n_observations :]:
        learner.update(y[[day]])
    print("Ended at  ", learner)
    return learner


def summary(learner: smc.SMC2) -> list[float]:
    draws = learner.idata.posterior
    moments = [
        float(moment) for name in ("phi", "sigma_v") for moment in (draws[name].mean(), draws[name].std())
    ]
    return [learner.log_evidence, *moments]


def exact_summary(y: pd.Series) -> list[float]:
    phi, sigma_v = np.meshgrid(np.arange(-0.995, 1, 0.01), np.arange(0.005, 3, 0.01))
    log_joint = np.log(0.01**2 / 2) + stats.halfnorm(scale=2).logpdf(sigma_v)
    mean = variance = 0.0
    for value in y:
        mean, variance = phi * mean, phi**2 * variance + sigma_v**2
        spread = variance + SIGMA_E**2
        log_joint -= 0.5 * (np.log(2 * np.pi * spread) + (value - mean) ** 2 / spread)
        mean, variance = mean + variance / spread * (value - mean), variance * SIGMA_E**2 / spread
    row, weights = [special.logsumexp(log_joint)], special.softmax(log_joint)
    for values in (phi, sigma_v):
        centre = np.sum(weights * values)
        row += [centre, np.sqrt(np.sum(weights * (values - centre) ** 2))]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="folder for the checkpoint and the plot")
    parser.add_argument("--quick", action="store_true", help="short runs, as a check that it works")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    length, draws = (80, 256) if arguments.quick else (500, 2000)
    simulated = pm.draw(smc.LGSS.dist(0.75, 1.0, SIGMA_E, steps=length), random_seed=1, mode="FAST_COMPILE")
    y = pd.Series(simulated, pd.date_range("2024-01-01", periods=length))
    options = {"draws": draws, "random_seed": 1, "progressbar": False}

    learner = stream(y, arguments.out / "online.nc", options)
    smc.plot_history(learner).savefig(arguments.out / "online_history.png")
    print("\nTomorrow\n", az.summary(learner.forecast(), group="predictions", kind="stats"), sep="")

    rows = {
        "exact": exact_summary(y),
        "SMC2": summary(learner),
        "Liu-West (approximate)": summary(smc.SMC2(build_model(), method="liu-west", **options).update(y)),
    }
    columns = ["log evidence", "phi", "sd", "sigma_v", "sd "]
    print("\n", pd.DataFrame.from_dict(rows, "index", columns=columns).round(3), sep="")


if __name__ == "__main__":
    main()
