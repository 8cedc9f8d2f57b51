"""The same posteriors for nutpie, with no code of pmc_smc's, so that they are also the reference.

Continuous states are explicit: centred where the data pin them, and otherwise not. Discrete ones are summed
out by hand, in a scan. Each function gives the log-likelihood that its variables leave out.
"""

import functools
import itertools

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import special

from benchmarks.harness.clock import timed
from benchmarks.marginal import problems
from benchmarks.posterior import draws_of

_BOUND = 50  # On a site's animals. The largest count is under half of it.


def _normal(value, mean, sd):
    return pm.logp(pm.Normal.dist(mean, sd), value).sum()


def _walk(name: str, length: int, start, start_sd: float, sd):
    shocks = pm.Normal(f"_{name}", shape=(length + 1, *np.shape(start)))
    return start + start_sd * shocks[0] + sd * shocks[1:].cumsum(axis=0)


def _forward(update, first, sequences, constants=()):
    """`update` gives the joint masses, whose last axis is the state's."""

    def step(*arguments):
        total = (joint := update(*arguments)).sum(axis=-1, keepdims=True)
        return joint / total, pt.log(total).sum()

    sequences = [pt.as_tensor(each) for each in sequences]
    return pytensor.scan(step, sequences, [first, None], list(constants), return_updates=False)[1].sum()


def _moves(stay):
    return pt.stack([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]])


def trend():
    y = problems.inflation()
    sds = pt.exp(_walk("logs", len(y), np.array([0, -1]), 1, problems.trend_prior()) / 2)
    level = pm.Flat("_trend", shape=len(y) + 1)
    return (
        _normal(level[0], 2, 2) + _normal(level[1:], level[:-1], sds[:, 1]) + _normal(y, level[1:], sds[:, 0])
    )


def factor():
    y, (loadings, errors, phi, volatility) = problems.indicators(), problems.factor_prior()
    sds, common = pt.exp(_walk("logs", len(y), 0, 1, volatility) / 2), pm.Flat("_factor", shape=len(y))
    before = pt.concatenate([[0.0], common[:-1]])
    return _normal(common, phi * before, sds) + _normal(y, common[:, None] * loadings, errors)


def var():
    (y, before), (drift, volatility) = problems.lagged_rates(), problems.var_prior()
    slopes = _walk("slopes", len(y), problems.FIRST_COEFFICIENTS, 0.2, drift[:, None])
    sds = pt.exp(_walk("logs", len(y), np.full(3, -2), 1, volatility) / 2)
    return _normal(y, (slopes * before[:, None]).sum(axis=-1), sds)


def _path(start: np.ndarray):
    """Rates that begin at the data, and the rate before each."""
    path = start + pm.Flat("_path", shape=len(start))
    return path, pt.concatenate([[problems.FIRST_RATE], path[:-1]])


def cir_euler():
    (y, times), (reversion, level, sigma, error) = problems.bill_rates(), problems.diffusion_prior()
    steps = problems.EULER_STEPS
    (rate, before), dt = _path(y.repeat(steps)), np.diff(times, prepend=0).repeat(steps) / steps
    sds = sigma * pt.sqrt(dt * pt.maximum(before, problems.LEAST_RATE))
    moved = _normal(rate, before + reversion * dt * (level - before), sds)
    return moved + _normal(y, rate[steps - 1 :: steps], error)


def shadow():
    y, (level, phi, sigma, error) = problems.floored_rates(), problems.shadow_prior()
    rate, before = _path(y)
    reading = pm.Normal.dist(rate, error)
    seen = pt.where(y > problems.RATE_FLOOR, pm.logp(reading, y), pm.logcdf(reading, y))
    return _normal(rate, level + phi * (before - level), sigma) + seen.sum()


def hamilton():
    """Over the last five regimes, newest first."""
    (stay, means, sigma, ar), y = problems.hamilton_prior(), problems.growth()
    regimes = np.array(list(itertools.product([0, 1], repeat=5)))
    follows = (regimes[:, None, :-1] == regimes[None, :, 1:]).all(axis=-1)
    weights, windows = pt.concatenate([[1.0], -ar]), np.lib.stride_tricks.sliding_window_view(y, 5)[:, ::-1]
    densities = pt.exp(
        pm.logp(pm.Normal.dist(means[regimes] @ weights, sigma), (windows.copy() @ weights)[:, None])
    )
    moves, first = (
        _moves(stay)[regimes[:, :1], regimes[:, 0]] * follows,
        np.where(regimes, 0.7, 0.3).prod(axis=1),
    )
    return _forward(lambda density, mass, moves: mass @ moves * density, first, [densities], [moves])


def kim():
    """Given the cycle's start, the regime and the number of booms so far fix the cycle (Lam 1990)."""
    (stay, means, sigma, ar), y = problems.kim_prior(), problems.output()
    rows, booms, start = np.arange(1, len(y) + 1), np.arange(len(y) + 1), pm.Normal("_start", 0, 2)
    cycle = start + pt.concatenate([np.zeros(2), y - rows * means[0]])  # If there were no boom.
    shocks = cycle[2:] - ar[0] * cycle[1:-1] - ar[1] * cycle[:-2]
    old, new = np.indices((2, 2))[..., None]
    counted = (1 - ar.sum()) * booms + ar.sum() * new + ar[1] * (old * (rows > 1)[:, None, None, None])
    shock = pm.Normal.dist((means[1] - means[0]) * counted, sigma)
    factors = _moves(stay)[..., None] * pt.exp(pm.logp(shock, shocks[:, None, None, None]))

    def update(factor, mass):
        mass = mass.reshape((2, -1))
        shifted = pt.concatenate([pt.zeros((2, 1)), mass[:, :-1]], axis=1)
        return pt.concatenate([(mass * factor[:, 0]).sum(axis=0), (shifted * factor[:, 1]).sum(axis=0)])

    return _forward(update, np.outer([0.2, 0.8], booms == 0).ravel(), [factors])


def captures():
    """An animal lives to its last sighting, and is then never seen again."""
    seen, is_marked, winter = problems.captures()
    survival, detection = problems.capture_prior(winter)
    is_known = (np.nan_to_num(seen)[:, ::-1].cumsum(axis=1)[:, ::-1] > 0) * is_marked
    unseen = pytensor.scan(
        lambda chance, later, detection: 1 - chance + chance * (1 - detection) * later,
        survival[::-1],
        pt.ones(()),
        detection,
        return_updates=False,
    )
    left = (is_marked - is_known).sum(axis=1).astype(int)
    sightings = np.nansum(seen)
    detected = sightings * pt.log(detection) + (is_known.sum() - sightings) * pt.log1p(-detection)
    return is_known.sum(axis=0) @ pt.log(survival) + detected + pt.log(unseen[left[left > 0] - 1]).sum()


def counts():
    counted, habitat = problems.site_counts()
    (first, survival, arrivals, detection), n = problems.count_prior(habitat), np.arange(_BOUND)

    def poisson(k, rate):
        return pt.exp(k * pt.log(rate) - rate - special.gammaln(k + 1))

    fewer = np.maximum(n[:, None] - n, 0)
    kept = special.comb(n[:, None], n) * pt.exp(n * pt.log(survival) + fewer * pt.log1p(-survival))
    moves = kept @ (poisson(fewer.T, arrivals) * (n[:, None] <= n))
    ways, totals = special.comb(n, counted[..., None]).prod(axis=2), counted.sum(axis=2)
    mass, loglik = poisson(n, first[:, None]), totals.sum() * pm.math.logit(detection)
    for year in range(counted.shape[1]):
        mass = (mass @ moves if year else mass) * ways[:, year] * pt.exp(3 * n * pt.log1p(-detection))
    return loglik + pt.log(mass.sum(axis=1)).sum()


MODELS = {
    define.__name__: define
    for define in (trend, factor, var, cir_euler, shadow, hamilton, kim, captures, counts)
}


@functools.cache
def _compiled(workload: str):
    with pm.Model() as model:
        pm.Potential("rest", MODELS[workload]())
    names = tuple(rv.name for rv in model.free_RVs if not rv.name.startswith("_"))
    return nutpie.compile_pymc_model(model, var_names=names), names


def sample(workload: str, draws: int, seed: int = 1) -> dict:
    compiled, names = _compiled(workload)
    options = {"chains": 2, "cores": 1, "seed": seed, "progress_bar": False, "save_warmup": False}
    trace, seconds = timed(lambda: nutpie.sample(compiled, draws=draws, tune=min(draws, 500), **options))
    divergences = int(trace.sample_stats["diverging"].sum())
    return {"draws": draws_of(trace, names), "call_seconds": seconds, "divergences": divergences}
