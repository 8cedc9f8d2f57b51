"""`presample` and `y_past`, against dense Gaussians, statsmodels and simulations in NumPy."""

import itertools

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmc_smc as smc
from tests.building import INTERPRETED, data_logp, draw, estimates, exact, model_of, random_walk

AR, PULL = np.array([0.5, -0.3]), 0.2
BEFORE = np.array([1.5, -1.0])
Y = np.array([0.3, 1.2, -0.4, 0.8, 2.1, 1.0, -0.7, 0.2])


def with_gaps(values, *rows):
    values = np.array(values, float)
    values[list(rows)] = np.nan
    return values


def feedback(**changes):
    """A linear model that reads its lags in both equations."""
    return {
        "initial": pm.Normal.dist(0.0, 1.0),
        "transition": lambda x, y_past: pm.Normal.dist(0.7 * x + PULL * y_past[0], 0.6),
        "observation": lambda x, y_past: pm.Normal.dist(x + AR @ y_past, 0.8),
        "presample": BEFORE,
    } | changes


def joint(n_rows, before=BEFORE, moves=None, level=0.0):
    """The mean and covariance of `feedback`'s observations, then its states, under `moves` a row."""
    moves = [1] * n_rows if moves is None else moves
    constant, *noise = np.eye(2 + n_rows + sum(moves))
    x, xs, ys = noise.pop(), [], [value * constant for value in before]
    for count in moves:
        for _ in range(count):
            x = 0.7 * x + PULL * ys[-1] + 0.6 * noise.pop()
        xs.append(x)
        ys.append(level * constant + x + AR[0] * ys[-1] + AR[1] * ys[-2] + 0.8 * noise.pop())
    rows = np.array(ys[2:] + xs)
    return rows[:, 0], rows[:, 1:] @ rows[:, 1:].T


def log_density(y, mean, covariance):
    seen = np.flatnonzero(~np.isnan(y))
    return stats.multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]).logpdf(y[seen])


def loglik(y, **options):
    return log_density(y, *joint(len(y), **options))


def given(y, n_rows):
    """The mean and sd of the observations and the states, as (2, row), given the first rows `y`."""
    (mean, covariance), seen = joint(n_rows), np.flatnonzero(~np.isnan(y))
    gain = covariance[:, seen] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    variance = np.diag(covariance - gain @ covariance[seen]).clip(0)
    return (mean + gain @ (y - mean[: len(y)])[seen]).reshape(2, -1), np.sqrt(variance).reshape(2, -1)


def assert_draws(draws, mean, sd):
    draws = np.reshape(np.asarray(draws), (-1, *np.shape(mean)))
    assert np.all(np.abs(draws.mean(axis=0) - mean) < 4 * sd / np.sqrt(len(draws)))
    assert np.all(np.abs(draws.std(axis=0) - sd) < 4 * sd / np.sqrt(2 * len(draws)))


def assert_same_law(draws, reference):
    for ours, theirs in zip(np.asarray(draws).reshape(-1, reference.shape[1]).T, reference.T, strict=True):
        assert stats.ks_2samp(ours, theirs).pvalue > 1e-4


def assert_unbiased(logliks, truth):
    ratios = np.exp(logliks - truth)
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / np.sqrt(len(ratios)) + 1e-9


def blank_trace(draws=2_000):
    return az.from_dict({"posterior": {"unused": np.zeros((1, draws))}})


def forecast(model, steps, draws=2_000):
    return smc.forecast(blank_trace(draws), steps, model=model, random_seed=1, progressbar=False).predictions


GAPS = {"none": (), "inside": (0, 3, 4), "last": (6, 7)}


@pytest.mark.parametrize("gaps", GAPS)
@pytest.mark.parametrize("substeps", [1, 2])
def test_kalman_likelihood_is_the_dense_gaussian(gaps, substeps):
    y = with_gaps(Y, *GAPS[gaps])
    model = model_of(**feedback(observed=y, filter="exact", substeps=substeps))
    assert [exact(model), data_logp(model)] == pytest.approx([loglik(y, moves=[substeps] * len(y))] * 2)


GUIDES = {
    "proposal": lambda x, y, y_past: pm.Normal.dist(0.5 * x + 0.3 * (y - AR @ y_past), 0.7),
    "lookahead": lambda x, y_past: pm.Normal.dist(0.7 * x + AR @ y_past, 1.5),
}


@pytest.mark.parametrize("gaps", ["none", "inside"])
@pytest.mark.parametrize("name", ["bootstrap", "adapted", "twisted", "auxiliary"])
def test_particle_filters_are_unbiased(name, gaps):
    y = with_gaps(Y, *GAPS[gaps])
    assert_unbiased(estimates(model_of(**feedback(observed=y, **GUIDES)), filter=name), loglik(y))


def test_missing_component_is_integrated_given_the_others():
    A, R, before = np.array([[0.5, 0.3], [-0.4, 0.2]]), np.array([[1.0, 0.7], [0.7, 0.9]]), [1.0, -2.0]
    y = pd.DataFrame({"a": with_gaps(Y, 1, 4), "b": with_gaps(Y[::-1], 2, 4, 5)})
    model = model_of(
        **random_walk(observation=lambda x, y_past: pm.MvNormal.dist(x + A @ y_past[0], R)),
        presample=pd.DataFrame({"b": before[1:], "a": before[:1]}),
        observed=y,
    )
    undo = np.linalg.inv(np.eye(16) - np.kron(np.eye(8, k=-1), A))
    shocks = np.kron(np.minimum.outer(*[np.arange(1, 9)] * 2), np.ones((2, 2))) + np.kron(np.eye(8), R)
    truth = log_density(y.to_numpy().ravel(), undo[:, :2] @ A @ before, undo @ shocks @ undo.T)
    assert exact(model) == pytest.approx(truth)
    assert_unbiased(estimates(model, filter="bootstrap", n_particles=512), truth)


def test_missing_count_is_summed_over():
    def likelihood(y):
        return stats.poisson.pmf(y[1:], 1 + 0.6 * np.array(y[:-1])).prod()

    model = model_of(
        initial=1.0,
        transition=lambda x: x,
        observation=lambda x, y_past: pm.Poisson.dist(x + 0.6 * y_past[0]),
        presample=3,
        observed=[2, np.nan, 6, 4],
    )
    assert_unbiased(estimates(model), np.log(sum(likelihood([3, 2, n, 6, 4]) for n in range(60))))


def test_each_series_has_its_own_presample_and_start():
    days, other = np.arange(1.0, 9), np.array([-2.0, 0.5])
    for late in (with_gaps(Y[::-1], 0, 1, 2), with_gaps(Y[::-1], 0, 1, 2, 4)):
        model = model_of(
            **feedback(presample=pd.DataFrame({"late": other, "early": BEFORE})),
            observed=pd.DataFrame({"early": Y, "late": late}),
            times=days,
            t0=[0.0, 3.0 + 1e-9],
            filter="exact",
        )
        assert [exact(model), data_logp(model)] == pytest.approx(
            [loglik(Y) + loglik(late[3:], before=other)] * 2
        )


def test_replicates_are_lags_of_each_other():
    for y in (Y[:4], with_gaps(Y[:4], 0, 2)):
        model = model_of(**feedback(observed=y, times=[0.0, 1.0, 1.0, 2.0], t0=0.0))
        assert exact(model) == pytest.approx(loglik(y, moves=[0, 1, 0, 1]))


def test_new_data_and_a_new_presample_are_followed():
    with pm.Model() as model:
        smc.StateSpace(
            "y", **feedback(presample=pm.Data("before", BEFORE)), observed=pm.Data("data", Y), filter="exact"
        )
        compiled = model.compile_logp(mode=INTERPRETED)
        pm.set_data({"data": Y[:5], "before": [0.0, 3.0]})
        assert [compiled({}), exact(model)] == pytest.approx([loglik(Y[:5], before=[0, 3])] * 2)
        pm.set_data({"data": (y := with_gaps(Y, 2))})
        assert [data_logp(model), exact(model)] == pytest.approx([loglik(y, before=[0, 3])] * 2)
        with pytest.raises(ValueError, match="Compile it again"):
            compiled({})


def test_gap_from_new_data_reaches_the_compiled_density():
    with pm.Model() as model:
        smc.StateSpace("y", **feedback(), observed=pm.Data("data", Y), filter="adapted", n_particles=4_096)
        pm.set_data({"data": (y := with_gaps(Y, 2))})
    assert model.compile_logp()({"y_seed": 0.5}) == pytest.approx(loglik(y), abs=0.1)


def test_presample_may_be_a_model_variable():
    with pm.Model() as model:
        smc.StateSpace("y", **feedback(presample=[pm.Normal("first"), -1.0]), observed=Y, filter="exact")
    assert [exact(model, first=1.5), data_logp(model, first=1.5)] == pytest.approx([loglik(Y)] * 2)


def test_initial_reads_the_presample():
    for y in (Y, with_gaps(Y, 1)):
        model = model_of(
            **feedback(initial=lambda y_past: pm.Normal.dist(y_past[1] - BEFORE[0], 1), observed=y)
        )
        assert exact(model) == pytest.approx(loglik(y))


def test_simulation_feeds_its_draws_back():
    mean, covariance = joint(4, moves=[2] * 4)
    presample = np.tile(BEFORE, (2_000, 1))
    panel = smc.StateSpace.dist(**feedback(presample=presample), shape=(2_000, 4), substeps=2)
    white = (draw(panel) - mean[:4]) @ np.linalg.inv(np.linalg.cholesky(covariance[:4, :4])).T
    assert_draws(white, np.zeros(4), 1)


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_observation_that_only_pytensor_draws_is_fed_back():
    def observation(x, y_past):
        return pm.CustomDist.dist(
            x + AR @ y_past,
            logp=lambda y, mean: pm.logp(pm.Normal.dist(mean, 0.8), y),
            random=lambda mean, rng, size: rng.normal(mean, 0.8, size),
        )

    mean, sd = given(Y[:0], 3)
    assert_draws(
        draw(smc.StateSpace.dist(**feedback(observation=observation), shape=(400, 3))), mean[0], sd[0]
    )


@pytest.mark.parametrize("gaps", GAPS)
@pytest.mark.parametrize("name", ["exact", "auto"])
def test_states_and_forecasts_are_the_dense_gaussian(name, gaps):
    y = with_gaps(Y, *GAPS[gaps])
    model, (mean, sd) = model_of(**feedback(observed=y, filter=name)), given(y, 11)
    ahead = forecast(model, 3)
    assert_draws(ahead["y"], mean[0, 8:], sd[0, 8:])
    assert_draws(ahead["y_state"], mean[1, 8:], sd[1, 8:])
    states = smc.sample_states(blank_trace(400), model=model, random_seed=1, progressbar=False).states
    assert_draws(states["y_state"], mean[1, :8], sd[1, :8])
    filtered = smc.filter_states({}, model=model, random_seed=1, progressbar=False)
    mean, sd = given(y[:7], 8)
    found = [
        filtered[f"{kind}_{moment}"][7] for moment in ("mean", "sd") for kind in ("forecast", "predicted")
    ]
    assert found == pytest.approx(
        [*mean[:, 7], *sd[:, 7]], abs=1e-9 if name == "exact" else 4 * sd.max() / 4_000**0.5
    )


@pytest.mark.parametrize("gaps", GAPS)
def test_derived_quantities_read_the_lags(gaps):
    y = with_gaps(Y, *GAPS[gaps])
    model = model_of(**feedback(observed=y, filter="exact", derived=lambda x, y_past: {"last": y_past[0]}))
    ahead = forecast(model, 3, 10)
    assert ahead["y_last"].values[..., 1:] == pytest.approx(ahead["y"].values[..., :-1])
    last = smc.sample_states(blank_trace(400), model=model, random_seed=1, progressbar=False).states["y_last"]
    mean, sd = (moments[0, :-1] for moments in given(y, 8))
    assert np.all(abs(last.values[0, :, 1:].mean(axis=0) - mean) < 4 * sd / 20 + 1e-6)


def test_pmh_and_its_paths_allow_for_missing_lags():
    y = with_gaps(Y, 3, 4)
    with pm.Model():
        level = pm.Normal("level", 0, 1)
        smc.StateSpace(
            "y",
            **feedback(observation=lambda x, y_past: pm.Normal.dist(level + x + AR @ y_past, 0.8)),
            observed=y,
            filter="bootstrap",
        )
        trace = pm.sample(2_000, chains=1, random_seed=1, progressbar=False, compute_convergence_checks=False)
        found = smc.sample_states(trace, random_seed=1, progressbar=False).states.to_dataset()
    # The level is one more normal, which adds to the observations and, through them, to the states.
    (mean, covariance), seen = joint(8), np.flatnonzero(~np.isnan(y))
    slope = np.append(joint(8, level=1.0)[0] - mean, 1.0)
    covariance = np.pad(covariance, (0, 1)) + np.outer(slope, slope)
    truth = np.append(mean, 0) + covariance[:, seen] @ np.linalg.solve(
        covariance[np.ix_(seen, seen)], (y - mean[:8])[seen]
    )
    found["level"] = trace.posterior["level"]
    means, errors = found.mean(["chain", "draw"]), az.mcse(found)
    assert abs(means["level"] - truth[-1]) < 4 * errors["level"]
    assert np.all(abs(means["y_state"] - truth[8:-1]) < 4 * errors["y_state"])


P, DRIFT = np.array([[0.85, 0.15], [0.3, 0.7]]), np.array([-0.5, 1.0])


def switching(y, **options):
    def observation(k, y_past):
        return pm.Normal.dist(pt.as_tensor(DRIFT)[k] + AR @ y_past, 0.7)

    return model_of(smc.HiddenMarkov, P, observation, presample=BEFORE, observed=y, **options)


def over_regimes(y):
    """The likelihood of `switching` by each path of the regimes, which makes the rows one Gaussian."""
    n, paths = len(y), np.array(list(itertools.product([0, 1], repeat=len(y))))
    undo = np.linalg.inv(np.eye(n) - AR[0] * np.eye(n, k=-1) - AR[1] * np.eye(n, k=-2))
    start = np.pad([AR @ BEFORE[::-1], AR[1] * BEFORE[1]], (0, n - 2))
    heights = [log_density(y, undo @ (DRIFT[path] + start), 0.49 * undo @ undo.T) for path in paths]
    return paths, np.exp(heights) * np.array([2, 1])[paths[:, 0]] / 3 * P[paths[:, :-1], paths[:, 1:]].prod(
        axis=1
    )


def test_switching_autoregression_is_exact_and_forecasts_as_numpy_does():
    model, (paths, weights), rng = switching(Y), over_regimes(Y), np.random.default_rng(2)
    assert [exact(model), data_logp(model)] == pytest.approx([np.log(weights.sum())] * 2)
    k, rows = rng.choice(paths[:, -1], 20_000, p=weights / weights.sum()), [*Y[-2:]]
    for _ in range(4):
        k = (rng.random(len(k)) < P[k, 1]).astype(int)
        rows.append(rng.normal(DRIFT[k] + AR[0] * rows[-1] + AR[1] * rows[-2], 0.7))
    assert_same_law(forecast(model, 4)["y"], np.transpose(rows[2:]))


def test_hidden_markov_model_takes_particles_for_a_missing_lag():
    y = with_gaps(Y, 2, 5)
    model, (paths, weights) = switching(y), over_regimes(y)
    assert_unbiased(estimates(model), np.log(weights.sum()))
    states = smc.sample_states(blank_trace(500), model=model, random_seed=1, progressbar=False).states
    chance = np.average(paths, axis=0, weights=weights)
    assert np.all(
        abs(states["y_state"].mean(["chain", "draw"]) - chance) < 4 * np.sqrt(chance * (1 - chance) / 500)
    )
    with pytest.raises(ValueError, match=r'unknown lag.*filter="auto"'):
        switching(y, filter="exact")


def resampled(states, heights, rng):
    return rng.choice(states, len(states), p=heights / heights.sum())


def test_leverage_model_forecasts_as_numpy_does():
    def drift(h, last, exp):
        return 0.9 * h - 0.5 * last * exp(-h / 2)

    model = model_of(
        initial=pm.Normal.dist(0, 1),
        transition=lambda h, y_past: pm.Normal.dist(drift(h, y_past[0], pt.exp), 0.2),
        observation=lambda h: pm.Normal.dist(0, pt.exp(h / 2)),
        presample=[0.0],
        observed=Y,
    )
    rng, rows = np.random.default_rng(2), []
    h, last = rng.normal(size=100_000), 0.0
    for y in Y:
        h = rng.normal(drift(h, last, np.exp), 0.2)
        h, last = resampled(h, stats.norm.pdf(y, 0, np.exp(h / 2)), rng), y
    for _ in range(4):
        h = rng.normal(drift(h, last, np.exp), 0.2)
        rows.append([h, last := rng.normal(0, np.exp(h / 2))])
    ahead, rows = forecast(model, 4, 1_000), np.transpose(rows, (1, 2, 0))
    assert_same_law(ahead["y_state"], rows[0])
    assert_same_law(ahead["y"][..., :-1] * ahead["y_state"].values[..., 1:], rows[1, :, :-1] * rows[0, :, 1:])


def test_renewal_equation_forecasts_as_numpy_does():
    weights, cases = np.array([0.5, 0.3, 0.2]), [4, 6, 5, 9, 12, 10, 17, 21]
    model = model_of(
        initial=0.3,
        transition=lambda x: pm.Normal.dist(x, 0.1),
        observation=lambda x, y_past: pm.Poisson.dist(pt.exp(x) * (weights @ y_past)),
        presample=cases[:3],
        observed=cases[3:],
    )
    rng = np.random.default_rng(2)
    x, rows = np.full(100_000, 0.3), cases[:3]
    for y in [*cases[3:], *[None] * 5]:
        x = rng.normal(x, 0.1)
        mean = np.exp(x) * sum(weight * row for weight, row in zip(weights, rows[::-1], strict=False))
        x = x if y is None else resampled(x, stats.poisson.pmf(y, mean), rng)
        rows.append(rng.poisson(mean) if y is None else y)
    assert_same_law(forecast(model, 5, 1_000)["y"], np.transpose(rows[-5:]))


@pytest.mark.parametrize("name", ["exact", "auto"])
def test_learner_follows_a_stream_into_its_first_missing_lag(name, tmp_path):
    y, tolerance = with_gaps(Y, 5, 7), 1e-9 if name == "exact" else 0.05
    model = model_of(**feedback(observed=y[:1], filter=name))
    learner = smc.SMC2(model, n_particles=4_096, random_seed=1, progressbar=False)
    for stop in (2, 5, 6, 8):
        learner.update(y[learner.n_observations : stop]).save(tmp_path / "learner.nc")
        learner = smc.SMC2.load(tmp_path / "learner.nc", model, progressbar=False)
        assert learner.log_evidence == pytest.approx(loglik(y[:stop]), abs=tolerance)
        mean, sd = given(y[:stop], stop + 2)
        assert_draws(learner.forecast(2).predictions["y"], mean[0, stop:], sd[0, stop:])


def test_learner_of_a_hidden_markov_model_takes_particles_for_a_missing_lag():
    y = with_gaps(Y, 4)
    learner = smc.SMC2(switching(y[:3]), random_seed=1, progressbar=False).update(y[3:])
    assert learner.log_evidence == pytest.approx(np.log(over_regimes(y)[1].sum()), abs=0.1)


def test_counted_lags_serve_as_indices():
    model = model_of(
        **random_walk(observation=lambda x, y_past: pm.Categorical.dist(pt.as_tensor(P)[y_past[0]])),
        presample=[1],
        observed=[1, 0, 0],
    )
    assert estimates(model, replicates=1, filter="bootstrap") == pytest.approx(np.log(0.7 * 0.3 * 0.85))


def test_hamiltons_switching_autoregression():
    """Hamilton (1989) on growth in US GNP. Each lag is taken from the mean of its own regime."""
    reference = pytest.importorskip("statsmodels.tsa.regime_switching.tests.test_markov_autoregression")
    growth, ar = np.array(reference.rgnp), np.array([0.013486, -0.057521, -0.246983, -0.212923])
    chances = np.array([[0.754673, 0.245327], [0.095915, 0.904085]])
    regimes = np.array(list(itertools.product([0, 1], repeat=5)))  # Now, and at each lag.
    follows = (regimes[None, :, 1:] == regimes[:, None, :-1]).all(axis=2)
    means = pt.as_tensor(np.array([-0.358811, 1.163516])[regimes])
    model = model_of(
        smc.HiddenMarkov,
        follows * chances[regimes[:, :1], regimes[:, 0]],
        lambda k, y_past: pm.Normal.dist(means[k, 0] + ar @ (y_past - means[k, 1:]), np.exp(-0.262658)),
        presample=growth[:4],
        observed=growth[4:],
    )
    assert exact(model) == pytest.approx(-181.26339, abs=1e-5)


@pytest.mark.parametrize("combine", [pt.dot, lambda a, b: (a * b).sum()])
def test_too_few_lags_for_coefficients_with_dims_are_refused(combine):
    with pm.Model(coords={"lag": [1, 2]}), pytest.raises(ValueError, match="`presample`"):
        ar = pm.Normal("ar", dims="lag")
        arguments = feedback(observation=lambda x, y_past: pm.Normal.dist(combine(ar, y_past)), presample=1.0)
        smc.StateSpace("y", **arguments, observed=Y)


DAYS = pd.date_range("2024-03-01", periods=10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"presample": None}, "takes `y_past`, but there is no `presample`"),
        ({"presample": [1.0]}, "`presample`"),
        ({"presample": []}, "`presample` is empty"),
        ({"transition": lambda x, y_past: x + y_past[2]}, "`presample`"),
        ({"transition": lambda x, y_past: x + y_past[:3].sum()}, "3 rows, but `presample` has 2"),
        (
            {"presample": [1.0], "observation": lambda x, y_past: pm.Normal.dist((AR * y_past).sum())},
            "2 rows, but `presample` has 1",
        ),
        ({"presample": [1.0, np.nan]}, "`presample` is missing"),
        ({"presample": np.ones((2, 3))}, r"`presample` has shape \(2, 3\)"),
        ({"observed": np.ones((2, 8))}, "one for each series or lags for all"),
        ({"presample": pd.Series(BEFORE, DAYS[1::-1]), "observed": pd.Series(Y, DAYS[2:])}, "oldest first"),
        ({"presample": pd.Series(BEFORE, DAYS[:2]), "observed": pd.Series(Y, DAYS[:8])}, "only earlier rows"),
    ],
)
def test_bad_presample_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        model_of(**feedback(**{"observed": Y} | changes))
