"""States that are integrated out, against sums over every path and dense Gaussian algebra."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pmc_smc as smc
from pmc_smc.filters.beliefs import partial_twist
from pmc_smc.filters.catalogue import FILTERS

Y = np.array([0.9, 2.4, np.nan, 1.1, 3.8, 4.1, 3.2])
SEEN = ~np.isnan(Y)
STAY, DRIFT, PHI = np.array([0.6, 0.8]), np.array([-0.5, 1.0]), 0.6


def regimes(length):
    """Every path of the chain from x_0 on, and its log probability."""
    paths = np.array(list(itertools.product([0, 1], repeat=length + 1)))
    moves = np.where(paths[:, 1:] == paths[:, :-1], STAY[paths[:, :-1]], 1 - STAY[paths[:, :-1]])
    return paths, np.log(0.5 * moves.prod(axis=1))


def next_regime(k):
    return pm.Bernoulli.dist(pt.switch(k, STAY[1], 1 - STAY[0]))


def chosen(trace):
    return {name for name, kind in FILTERS.items() if kind.code in trace.sample_stats["pmh_filter"]}


def assert_unbiased(estimates, exact):
    ratios = np.exp(estimates - exact)
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.1


def assert_mean(draws, exact):
    assert np.all(np.abs(draws.mean(axis=0) - exact) <= 4 * stats.sem(draws) + 1e-9)


def copies(count, **values):
    """A trace that holds no seeds."""
    posterior = {name: (("chain", "draw"), np.full((1, count), value)) for name, value in values.items()}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(posterior, {"chain": [0], "draw": range(count)})})


@pytest.fixture(scope="module")
def register():
    """The mean depends on the last two regimes."""
    with pm.Model() as model:
        sd, drift = pm.HalfNormal("sd"), pt.as_tensor(DRIFT)
        smc.StateSpace(
            "y",
            initial=pm.Bernoulli.dist(0.5, shape=2),
            transition=lambda k: pt.stack([next_regime(k[0]), k[0]]),
            observation=lambda k: pm.Normal.dist(3 * drift[k[0]] - drift[k[1]], sd),
            observed=Y,
        )
    paths, log_prior = regimes(len(Y))
    means = 3 * DRIFT[paths[:, 1:]] - DRIFT[paths[:, :-1]]
    return model, paths, log_prior + stats.norm.logpdf(Y, means, 1.5)[:, SEEN].sum(axis=1)


def test_a_register_of_regimes_is_summed_out(register):
    model, paths, heights = register
    point, shares = {"sd": 1.5}, special.softmax(heights)
    assert smc.estimate_loglik(point, model=model, replicates=2) == pytest.approx(special.logsumexp(heights))
    assert np.ptp(smc.estimate_loglik(point, model=model, replicates=2, n_particles=50, random_seed=0)) > 0
    best = smc.most_likely_states(point, model=model, progressbar=False)["y_state"].values
    assert best.tolist() == np.c_[paths[heights.argmax(), 1:], paths[heights.argmax(), :-1]].tolist()
    last = smc.filter_states(point, model=model, progressbar=False)["filtered_mean"].values[-1]
    assert last == pytest.approx(shares @ paths[:, [-1, -2]])


def test_pmh_gets_the_exact_likelihood(register):
    trace = pm.sample(50, chains=1, model=register[0], random_seed=0, quiet=True)
    assert chosen(trace) == {"exact"}
    exact = smc.exact_model(register[0])
    point = {"sd": trace.posterior["sd"].values[0, -1]}
    assert trace.sample_stats["pmh_loglik"].values[0, -1] == pytest.approx(
        smc.estimate_loglik(point, model=exact).item()
    )
    assert smc.sample_states(trace, model=register[0], progressbar=False).states["y_state"].shape[2:] == (
        7,
        2,
    )
    smc.diagnose(trace, model=register[0], progressbar=False)


def test_a_small_binomial_count_is_summed_out():
    y, n = np.array([2.0, 3, 1, 4]), np.arange(6)
    with pm.Model():
        smc.StateSpace(
            "y",
            initial=2,
            transition=lambda i: pm.Binomial.dist(i, 0.7) + pm.Binomial.dist(5 - i, 0.1 + 0.1 * i),
            observation=lambda i: pm.Poisson.dist(i + 0.2),
            observed=y,
        )
        found = smc.estimate_loglik({}).item()
    P = [np.convolve(stats.binom.pmf(n, i, 0.7), stats.binom.pmf(n, 5 - i, 0.1 + 0.1 * i))[:6] for i in n]
    mass = np.eye(6)[2]
    for count in y:
        mass = mass @ P * stats.poisson.pmf(count, n + 0.2)
    assert found == pytest.approx(np.log(mass.sum()))


def switching_trend(error, **options):
    """A trend whose drift switches, plus an autoregression that starts with it."""

    def move(x):
        k = next_regime(x["k"])
        return {
            "trend": x["trend"] + pt.as_tensor(DRIFT)[k],
            "k": k,
            "cycle": pm.Normal.dist(phi * x["cycle"]),
        }

    with pm.Model() as model:
        phi, start = pm.Uniform("phi", PHI - 1e-6, PHI + 1e-6), pm.Normal.dist()
        smc.StateSpace(
            "y",
            initial={"trend": -start, "k": pm.Bernoulli.dist(0.5), "cycle": start},
            transition=move,
            observation=lambda x: pm.Normal.dist(x["trend"] + x["cycle"], error),
            observed=Y,
            **options,
        )
    return model


def switching_answer(error):
    """The log-likelihood, and the smoothed means as (row, state)."""
    (paths, log_prior), rows = regimes(len(Y)), np.arange(1, len(Y) + 1)[:, None]
    cycle = np.tril(PHI ** (rows - np.arange(len(Y) + 1.0)), 1)  # Its loadings on the start and the shocks.
    trend, drifted = -np.eye(1, len(Y) + 1).repeat(len(Y), 0), DRIFT[paths[:, 1:]].cumsum(axis=1)
    loading, gaps = (trend + cycle)[SEEN], (Y - drifted)[:, SEEN]
    covariance = loading @ loading.T + error**2 * np.eye(SEEN.sum())
    heights = log_prior + stats.multivariate_normal(cov=covariance).logpdf(gaps)
    shares = special.softmax(heights)
    shocks = shares @ gaps @ np.linalg.solve(covariance, loading)
    means = np.c_[shares @ drifted + trend @ shocks, shares @ paths[:, 1:], cycle @ shocks]
    return special.logsumexp(heights), means


@pytest.mark.parametrize("error", [0.0, 0.4])
def test_linear_states_under_a_regime(error):
    model, (loglik, means), point = switching_trend(error), switching_answer(error), {"phi": PHI}
    options = {"model": model, "random_seed": 1}
    assert_unbiased(smc.estimate_loglik(point, replicates=1000, n_particles=16, **options), loglik)
    options["progressbar"] = False
    assert_mean(smc.sample_states(copies(300, **point), **options).states["y_state"].values[0], means)
    filtered = smc.filter_states(point, **options)
    standard_errors = filtered["filtered_sd"].values[-1] / np.sqrt(filtered["ess"].values.min())
    assert np.all(np.abs(filtered["filtered_mean"].values[-1] - means[-1]) < 4 * standard_errors)


def test_replays_forecasts_and_learners_give_all_states(tmp_path):
    model, means = switching_trend(0.0), switching_answer(0.0)[1]
    options = {"model": model, "random_seed": 2, "progressbar": False}
    trace = pm.sample(
        400, chains=1, model=model, step=smc.PMH(model=model, iterations=20), random_seed=2, quiet=True
    )
    assert chosen(trace) == {"marginal"}
    states = smc.sample_states(trace, **options).states["y_state"].values[0]
    assert_mean(states, means)
    assert np.allclose((states[..., 0] + states[..., 2])[:, SEEN], Y[SEEN], atol=1e-6)
    assert_mean(
        smc.forecast(trace, 1, **options).predictions["y_state"].values[0, :, 0, 2], PHI * means[-1, 2]
    )
    smc.SMC2(draws=400, **options).save(tmp_path / "learner.nc")
    learnt = smc.SMC2.load(tmp_path / "learner.nc", model).idata
    assert_mean(learnt["states"]["y_state"].values.reshape(-1, 3), means[-1])


def test_points_cannot_match_an_observation_with_no_noise():
    with pytest.raises(ValueError, match="no noise"):
        switching_trend(0.0, filter="bootstrap")


PANEL = np.array([[0.3, 2.9, -1.0], [1.2, np.nan, 0.8]])


def drifting_volatility(**options):
    """The move reads the old variance, and the observation the new."""

    def move(x):
        return {
            "level": pm.Normal.dist(x["level"], pt.sqrt(x["v"])),
            "v": pm.LogNormal.dist(pt.log(x["v"]), 0.6),
        }

    with pm.Model() as model:
        smc.StateSpace(
            "y",
            initial={"level": pm.Normal.dist(), "v": pm.LogNormal.dist(0, 0.6)},
            transition=move,
            observation=lambda x: pm.Normal.dist(x["level"], 0.5 * pt.sqrt(x["v"])),
            observed=PANEL,
            **options,
        )
    return model


def volatility_answer(series):
    """By quadrature: the log-likelihood, and by row the smoothed level, its square, and the variance."""
    (nodes, weights), seen = np.polynomial.hermite_e.hermegauss(12), ~np.isnan(series)
    grid = np.array(list(itertools.product(range(12), repeat=4)))
    variances = np.exp(0.6 * nodes[grid].cumsum(axis=1))
    prior = (1 + variances[:, :3].cumsum(axis=1))[:, np.minimum.outer(range(3), range(3))]
    precision = np.linalg.inv((prior + 0.25 * variances[:, 1:, None] * np.eye(3))[:, seen][:, :, seen])
    densities = (
        np.exp(-0.5 * precision @ series[seen] @ series[seen]) * np.linalg.det(precision / (2 * np.pi)) ** 0.5
    )
    masses, gains = (weights / weights.sum())[grid].prod(axis=1) * densities, prior[:, :, seen] @ precision
    levels = gains @ series[seen]
    squares = levels**2 + np.diagonal(prior - gains @ prior[:, seen], axis1=1, axis2=2)
    return np.log(masses.sum()), np.average([levels, squares, variances[:, 1:]], axis=1, weights=masses)


@pytest.mark.parametrize(
    ("name", "followed"),
    [("marginal", 8), ("marginal-twisted", 8), ("marginal-twisted", 0), ("marginal-hedged", 8)],
)
def test_a_level_under_drifting_volatility(name, followed, monkeypatch):
    monkeypatch.setattr(partial_twist, "_MOST_FOLLOWED", followed)
    model = drifting_volatility(filter=name, n_particles=16)
    estimates = smc.estimate_loglik({}, replicates=2000, model=model, random_seed=3)
    assert_unbiased(estimates, sum(volatility_answer(series)[0] for series in PANEL))


def test_replayed_paths_under_drifting_volatility():
    model = drifting_volatility(filter="marginal-twisted", n_particles=8)
    trace = pm.sample(
        1000, chains=1, model=model, step=smc.PMH(model=model, iterations=20), random_seed=7, quiet=True
    )
    paths = (
        smc.sample_states(trace, model=model, random_seed=7, progressbar=False).states["y_state"].values[0]
    )
    for series, (levels, variances) in zip(PANEL, paths.transpose(1, 3, 0, 2), strict=True):
        assert_mean(np.stack([levels, levels**2, variances], axis=1), volatility_answer(series)[1])


def test_a_regime_beside_a_state_that_is_not_gaussian():
    """A scale that never moves, so the answer is one integral."""
    with pm.Model():
        smc.StateSpace(
            "y",
            initial={"scale": pm.Uniform.dist(1, 3), "k": pm.Bernoulli.dist(0.5)},
            transition=lambda x: {"scale": x["scale"], "k": next_regime(x["k"])},
            observation=lambda x: pm.Laplace.dist(3 * x["k"], x["scale"]),
            observed=Y,
        )
        estimates = smc.estimate_loglik({}, filter="marginal", n_particles=8, replicates=1000, random_seed=4)
    (paths, log_prior), scales = regimes(len(Y)), np.linspace(1, 3, 201)[1::2, None, None]
    heights = log_prior + stats.laplace.logpdf(Y, 3 * paths[:, 1:], scales)[..., SEEN].sum(axis=2)
    assert_unbiased(estimates, special.logsumexp(heights) - np.log(len(scales)))


def test_a_count_beside_the_normal_component():
    """The regime drives counts too, and only the other component reads the level."""
    y = np.c_[Y, [0, 3, 1, np.nan, 4, 2, 0]]
    with pm.Model():
        smc.StateSpace(
            "y",
            initial={"level": 0.0, "k": pm.Bernoulli.dist(0.5)},
            transition=lambda x: {"level": pm.Normal.dist(x["level"]), "k": next_regime(x["k"])},
            observation=lambda x: [pm.Normal.dist(x["level"] + x["k"]), pm.Poisson.dist(1 + 2 * x["k"])],
            observed=y,
        )
        estimates = smc.estimate_loglik({}, filter="marginal", n_particles=16, replicates=1000, random_seed=5)
    (paths, heights), rows = regimes(len(Y)), np.flatnonzero(SEEN) + 1
    covariance = np.minimum.outer(rows, rows) + np.eye(len(rows))
    heights += stats.multivariate_normal(cov=covariance).logpdf((Y - paths[:, 1:])[:, SEEN])
    heights += np.nansum(stats.poisson.logpmf(y[:, 1], 1 + 2 * paths[:, 1:]), axis=1)
    assert_unbiased(estimates, special.logsumexp(heights))


def site_counts(y, arrivals, **options):
    """Animals stay, breed, and arrive at a rate that differs in the first year. Two visits count them."""

    def move(n, t):
        born = pm.Poisson.dist(0.1 * n) + pm.Poisson.dist(pt.switch(pt.eq(t, 1), arrivals, 1.2))
        return pm.Binomial.dist(n, stay) + born

    with pm.Model() as model:
        stay = pm.Uniform("stay")
        smc.StateSpace(
            "y",
            initial=pm.Poisson.dist(2) + pm.Bernoulli.dist(0.3),
            transition=move,
            observation=lambda n: pm.Binomial.dist(n, 0.5, shape=2),
            observed=y,
            **options,
        )
    return model


def site_loglik(y, arrivals, stay):
    n = np.arange(320)
    mass, loglik = np.convolve(stats.poisson.pmf(n, 2), [0.7, 0.3])[: len(n)], 0.0
    for row, counts in enumerate(y):
        kept, born = (
            stats.binom.pmf(n, n[:, None], stay),
            stats.poisson.pmf(n, 0.1 * n[:, None] + (1.2 if row else arrivals)),
        )
        mass = mass @ [np.convolve(*pair)[: len(n)] for pair in zip(kept, born, strict=True)]
        mass *= np.nanprod(stats.binom.pmf(counts, n[:, None], 0.5), axis=1)
        loglik, mass = loglik + np.log(mass.sum()), mass / mass.sum()
    return loglik


SITES = np.array([[[3, 4], [2, np.nan], [6, 3]], [[0, 1], [np.nan, np.nan], [2, 2]]])


@pytest.mark.parametrize("stay", [0.3, 0.8, 1.0])
def test_a_small_count_is_summed_out(stay):
    found = smc.estimate_loglik(
        {"stay": stay}, model=site_counts(SITES, 4.0), filter="counted", random_seed=0
    )
    assert found == pytest.approx(sum(site_loglik(y, 4.0, stay) for y in SITES), abs=1e-8)


def test_a_short_table_loses_everything_and_tuning_lengthens_it():
    y = np.array([[60.0, 58], [50, 55], [52, 49]])
    options = {"model": site_counts(y, 120.0), "filter": "counted", "random_seed": 0}
    assert smc.estimate_loglik({"stay": 0.8}, n_particles=128, **options) == -np.inf
    assert smc.estimate_loglik({"stay": 0.8}, **options) == pytest.approx(site_loglik(y, 120.0, 0.8))


def test_a_fit_on_the_table_still_gives_states():
    model = site_counts(SITES, 4.0, filter="counted")
    trace = pm.sample(10, chains=1, model=model, random_seed=0, quiet=True)
    assert chosen(trace) == {"counted"}
    states = smc.sample_states(trace, model=model, random_seed=0, progressbar=False).states["y_state"]
    assert np.all(states.values[..., 0, :] >= [4, 2, 6])


def test_readings_of_one_factor_are_pooled():
    """Rows have all, some and none of their readings. Two share a time, so one step is idle."""
    y, slopes, errors = (
        np.array([[0.4, -1.0, 2.0], [np.nan, 0.3, 1.0], [np.nan] * 3, [1.5, np.nan, np.nan]]),
        np.array([1.0, -0.5, 2.0]),
        np.array([0.3, 1.0, 0.6]),
    )

    def move(x):
        return {"f": pm.Normal.dist(x["f"], pt.exp(x["h"])), "h": pm.Normal.dist(x["h"], 1e-4)}

    with pm.Model():
        smc.StateSpace(
            "y",
            initial={"f": 0.0, "h": pm.Normal.dist(0, 0.4)},
            transition=move,
            observation=lambda x: pm.Normal.dist(slopes * x["f"], errors),
            observed=y,
            times=[1, 1, 2, 3],
            t0=0,
        )
        estimates = smc.estimate_loglik(
            {}, filter="marginal-twisted", n_particles=16, replicates=500, random_seed=6
        )
    (nodes, weights), seen = np.polynomial.hermite_e.hermegauss(20), ~np.isnan(y.ravel())
    common, own = (
        np.kron(np.minimum.outer([1, 1, 2, 3], [1, 1, 2, 3]), np.outer(slopes, slopes)),
        np.diag(np.tile(errors**2, 4)),
    )
    laws = (
        stats.multivariate_normal(cov=(np.exp(0.8 * z) * common + own)[np.ix_(seen, seen)]) for z in nodes
    )
    assert_unbiased(
        estimates, np.log(np.average([law.pdf(y.ravel()[seen]) for law in laws], weights=weights))
    )
