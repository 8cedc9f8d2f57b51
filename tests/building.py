"""Short ways to build a model and read its likelihood, through the public names only."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc

INTERPRETED = "FAST_COMPILE"


def model_of(distribution=None, *args, **kwargs):
    """A model that holds one series named y; a general `StateSpace` unless `distribution` says."""
    with pm.Model() as model:
        (distribution or smc.StateSpace)("y", *args, **kwargs)
    return model


def random_walk(**changes):
    """The arguments of a Gaussian random walk from zero, with unit noise in both equations."""
    return {
        "initial": 0.0,
        "transition": lambda x: pm.Normal.dist(x, 1.0),
        "observation": lambda x: pm.Normal.dist(x, 1.0),
    } | changes


def ricker_dynamics(log_r, sigma, scale, start):
    """The arguments of a Ricker model of counts. The state is the logarithm of the population."""
    return {
        "initial": start,
        "transition": lambda x: pm.Normal.dist(log_r + x - pt.exp(x), sigma),
        "observation": lambda x: pm.Poisson.dist(scale * pt.exp(x)),
    }


def ricker_counts(log_r, sigma, scale, start, length, seed):
    rng, x, y = np.random.default_rng(seed), start, []
    for _ in range(length):
        x = rng.normal(log_r + x - np.exp(x), sigma)
        y.append(rng.poisson(scale * np.exp(x)))
    return y


def queue_model(y, **options):
    """Counts that the tilted filter suits. `oracles.queue` filters them exactly."""
    return model_of(
        initial=3,
        transition=lambda n: pm.Binomial.dist(n, 0.6) + pm.Poisson.dist(1.5),
        observation=lambda n: pm.Poisson.dist(n + 0.5),
        observed=y,
        **options,
    )


def estimates(model, point=None, replicates=400, n_particles=64, **options):
    return smc.estimate_loglik(
        point or {}, model=model, replicates=replicates, n_particles=n_particles, random_seed=1, **options
    )


def exact(model, **point):
    return smc.estimate_loglik(point, model=model, filter="exact")[0]


def data_logp(model, **values):
    """The log-likelihood through PyMC's graph, at the initial point but for `values`."""
    function = model.compile_fn(
        model.datalogp, inputs=model.value_vars, on_unused_input="ignore", mode=INTERPRETED
    )
    defaults = {
        value.name: np.full(value.type.shape, 0.5) for value in model.value_vars if value.name not in values
    }
    return float(function(defaults | values))


def draw(variable, draws=1, seed=1):
    return pm.draw(variable, draws=draws, random_seed=seed, mode=INTERPRETED)
