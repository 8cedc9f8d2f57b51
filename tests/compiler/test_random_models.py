"""Random small models mean what they mean to PyMC, which runs the same functions on many paths at once."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from scipy import stats

import pmc_smc as smc
from pmc_smc.filters.simulation.simulate import simulate_steps
from pmc_smc.variables.terms import find_terms

ROWS, PATHS, RARE = 3, 20_000, 1e-6
POINT = {"a": 0.7, "b": np.array([0.4, -0.6])}
STATES = ("u", "v", "w")
AS_WRITTEN = Mode("py", "minimum_compile")


def positive(x):
    return 0.3 + pt.sigmoid(x)


# Each takes a random value `x`, another `z`, a coefficient `c`, and the size of a draw.
LINEAR = [
    lambda x, z, c, size: pm.Normal.dist(x, positive(c), size=size),
    lambda x, z, c, size: pm.Normal.dist(0.5 * x + c * z, 1.0, size=size),
    lambda x, z, c, size: pm.Normal.dist(c, 0.5, size=size),
    lambda x, z, c, size: c * x - 0.5 * z,
]
GENERAL = [
    *LINEAR,
    lambda x, z, c, size: pm.StudentT.dist(5, mu=x, sigma=positive(z), size=size),
    lambda x, z, c, size: pm.Laplace.dist(c * x, positive(z), size=size),
    lambda x, z, c, size: pm.Gamma.dist(mu=positive(x), sigma=positive(c), size=size),
    lambda x, z, c, size: pm.Beta.dist(positive(x), 2 * positive(z), size=size),
    lambda x, z, c, size: pm.Poisson.dist(positive(c * x), size=size),
    lambda x, z, c, size: pm.NegativeBinomial.dist(mu=positive(x), alpha=3 * positive(c), size=size),
    lambda x, z, c, size: pm.Binomial.dist(pm.Poisson.dist(2 * positive(z), size=size), pt.sigmoid(x)),
    lambda x, z, c, size: pt.switch(pm.Bernoulli.dist(logit_p=c + x, size=size), x, z),
    lambda x, z, c, size: pm.Censored.dist(pm.Normal.dist(x, size=size), lower=-1, upper=positive(c)),
    lambda x, z, c, size: pm.ZeroInflatedPoisson.dist(pt.sigmoid(c), positive(x), size=size),
    lambda x, z, c, size: pm.Truncated.dist(pm.Exponential.dist(positive(x), size=size), upper=2 + c),
    lambda x, z, c, size: pt.stack([c, 1.0, -c])[pm.Binomial.dist(2, pt.sigmoid(x), size=size)],
    lambda x, z, c, size: pt.tanh(x) * pt.cos(z) + c,
    lambda x, z, c, size: pt.maximum(x, c * z) + (x > z),
]
SENSORS = [
    lambda x, c: pm.Normal.dist(x, 1 + positive(c)),
    lambda x, c: pm.Poisson.dist(2 * positive(c * x)),
    lambda x, c: pm.NegativeBinomial.dist(mu=positive(x), alpha=positive(c + x)),
    lambda x, c: pm.StudentT.dist(4, mu=c * x, sigma=positive(x)),
    lambda x, c: pm.ZeroInflatedBinomial.dist(pt.sigmoid(c), 3, pt.sigmoid(x)),
]


def random_functions(seed, a, b, data, derived):
    """Each step of the move uses any earlier results, and any of them may become a state."""
    steps, sensors = (LINEAR, SENSORS[:1]) if seed % 2 else (GENERAL, SENSORS)
    coefficients = [pt.constant(0.8), pt.constant(-0.3), a, b[0], a * b[1], data, data * a, derived]

    def pick(rng, options):
        return options[rng.integers(len(options))]

    def transition(x, size=None):
        rng, pool = np.random.default_rng([seed, 0]), list(x.values())
        for _ in range(5):
            pool.append(
                pick(rng, steps)(pick(rng, pool[-2:]), pick(rng, pool), pick(rng, coefficients), size)
            )
        return {name: pool[i] for name, i in zip(STATES, [-1, *rng.integers(3, 7, 2)], strict=True)}

    def observation(x):
        rng = np.random.default_rng([seed, 1])
        return pick(rng, sensors)(x["u"] - 0.5 * x["v"], pick(rng, coefficients))

    return transition, observation


def by_pymc(seed):
    """Paths as (row, state, path), one series of observations, and its likelihood given each path."""
    a, b = pt.constant(POINT["a"]), pt.constant(POINT["b"])
    transition, observation = random_functions(seed, a, b, pt.constant(0.5), pt.tanh(a - b[0]))
    x, paths, sensors = dict.fromkeys(STATES, pt.full(PATHS, 0.5, dtype="float64")), [], []
    for _ in range(ROWS):
        x = {name: value.astype("float64") for name, value in transition(x, PATHS).items()}
        paths.append(pt.stack(list(x.values())))
        sensors.append(observation(x)[0])
    paths, y = pm.draw([pt.stack(paths), pt.stack(sensors)], random_seed=seed, mode=AS_WRITTEN)
    states = dict(zip(STATES, map(pt.constant, paths.swapaxes(0, 1)), strict=True))
    return paths, y, np.exp(pm.logp(observation(states), y[:, None]).sum(axis=0).eval(mode=AS_WRITTEN))


@pytest.mark.parametrize("seed", range(6))
def test_a_random_model_has_the_paths_and_the_likelihood_that_pymc_gives_it(seed):
    expected, y, likelihoods = by_pymc(seed)
    with pm.Model() as model:
        a, b, data = pm.HalfNormal("a"), pm.Normal("b", shape=2), pm.Data("data", 9.0)
        transition, observation = random_functions(seed, a, b, data, pm.Deterministic("d", pt.tanh(a - b[0])))
        smc.StateSpace(
            "y",
            initial=dict.fromkeys(STATES, 0.5),
            transition=transition,
            observation=observation,
            observed=y,
        )
        pm.set_data({"data": 0.5})

    (term,) = find_terms(model)
    paths = simulate_steps(term.spec, term.inputs_at(POINT), PATHS, np.random.default_rng(seed))[0][0, 1:, :3]
    for direction in np.random.default_rng(seed).normal(size=(6, ROWS, 3)):
        ours, theirs = (np.tensordot(direction, each).round(8) for each in (paths, expected))
        assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > RARE

    options = {"filter": "exact"} if seed % 2 else {"filter": "bootstrap", "n_particles": 500}
    found = np.exp(smc.estimate_loglik(POINT, model=model, replicates=40, random_seed=1, **options))
    assert (
        abs(found.mean() - likelihoods.mean())
        <= 4 * np.hypot(stats.sem(found), stats.sem(likelihoods)) + 1e-9
    )
