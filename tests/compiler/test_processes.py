"""Moves in continuous time, against matrix exponentials and closed forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import linalg, stats

import pmc_smc as smc
from tests.building import data_logp, draw, estimates, exact, model_of, random_walk
from tests.compiler.test_semantics import compiled
from tests.oracles import assert_unbiased

QUIET = {"progressbar": False, "random_seed": 1}
COUNT, RARE = 20_000, 1e-4
TIMES, Y = np.array([0.4, 1.5, 1.7, 3.0]), np.array([3, 1, 4, 2])


def assert_masses(draws, masses):
    found, expected = np.bincount(draws.astype(int), minlength=len(masses)), len(draws) * masses
    common = expected > 5
    found, expected = (np.append(x[common], x[~common].sum() + 1e-9) for x in (found, expected))
    assert stats.chisquare(found, expected).pvalue > RARE


def chain_by_hand(generator, start, emissions):
    """The log-likelihood at `TIMES`, and the filtered distribution at the last."""
    mass = start
    for gap, emission in zip(np.diff(TIMES, prepend=0), emissions, strict=True):
        mass = mass @ linalg.expm(generator * gap) * emission
    return np.log(mass.sum()), mass / mass.sum()


def test_competing_exits_are_multinomial():
    counts = compiled(lambda n: smc.euler_multinomial(n, [0.8, 0, 0.1 * n, 0], 0.3), 12, COUNT)
    leaves = 1 - np.exp(-0.6)
    for part, p in ((counts[0], 0.4 * leaves), (counts[2], 0.6 * leaves), (counts.sum(axis=0), leaves)):
        assert_masses(part, stats.binom.pmf(range(13), 12, p))
    assert not counts[[1, 3]].any()


def test_exits_have_their_routes_first_and_none_without_a_rate():
    counts = compiled(
        lambda n: smc.euler_multinomial(n, [np.array([50.0, 0, 0]), np.array([0, 50.0, 0])], 1), [3, 4, 5]
    )
    np.testing.assert_array_equal(counts.reshape(2, 3), [[3, 0, 0], [0, 4, 0]])


def test_exits_unpack_in_a_panel_that_broadcasts():
    with pm.Model() as model:
        rate = pm.HalfNormal("rate", shape=3)

        def transition(n):
            first, _ = smc.euler_multinomial(n, [rate, 1.0], 50)
            return first

        smc.StateSpace("y", **random_walk(initial=1, transition=transition), observed=np.zeros((3, 1)))
    rates = np.array([0.5, 1, 3])
    expected = np.log((rates * stats.norm.pdf(1) + stats.norm.pdf(0)) / (rates + 1)).sum()
    assert_unbiased(estimates(model, {"rate": rates}), expected)


def test_an_ode_step_has_fourth_order_error():
    def error(dt):
        def step(x):
            state = {"p": x[0], "q": x[1], "w": 2.0}
            return list(smc.ode(lambda s: {"p": -s["w"] * s["q"], "q": s["w"] * s["p"]}, state, dt).values())

        return np.linalg.norm(compiled(step, [1.0, 0.0])[:, 0] - [np.cos(2 * dt), np.sin(2 * dt), 2])

    assert error(0.02) / error(0.01) == pytest.approx(2**5, rel=0.01)


def test_a_linear_ode_keeps_its_exact_filter():
    def model(mean):
        moves = random_walk(initial=2.0, transition=lambda x, dt: pm.Normal.dist(mean(x, dt), 0.1))
        return model_of(**moves, times=TIMES, t0=0, substeps=50, observed=Y)

    found = exact(model(lambda x, dt: smc.ode(lambda x: -0.7 * x, x, dt)))
    assert found == pytest.approx(exact(model(lambda x, dt: x * pt.exp(-0.7 * dt))), abs=1e-7)


SIZES = np.arange(40)
QUEUE = (
    np.diag(np.full(39, 2.0), 1) + np.diag(0.6 * SIZES[1:], -1) + np.diag(0.1 * SIZES[2:] * SIZES[1:-1], -2)
)
QUEUE -= np.diag(QUEUE.sum(axis=1))


def queue(observed=Y, **options):
    """Arrivals, departures, and departures in pairs."""
    with pm.Model() as model:
        arrivals = pm.Gamma("arrivals", mu=2, sigma=1e-3)

        def transition(x, dt):
            return smc.gillespie(x, lambda n: [arrivals, 0.6 * n, 0.1 * n * (n - 1)], [1, -1, -2], dt)

        smc.StateSpace(
            "y",
            initial=5,
            transition=transition,
            observation=lambda n: pm.Poisson.dist(n + 0.5),
            times=TIMES,
            t0=0,
            observed=observed,
            **options,
        )
    return model


QUEUE_LOGLIK, QUEUE_LAST = chain_by_hand(QUEUE, SIZES == 5, stats.poisson.pmf(Y[:, None], SIZES + 0.5))


@pytest.mark.parametrize("choice", ["auto", "bootstrap", "auxiliary"])
def test_a_jump_process_has_the_likelihood_of_its_matrix_exponential(choice):
    assert_unbiased(estimates(queue(), {"arrivals": 2}, filter=choice), QUEUE_LOGLIK)


def test_a_jump_process_runs_in_a_panel_and_online():
    assert_unbiased(estimates(queue([Y, Y], substeps=2), {"arrivals": 2}), 2 * QUEUE_LOGLIK)
    learner = smc.SMC2(queue(), draws=512, **QUIET)
    assert learner.log_evidence == pytest.approx(QUEUE_LOGLIK, abs=4 * learner.log_evidence_error)


def test_a_jump_process_is_smoothed_and_forecast():
    posterior = xr.Dataset({"arrivals": (("chain", "draw"), np.full((1, 1_000), 2.0))})
    trace, model = xr.DataTree.from_dict({"posterior": posterior}), queue()
    assert_masses(
        smc.sample_states(trace, model=model, **QUIET).states["y_state"].values[0, :, -1], QUEUE_LAST
    )
    ahead = smc.forecast(trace, 1, times=[3.2], model=model, **QUIET).predictions["y_state"]
    assert_masses(ahead.values.ravel(), QUEUE_LAST @ linalg.expm(0.2 * QUEUE))


def test_reactions_of_named_states_follow_a_chain_of_decays():
    def step(x):
        changes = [{"a": -1, "b": 1}, {"b": -1}]
        state = smc.gillespie(
            {"a": x, "b": 0, "k": 0.5}, lambda s: [2 * s["a"], s["k"] * s["b"]], changes, 0.7
        )
        return [state["a"], state["b"]]

    a, b = compiled(step, 30, COUNT)
    assert_masses(a, stats.binom.pmf(range(31), 30, np.exp(-1.4)))
    assert_masses(b, stats.binom.pmf(range(31), 30, (np.exp(-0.35) - np.exp(-1.4)) * 2 / 1.5))


def test_reactions_of_a_vector_may_come_as_an_array():
    changes = np.array([[-1, 1], [1, -1]])
    counts = compiled(
        lambda x: smc.gillespie(x, lambda x: x * np.array([1, 3]), changes, 0.2), [20, 0], COUNT
    )
    assert_masses(counts[1], stats.binom.pmf(range(21), 20, (1 - np.exp(-0.8)) / 4))


def test_an_explosion_stops_at_its_limit():
    def transition(x):
        return smc.gillespie(x, lambda n: [n * n], [1], 1.0, max_events=5_000)

    with pytest.raises(ValueError, match=r"explodes.*5,000 events.*row 0"):
        estimates(model_of(**random_walk(initial=50, transition=transition), observed=[3.0]))
    with pytest.warns(RuntimeWarning, match=r"holds NaN.*explodes"):
        draw(smc.StateSpace.dist(**random_walk(initial=50, transition=transition), steps=2))


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        (lambda x: smc.euler_multinomial(x, [x, -0.1], 1)[0], "rate of euler_multinomial is negative"),
        (
            lambda x: smc.euler_multinomial(x, np.array([1, -0.1]), 1)[0],
            "rate of euler_multinomial is negative",
        ),
        (lambda x: smc.gillespie(x, lambda n: [-2.0], [1], 1), "rate of gillespie is negative"),
        (lambda x: smc.gillespie(x, lambda n: [-2.0 * n], [1], 1), "rate of gillespie is negative"),
        (lambda x: smc.gillespie(x, lambda n: [n, n], [1], 1), "2 rates.*1 reactions"),
        (lambda x: smc.gillespie(x, lambda n: [n], [[1, 1]], 1), r"row of shape \(2,\)"),
        (lambda x: smc.gillespie(x, lambda n: [pm.Poisson.dist(n)], [1], 1), "Draw before"),
        (lambda x: smc.gillespie({"a": x}, lambda s: [1], [{"b": 1}], 1), r"keys among \['a'\]"),
        (lambda x: smc.ode(lambda s: {"b": 1}, {"a": x}, 1), r"keys among \['a'\]"),
    ],
)
def test_a_mistaken_process_is_refused_when_the_model_is_built(transition, message):
    with pytest.raises(ValueError, match=message):
        model_of(**random_walk(initial=3, transition=transition), observed=[3.0])


GENERATOR, MEANS = np.array([[-0.9, 0.6, 0.3], [0.2, -0.2, 0], [0, 1.5, -1.5]]), np.array([1.0, 2.5, 4])


@pytest.mark.parametrize("scale", [0, 1e-3, 1, 300])
def test_a_compiled_matrix_exponential_is_scipys(scale):
    for matrix in (scale * GENERATOR, scale * np.array([[0, 1, 0], [-1, 0, 0.1], [0, 0, -0.5]])):
        found = compiled(pt.linalg.expm, matrix).reshape(3, 3)
        np.testing.assert_allclose(found, linalg.expm(matrix), atol=1e-11)


def test_a_hidden_chain_runs_in_continuous_time():
    with pm.Model() as model:
        speed = pm.Flat("speed")
        smc.HiddenMarkov(
            "y",
            lambda dt: pt.linalg.expm(speed * GENERATOR * dt),
            lambda k: pm.Poisson.dist(pt.constant(MEANS)[k]),
            times=TIMES,
            t0=0,
            observed=Y,
        )
    stationary = linalg.expm(1e3 * GENERATOR)[0]
    expected = chain_by_hand(0.8 * GENERATOR, stationary, stats.poisson.pmf(Y[:, None], MEANS))[0]
    assert exact(model, speed=0.8) == pytest.approx(expected)
    assert data_logp(model, speed=0.8) == pytest.approx(expected)
    assert_unbiased(estimates(model, {"speed": 0.8}, filter="bootstrap"), expected)


def test_a_matrix_state_keeps_its_axes():
    start = np.arange(6.0).reshape(2, 3)
    model = model_of(
        initial=start,
        transition=lambda x: pm.Normal.dist(x[::-1], 1e-9),
        observation=lambda x: pm.Normal.dist(x.sum(axis=1), 1),
        observed=np.ones((3, 2)),
    )
    means = smc.filter_states({}, model=model, **QUIET)["filtered_mean"]
    np.testing.assert_allclose(means, [start[::-1], start, start[::-1]], atol=1e-6)
