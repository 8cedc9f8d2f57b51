"""Each model as a user would write it, with no hint of what can be integrated out."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc
from benchmarks.harness.clock import timed
from benchmarks.marginal import problems
from benchmarks.posterior import draws_of
from pmc_smc.filters.catalogue import BY_CODE


def trend() -> None:
    volatility = problems.trend_prior()

    def move(x):
        logs = pm.Normal.dist(x["logs"], volatility)
        return {"trend": pm.Normal.dist(x["trend"], pt.exp(logs[1] / 2)), "logs": logs}

    smc.StateSpace(
        "y",
        initial={"trend": pm.Normal.dist(2, 2), "logs": pm.Normal.dist([0, -1])},
        transition=move,
        observation=lambda x: pm.Normal.dist(x["trend"], pt.exp(x["logs"][0] / 2)),
        observed=problems.inflation(),
    )


def factor() -> None:
    loadings, errors, phi, volatility = problems.factor_prior()

    def move(x):
        log = pm.Normal.dist(x["log"], volatility)
        return {"factor": pm.Normal.dist(phi * x["factor"], pt.exp(log / 2)), "log": log}

    smc.StateSpace(
        "y",
        initial={"factor": 0.0, "log": pm.Normal.dist()},
        transition=move,
        observation=lambda x: pm.Normal.dist(loadings * x["factor"], errors),
        observed=problems.indicators(),
    )


def var() -> None:
    (drift, volatility), (rates, before) = problems.var_prior(), problems.lagged_rates()
    smc.StateSpace(
        "y",
        initial={
            "slopes": pm.Normal.dist(problems.FIRST_COEFFICIENTS.ravel(), 0.2),
            "logs": pm.Normal.dist(-2, shape=3),
        },
        transition=lambda x: {
            "slopes": pm.Normal.dist(x["slopes"], drift.repeat(4)),
            "logs": pm.Normal.dist(x["logs"], volatility),
        },
        observation=lambda x, before: pm.Normal.dist(
            x["slopes"].reshape((3, 4)) @ before, pt.exp(x["logs"] / 2)
        ),
        covariates={"before": before},
        observed=rates,
    )


def _diffusion(law, substeps: int) -> None:
    (rates, times), (*parameters, error) = problems.bill_rates(), problems.diffusion_prior()
    smc.StateSpace(
        "y",
        initial=problems.FIRST_RATE,
        transition=lambda rate, dt: law(rate, dt, *parameters),
        observation=lambda rate: pm.Normal.dist(rate, error),
        times=times,
        t0=0.0,
        substeps=substeps,
        observed=rates,
    )


def cir_euler() -> None:
    def law(rate, dt, reversion, level, sigma):
        variance = dt * pt.maximum(rate, problems.LEAST_RATE)
        return pm.Normal.dist(rate + reversion * dt * (level - rate), sigma * pt.sqrt(variance))

    _diffusion(law, problems.EULER_STEPS)


def cir_exact() -> None:
    def law(rate, dt, reversion, level, sigma):
        scale = sigma**2 * -pt.expm1(-reversion * dt) / (2 * reversion)
        arrivals = pm.Poisson.dist(rate * pt.exp(-reversion * dt) / scale)
        return pm.Gamma.dist(arrivals + 2 * reversion * level / sigma**2, 1 / scale)

    _diffusion(law, 1)


def shadow() -> None:
    level, phi, sigma, error = problems.shadow_prior()
    smc.StateSpace(
        "y",
        initial=problems.FIRST_RATE,
        transition=lambda rate: pm.Normal.dist(level + phi * (rate - level), sigma),
        observation=lambda rate: pm.Censored.dist(pm.Normal.dist(rate, error), problems.RATE_FLOOR, None),
        observed=problems.floored_rates(),
    )


def _next_regime(regime, stay):
    return pm.Bernoulli.dist(pt.switch(regime, stay[1], 1 - stay[0]))


def hamilton() -> None:
    (stay, means, sigma, ar), growth = problems.hamilton_prior(), problems.growth()
    smc.StateSpace(
        "y",
        initial=pm.Bernoulli.dist(0.7, shape=5),
        transition=lambda k: pt.concatenate([_next_regime(k[0], stay)[None], k[:-1]]),
        observation=lambda k, y_past: pm.Normal.dist(means[k[0]] + ar @ (y_past - means[k[1:]]), sigma),
        presample=growth[:4],
        observed=growth[4:],
    )


def kim() -> None:
    (stay, means, sigma, ar), start = problems.kim_prior(), pm.Normal.dist(0, 2)

    def move(x):
        regime, cycle = (
            _next_regime(x["regime"], stay),
            pm.Normal.dist(ar[0] * x["cycle"] + ar[1] * x["last"], sigma),
        )
        return {"regime": regime, "trend": x["trend"] + means[regime], "cycle": cycle, "last": x["cycle"]}

    smc.StateSpace(
        "y",
        initial={"regime": pm.Bernoulli.dist(0.8), "trend": -start, "cycle": start, "last": start},
        transition=move,
        observation=lambda x: pm.Normal.dist(x["trend"] + x["cycle"], 0),
        observed=problems.output(),
    )


def captures() -> None:
    seen, is_marked, winter = problems.captures()
    survival, detection = problems.capture_prior(winter)
    smc.StateSpace(
        "y",
        initial=1,
        transition=lambda alive, survival, is_marked: pm.Bernoulli.dist(
            alive * pt.switch(is_marked, survival, 1)
        ),
        observation=lambda alive: pm.Bernoulli.dist(alive * detection),
        covariates={"survival": survival, "is_marked": is_marked},
        observed=seen,
    )


def counts() -> None:
    counted, habitat = problems.site_counts()
    first, survival, arrivals, detection = problems.count_prior(habitat)

    def move(n, t, series):
        return pm.Binomial.dist(n, survival) + pm.Poisson.dist(pt.switch(t > 1, arrivals, first[series]))

    smc.StateSpace(
        "y",
        initial=0,
        transition=move,
        observation=lambda n: pm.Binomial.dist(n, detection, shape=3),
        observed=counted,
    )


MODELS = {
    define.__name__: define
    for define in (trend, factor, var, cir_euler, cir_exact, shadow, hamilton, kim, captures, counts)
}


def sample(workload: str, draws: int, seed: int = 1) -> dict:
    with pm.Model() as model:
        MODELS[workload]()
        smc.PMH()  # This compiles, and the next line loads ArviZ, off the clock.
        az.ess(np.arange(20.0).reshape(2, -1))
        trace, seconds = timed(lambda: pm.sample(draws, chains=2, cores=1, random_seed=seed, quiet=True))
    stats, names = trace.sample_stats, tuple(rv.name for rv in model.free_RVs if rv.name != "y_seed")
    return {
        "draws": draws_of(trace, names),
        "call_seconds": seconds,
        "filter": " and ".join(BY_CODE[code].name for code in np.unique(stats["pmh_filter"])),
        "particles": int(stats["pmh_n_particles"].max()),
    }
