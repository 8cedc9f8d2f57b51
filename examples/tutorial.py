"""Dahlin and Schön's tutorial on particle Metropolis-Hastings (Journal of Statistical Software, 88).

Its four experiments run on simulated data, or on the CSV files that you name.
"""

import argparse
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pmc_smc as smc

PHI, SIGMA_V, SIGMA_E = 0.75, 1.0, 0.1
# The tutorial's own filter: fully adapted, with multinomial resampling at every step.
TEXTBOOK = {"filter": "adapted", "resampling": "multinomial", "noise": "independent"}
QUIET = {
    "cores": 1,
    "progressbar": False,
    "quiet": True,
    "compute_convergence_checks": False,
    "random_seed": 1,
}


def state_error(y: np.ndarray, runs: int) -> pd.DataFrame:
    """The error of the filtered mean against the Kalman filter's, by particle count."""
    with pm.Model():
        smc.LGSS("y", PHI, SIGMA_V, SIGMA_E, observed=y, **TEXTBOOK)

        def filtered_mean(**options) -> np.ndarray:
            return smc.filter_states({}, quantiles=(), progressbar=False, **options)["filtered_mean"].values

        exact, table = filtered_mean(filter="exact"), {}
        for count in (10, 20, 50, 100, 200, 500, 1000):
            errors = np.array(
                [filtered_mean(n_particles=count, random_seed=run) - exact for run in range(runs)]
            )
            table[count] = {"log bias": np.log(np.abs(errors).mean()), "log MSE": np.log((errors**2).mean())}
    return pd.DataFrame(table).rename_axis(columns="N")


def unknown_phi(y: np.ndarray) -> pm.Model:
    """With no transform, a random walk's step is on the scale of phi itself, as in the tutorial."""
    with pm.Model() as model:
        phi = pm.TruncatedNormal("phi", 0, 1, lower=-1, upper=1, default_transform=None, initval=0.5)
        smc.LGSS("y", phi, SIGMA_V, SIGMA_E, observed=y, n_particles=100, **TEXTBOOK)
    return model


def posterior_against_length(y: np.ndarray, lengths: list[int], draws: int) -> pd.DataFrame:
    table = {}
    for length in lengths:
        phi = pm.sample(draws, chains=2, model=unknown_phi(y[:length]), **QUIET).posterior["phi"]
        table[length] = {"mean": phi.mean(), "its error": phi.azstats.mcse(), "variance": phi.var()}
    return pd.DataFrame(table).map(float).rename_axis(columns="T")


def mixing_against_step(y: np.ndarray, draws: int) -> tuple[pd.DataFrame, dict]:
    """The textbook sampler: a fixed random walk, and one iteration a draw."""
    model, table, chains = unknown_phi(y), {}, {}
    for size in (0.01, 0.1, 0.5):
        step = smc.PMH(proposal_cov=size**2, iterations=1, model=model)
        trace = pm.sample(draws, tune=draws // 5, chains=1, step=step, model=model, **QUIET)
        found, chains[f"step {size}"] = smc.diagnose(trace), trace.posterior["phi"].values
        table[size] = {
            "acceptance rate": found.acceptance_rate,
            "longest rejection run": found.longest_rejection_run,
            "autocorrelation time": found.autocorrelation_time["phi"],
        }
    return pd.DataFrame(table).rename_axis(columns="step"), chains


def volatility(returns: np.ndarray, draws: int, folder: Path) -> None:
    with pm.Model():
        mu = pm.Normal("mu", 0, 1)
        phi = pm.TruncatedNormal("phi", 0.95, 0.05, lower=-1, upper=1)
        sigma = pm.Gamma("sigma", 2, 10)
        smc.StochasticVolatility("returns", mu, phi, sigma, observed=returns)
        trace = smc.sample_states(pm.sample(draws, chains=2, **QUIET), random_seed=1)
        print(az.summary(trace, var_names=["mu", "phi", "sigma"]))
        print(smc.diagnose(trace, random_seed=1))
    smc.plot_states(trace).savefig(folder / "tutorial_volatility.png")


def read_series(path: Path) -> np.ndarray:
    table = pd.read_csv(path)
    return (table["y"] if "y" in table else table.iloc[:, -1]).to_numpy(float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lgss", type=Path, help="CSV of the linear Gaussian series: column y, or the last")
    parser.add_argument("--returns", type=Path, help="CSV of log returns in percent: column y, or the last")
    parser.add_argument("--out", type=Path, default=Path(), help="folder for the plots")
    parser.add_argument("--quick", action="store_true", help="short runs, as a check that it works")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    linear = smc.LGSS.dist(PHI, SIGMA_V, SIGMA_E, steps=500)
    y = read_series(arguments.lgss) if arguments.lgss else pm.draw(linear, random_seed=10)
    market = smc.StochasticVolatility.dist(-0.1, 0.97, 0.15, steps=500)
    returns = read_series(arguments.returns) if arguments.returns else pm.draw(market, random_seed=10)
    runs, draws = (2, 200) if arguments.quick else (20, 2000)
    lengths = [10, 100] if arguments.quick else [10, 20, 50, 100, 200, 500]

    print("\nError of the filtered state\n", state_error(y[:250], runs).round(2), sep="")
    table = posterior_against_length(y, [length for length in lengths if length <= len(y)], draws)
    print("\nPosterior of phi\n", table.round(4), sep="")
    table, chains = mixing_against_step(y[:250], 2 * draws)
    print("\nStep size and mixing\n", table.round(2), sep="")
    layout = {"col_wrap": 1, "figure_kwargs": {"figsize": (9, 6), "sharey": True, "layout": "constrained"}}
    az.plot_trace(az.from_dict({"posterior": chains}), **layout).savefig(arguments.out / "tutorial_steps.png")
    print("\nStochastic volatility")
    volatility(returns, draws, arguments.out)


if __name__ == "__main__":
    main()
