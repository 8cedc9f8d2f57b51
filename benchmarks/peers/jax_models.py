"""The models in JAX, for both the hand-written filter and pypomp.

A state is a dict of arrays, one value a particle, and `theta` is on the natural scale. Noise is drawn
apart from the move, so that a filter can draw it all at once.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import random
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from pypomp.random import binominv

from benchmarks import workloads


@dataclass(frozen=True)
class Model:
    initial: Callable
    """(theta, standard normal noise) -> state"""
    move: Callable
    """(theta, state, noise) -> state, over one sub-step"""
    log_density: Callable
    """(theta, state, y) -> log weight"""
    noise: Callable = random.normal
    substeps: int = 1
    guided_move: Callable | None = None
    """(theta, state, noise, y) -> state, log weight"""


def _fixed_start(**values: float) -> Callable:
    return lambda theta, noise: {name: jnp.full_like(noise, value) for name, value in values.items()}


def _poisson(log_rate, y):
    return y * log_rate - jnp.exp(log_rate) - gammaln(y + 1.0)


def _noisy_ar1(**extras) -> Model:
    return Model(
        initial=_fixed_start(x=0.0),
        move=lambda theta, state, noise: {"x": theta[0] * state["x"] + theta[1] * noise},
        log_density=lambda theta, state, y: norm.logpdf(y, state["x"], theta[2]),
        **extras,
    )


def _optimal_ar1_move(theta, state, noise, y):
    phi, sigma_v, sigma_e = theta
    mean, variance = phi * state["x"], sigma_v**2 + sigma_e**2
    gain = sigma_v**2 / variance
    moved = mean + gain * (y - mean) + jnp.sqrt(gain) * sigma_e * noise
    return {"x": moved}, norm.logpdf(y, mean, jnp.sqrt(variance))


def _student_noise(key, shape):
    """Bailey's polar form, which avoids the rejection loop inside `random.t`."""
    degrees = workloads.STUDENT_DEGREES
    radius, angle = random.uniform(key, (2, *shape))
    return jnp.sqrt(degrees * ((1 - radius) ** (-2 / degrees) - 1)) * jnp.cos(2 * jnp.pi * angle)


def _volatility_start(theta, noise):
    mu, phi, sigma = theta
    return {"x": mu + sigma / jnp.sqrt(1 - phi**2) * noise}


def _volatility_move(theta, state, noise):
    mu, phi, sigma = theta
    return {"x": mu + phi * (state["x"] - mu) + sigma * noise}


def _volatility_density(theta, state, y):
    return -0.5 * (jnp.log(2 * jnp.pi) + state["x"] + y**2 * jnp.exp(-state["x"]))


def _ricker_move(theta, state, noise):
    log_r, sigma, _ = theta
    return {"x": log_r + state["x"] - jnp.exp(state["x"]) + sigma * noise}


def _dispersed_density(theta, state, y):
    """Negative binomial, up to terms in y alone."""
    log_mean = theta[0] + state["x"]
    return y * log_mean - (y + workloads.DISPERSION) * jnp.log(workloads.DISPERSION + jnp.exp(log_mean))


def _epidemic_move(theta, state, uniforms):
    """pypomp's nearly exact inverse CDF has no rejection loop, unlike `random.binomial`."""
    beta, mu_i, _ = theta
    counts = jnp.stack([state["S"], state["I"], state["R1"]])
    force = beta * state["I"] / workloads.SCHOOL_SIZE
    rates = jnp.stack(jnp.broadcast_arrays(force, mu_i, workloads.BED_LEAVING_RATE))
    chances = -jnp.expm1(-rates / workloads.SCHOOL_SUBSTEPS)
    # Single precision holds these counts exactly, and is faster.
    infected, confined, released = binominv(
        uniforms.T, counts.astype(jnp.float32), chances.astype(jnp.float32), dtype=jnp.float32
    )
    return {
        "S": state["S"] - infected,
        "I": state["I"] + infected - confined,
        "R1": state["R1"] + confined - released,
    }


def _epidemic_density(theta, state, y):
    return _poisson(jnp.log(theta[2] * state["R1"] + workloads.BACKGROUND_CASES), y)


MODELS = {
    "w1": _noisy_ar1(guided_move=_optimal_ar1_move),
    "w2": Model(_volatility_start, _volatility_move, _volatility_density),
    "w3": Model(
        _fixed_start(x=workloads.RICKER_START),
        _ricker_move,
        lambda theta, state, y: _poisson(theta[2] + state["x"], y),
    ),
    "student": _noisy_ar1(noise=_student_noise),
    "laplace": Model(
        _fixed_start(x=0.0),
        lambda theta, state, noise: {"x": theta[1] * state["x"] + theta[2] * noise},
        _dispersed_density,
        noise=random.laplace,
    ),
    "influenza": Model(
        _fixed_start(S=workloads.SCHOOL_SIZE - 1, I=1, R1=0),
        _epidemic_move,
        _epidemic_density,
        noise=lambda key, shape: random.uniform(key, (*shape, 3), jnp.float32),
        substeps=workloads.SCHOOL_SUBSTEPS,
    ),
}
