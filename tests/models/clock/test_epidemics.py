"""Two published epidemic models, written as their papers do, against their published likelihoods."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import logsumexp

import pmc_smc as smc
from tests.building import estimates, model_of


def assert_near_published(runs, published):
    """One run has a standard deviation of under 3, so this is three of those. Weekly forcing is 15 off."""
    assert abs(logsumexp(runs) - np.log(len(runs)) - published) < 8


def test_london_measles(reference_data):
    """He, Ionides and King (2010), at their estimates. Time is in years."""
    reports, census = reference_data("measles_london"), reference_data("measles_covar")
    r0, amplitude, noise, dispersion, onset, recovery, death = 56.8, 0.554, 0.0878, 0.116, 28.9, 30.4, 0.02
    reported, mixing, imports, cohort = 0.488, 0.976, 2.9, 0.557
    shares = {"S": 0.0297, "E": 5.17e-5, "I": 5.14e-5}
    terms, in_term = [(7, 100), (115, 199), (252, 300), (308, 356)], 0.7589

    def start(people):
        scale = people / (0.97 + sum(shares.values()))
        return {name: pt.round(scale * share).astype(int) for name, share in shares.items()} | {"C": 0}

    def leave(count, rate, dt):
        gone = pm.Binomial.dist(count, -pt.expm1(-(rate + death) * dt))
        return gone, pm.Binomial.dist(gone, rate / (rate + death))

    def day(x, time, dt, people, births):
        date = time % 1
        is_term = pt.any([(first <= 365.25 * date) & (365.25 * date <= last) for first, last in terms])
        season = 1 + amplitude * pt.switch(is_term, (1 - in_term) / in_term, -1)
        contact = r0 * season * -pt.expm1(-(recovery + death) * dt) / dt
        force = contact * (x["I"] + imports) ** mixing / people * pm.Gamma.dist(dt / noise**2, noise**-2) / dt
        recruits = births * ((1 - cohort) * dt + cohort * (abs(date - 251 / 365) < dt / 2))
        (s, infected), (e, ill), (i, cured) = (
            leave(x[name], rate, dt) for name, rate in zip("SEI", (force, onset, recovery), strict=True)
        )
        return {
            "S": x["S"] + pm.Poisson.dist(recruits) - s,
            "E": x["E"] + infected - e,
            "I": x["I"] + ill - i,
            "C": x["C"] + cured,
        }

    def report(x):
        def log_mass(y, mean, sd):
            above, below = (pt.erfc((mean - edge) / (sd * np.sqrt(2))) / 2 for edge in (y + 0.5, y - 0.5))
            return pt.log(above - below * (y > 0) + 1e-18)

        mean = reported * x["C"]
        sd = pt.sqrt(mean * (1 - reported + dispersion**2 * mean)) + 1e-18
        return pm.CustomDist.dist(mean, sd, logp=log_mass)

    model = model_of(
        initial=start,
        transition=day,
        observation=report,
        covariates={
            "people": smc.Forcing(census["time"], census["pop"]),
            "births": smc.Forcing(census["time"], census["birthrate"]),
        },
        observed=reports.set_index("time")["cases"],
        times="index",
        max_dt=1 / 365.25,
        accumulate=["C"],
    )
    assert_near_published(estimates(model, replicates=2, n_particles=1000, filter="bootstrap"), -3804.9)


def test_dhaka_cholera(reference_data):
    """King, Ionides, Pascual and Bouma (2008), at their estimates. Time is in years."""
    deaths, table = reference_data("dacca"), reference_data("dacca_covar")
    recovery, waning, fatality, death, noise, error, trend = 20.8, 3 * 19.1, 0.06, 0.02, 3.13, 0.23, -0.00498
    log_contact = np.array([0.747, 6.38, -3.44, 4.23, 3.33, 4.55])
    log_reservoir = np.log([0.184, 0.0786, 0.0584, 0.00917, 0.000208, 0.0124])
    shares = np.array([0.621, 0.378, 0.000843, 0.000972, 1.16e-7])

    def step(x, dt, people, growth, years, season):
        n = x["n"]  # Susceptible, infected, and three stages of immunity.
        contact = pt.exp(season @ log_contact + trend * years) + noise * pm.Normal.dist() / pt.sqrt(dt)
        onwards = n * pt.stack(
            [pt.exp(season @ log_reservoir) + contact * n[1] / people, recovery, *[waning] * 3]
        )
        outside = pt.stack([growth + death * people, -fatality * n[1], 0, 0, 0]) - death * n
        moved = n + (onwards[[4, 0, 1, 2, 3]] - onwards + outside) * dt
        return {
            "n": pt.maximum(moved, 0),
            "dead": x["dead"] + fatality * n[1] * dt,
            "negative": x["negative"] + pt.any(moved[:2] < 0),
        }

    columns = {
        "people": "pop",
        "growth": "dpopdt",
        "years": "trend",
        "season": list(table.filter(like="seas")),
    }
    model = model_of(
        initial=lambda people: {"n": pt.round(people * shares / shares.sum()), "dead": 0.0, "negative": 0},
        transition=step,
        observation=lambda x: pm.Normal.dist(
            pt.switch(x["negative"], -1e6, x["dead"]), error * x["dead"] + 1e-18
        ),
        covariates={name: smc.Forcing(table["time"], table[column]) for name, column in columns.items()},
        observed=deaths.set_index("time")["cholera.deaths"],
        times="index",
        t0=1891,
        max_dt=1 / 240,
        accumulate=["dead", "negative"],
    )
    assert_near_published(estimates(model, replicates=2, n_particles=1000, filter="bootstrap"), -3748.6)
