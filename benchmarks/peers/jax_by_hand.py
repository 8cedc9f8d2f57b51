"""A particle filter and random-walk PMH written directly in JAX."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from benchmarks.harness.clock import seconds_per_call, timed
from benchmarks.peers.jax_models import MODELS, Model
from benchmarks.peers.pmh_targets import TARGETS, chain_result, iterations_within
from benchmarks.workloads import WORKLOADS


def _systematic(cumulative, offset):
    """Ancestors by counting, which avoids the binary search of `searchsorted`."""
    size = len(cumulative)
    first_slot_after = jnp.ceil(cumulative * (size / cumulative[-1]) - offset).astype(jnp.int32)
    boundaries = jnp.zeros(size, jnp.int32).at[first_slot_after].add(1, mode="drop")
    return jnp.minimum(jnp.cumsum(boundaries), size - 1)


def _advance(model: Model, theta, state, noise, y):
    if model.guided_move:
        return model.guided_move(theta, state, noise[0], y)
    if model.substeps == 1:
        state = model.move(theta, state, noise[0])
    else:
        state, _ = lax.scan(lambda state, row: (model.move(theta, state, row), None), state, noise)
    return state, model.log_density(theta, state, y)


def _loglik(model: Model, y, n_particles: int, noise_up_front: bool, theta, key):
    start_key, noise_key, offset_key = random.split(key, 3)
    shape = (model.substeps, n_particles)

    def step(state, inputs):
        source, offset, observed = inputs
        noise = source if noise_up_front else model.noise(source, shape)
        state, log_weights = _advance(model, theta, state, noise, observed)
        largest = log_weights.max()
        cumulative = jnp.cumsum(jnp.exp(log_weights - largest))
        ancestors = _systematic(cumulative, offset)
        survivors = {name: values[ancestors] for name, values in state.items()}
        return survivors, largest + jnp.log(cumulative[-1] / n_particles)

    sources = model.noise(noise_key, (len(y), *shape)) if noise_up_front else random.split(noise_key, len(y))
    start = model.initial(theta, random.normal(start_key, (n_particles,)))
    return lax.scan(step, start, (sources, random.uniform(offset_key, (len(y),)), y))[1].sum()


class _Filter(NamedTuple):
    loglik: Callable
    key: jax.Array
    seconds: float


def _fastest_filter(workload: str, theta, n_particles: int, budget: float) -> _Filter:
    """Which generator is fastest, and whether to draw the noise up front, depends on the size."""
    y = jnp.asarray(WORKLOADS[workload].load(), float)

    def candidate(generator: str, noise_up_front: bool) -> _Filter:
        loglik = jax.jit(partial(_loglik, MODELS[workload], y, n_particles, noise_up_front))
        key = random.key(1, impl=generator)
        seconds = seconds_per_call(lambda: loglik(theta, key).block_until_ready(), budget, batches=3)
        return _Filter(loglik, key, seconds)

    variants = product(("threefry2x32", "rbg"), (True, False))
    return min((candidate(*variant) for variant in variants), key=lambda each: each.seconds)


def bootstrap(point: dict, particle_counts: list[int], budget: float) -> dict:
    spec = WORKLOADS["w2"]
    theta = jnp.array([point[name] for name in spec.parameters])

    def measure(n_particles: int) -> dict:
        best = _fastest_filter("w2", theta, n_particles, budget)
        return {
            "nanoseconds": 1e9 * best.seconds / (n_particles * len(spec.load())),
            "loglik": np.mean([best.loglik(theta, key) for key in random.split(best.key, 5)]),
        }

    return {str(count): measure(count) for count in particle_counts}


def sample(workload: str, seconds: float, seed: int) -> dict:
    target = TARGETS[workload]
    n_particles = target.guided_particles or target.n_particles
    start, step_factor = jnp.array(target.start), np.linalg.cholesky(target.proposal_cov)

    def natural(position):
        return jnp.stack(target.natural(jnp, *position))

    best = _fastest_filter(workload, natural(start), n_particles, budget=0.1)

    def log_posterior(position, key):
        prior = target.log_prior(jnp, *position)
        return lax.cond(
            prior > -jnp.inf, lambda: prior + best.loglik(natural(position), key), lambda: -jnp.inf
        )

    def iterate(current, key):
        position, held = current
        walk_key, filter_key, accept_key = random.split(key, 3)
        proposed = position + step_factor @ random.normal(walk_key, position.shape)
        estimate = log_posterior(proposed, filter_key)
        accept = jnp.log(random.uniform(accept_key)) < estimate - held
        position = jnp.where(accept, proposed, position)
        return (position, jnp.where(accept, estimate, held)), position

    def chain(keys):
        return lax.scan(iterate, (start, log_posterior(start, keys[0])), keys[1:])[1]

    keys = random.split(random.fold_in(best.key, seed), iterations_within(seconds, best.seconds) + 1)
    compiled, compile_seconds = timed(lambda: jax.jit(chain).lower(keys).compile())
    positions, loop_seconds = timed(lambda: np.asarray(compiled(keys)))
    result = chain_result(
        workload, positions, n_particles, "guided" if target.guided_particles else "bootstrap"
    )
    return result | {"loop_seconds": loop_seconds, "compile_seconds": compile_seconds}
