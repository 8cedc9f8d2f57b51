"""Read structure off a description: Gaussian moves, linear means, finite states."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from pmc_smc.model.description import Description, RandomMap
from pmc_smc.model.integrating.finite import finite_chain
from pmc_smc.model.lowering.draws import noise_of
from pmc_smc.symbolic.calculus import depends_on, is_affine, jacobian
from pmc_smc.symbolic.expr import NOISE, Source, as_expr, every, exp, log, split_exponential, walk
from pmc_smc.symbolic.faults import Invalid, checked
from pmc_smc.symbolic.matrices import as_array, identity, product, substituted, symmetric

STATE = {Source.STATE}
AT_THE_START = ("m0", "P0", "p0")  # The arrays of a system that have no axis for time.


@dataclass(frozen=True)
class Gaussian:
    """mean + loading @ z, for standard normal z."""

    mean: np.ndarray
    covariance: np.ndarray
    values: np.ndarray

    @cached_property
    def loading(self) -> np.ndarray:
        return jacobian(self.values, noise_of(self.values, Source.NORMAL))


@dataclass(frozen=True)
class LinearSystem:
    """x_t = A x + c + N(0, Q), y_t = C x_t + d + N(0, R), x_0 ~ N(m0, P0), in the Kalman kernels' order.

    Each is an array of expressions or, in a model that has `matrices`, a `Whole`.
    """

    A: np.ndarray
    c: np.ndarray
    Q: np.ndarray
    C: np.ndarray
    d: np.ndarray
    R: np.ndarray
    m0: np.ndarray
    P0: np.ndarray


@dataclass(frozen=True)
class FiniteSystem:
    """A hidden Markov model, in the forward kernels' order."""

    log_emission: np.ndarray
    P: np.ndarray
    p0: np.ndarray


def gaussian_form(random: RandomMap | None) -> Gaussian | None:
    """The map as a Gaussian, however it was spelt, if it is affine in normal noise and uses no other."""
    if random is None or depends_on(random.values, {Source.UNIFORM}) or not is_affine(random.values, NOISE):
        return None
    noise = noise_of(random.values, Source.NORMAL)
    unmarked = substituted(
        random.values, {mark: mark.args[1] for marks, _ in random.correlated for mark in marks}
    )
    inner = identity(len(noise))
    for marks, covariance in random.correlated:
        rows = [noise.index(mark.args[1]) for mark in marks]
        inner[np.ix_(rows, rows)] = covariance
    mixing = jacobian(unmarked, noise)
    covariance = symmetric(product(product(mixing, inner), mixing.T))
    return Gaussian(substituted(unmarked, dict.fromkeys(noise, 0)), covariance, random.values)


def linear_form(
    model: Description, random: RandomMap | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """`(slope, intercept, covariance)` if the map is linear in the state, with steady Gaussian noise."""
    gaussian = gaussian_form(random)
    if gaussian is None or not is_affine(gaussian.mean, STATE) or depends_on(gaussian.covariance.flat, STATE):
        return None
    intercept = model.at(gaussian.mean, np.zeros(model.layout.size))
    return jacobian(gaussian.mean, model.states), intercept, gaussian.covariance


def linear_system(model: Description) -> LinearSystem | None:
    if model.matrices:
        return LinearSystem(**cast(dict, model.matrices))
    move, seen = linear_form(model, model.transition), linear_form(model, model.observation)
    if move and seen and (start := gaussian_form(model.initial)):
        covariance = start.covariance.copy()
        covariance[model.diffuse, model.diffuse] = as_expr(np.inf)
        return LinearSystem(*move, *seen, start.mean, covariance)
    return None


def finite_system(model: Description) -> tuple[FiniteSystem, np.ndarray] | None:
    """The system, and what its values stand for, as (value, state)."""
    if not (chain := finite_chain(model)):
        return None
    values, P, first = chain
    emissions = as_array([model.at(model.log_observation, value).item() for value in values])
    # As in PyMC, parameters that are invalid in one state are rejected. Else the chain would just avoid it.
    checks = (
        node.args[0]
        for node in walk(emissions)
        if node.op == "where" and isinstance(node.args[2].value, Invalid)
    )
    sound = every(dict.fromkeys(check for check in checks if check.sources == {Source.PARAMETER}))
    first = as_array([checked(sound, chance) for chance in first])
    return FiniteSystem(emissions, P, first), values


def on_log_scale(model: Description) -> tuple[Description, tuple[int, ...]]:
    """The same model with each log-normal state replaced by its logarithm, and which states those are."""
    if model.idles:
        changed, logged = on_log_scale(model.moving())
        return changed.idling(), logged
    logged = tuple(
        i
        for i, move in enumerate(model.transition.values)
        if (parts := split_exponential(move))
        and depends_on(parts[1:], NOISE)
        and not depends_on(parts[:1], NOISE)
    )
    natural = {model.states[i]: exp(model.states[i]) for i in logged}

    def logarithm(random: RandomMap) -> RandomMap:
        random = random.given(natural)
        return replace(
            random, values=as_array([log(x) if i in logged else x for i, x in enumerate(random.values)])
        )

    changed = replace(
        model,
        initial=logarithm(model.initial),
        transition=logarithm(model.transition),
        log_observation=substituted(model.log_observation, natural).item(),
    )
    return changed, logged
