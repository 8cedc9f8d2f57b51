import math

import numba
import numpy as np
import pytest
from scipy import stats

from pmc_smc.machine.jit import native
from pmc_smc.machine.simd.counts import INVERSION_LIMIT, smooth_count
from pmc_smc.machine.simd.routine import FRAME_LENGTH, Loop, Routine, compile_routines, run_routine
from pmc_smc.machine.variates import gamma, log_gamma
from pmc_smc.symbolic.evaluation import evaluate
from pmc_smc.symbolic.expr import Expr, Source, as_expr, leaf

UNIFORMS = (np.random.default_rng(1).integers(2**52, size=400_000) + 0.5) / 2**52
EXTREMES = np.array([2.0**-53, 0.5, 1 - 2.0**-53])
BELOW_LIMIT = INVERSION_LIMIT - 0.01
FALSE_ALARM = 1e-4
poisson, binomial = "draw_poisson", "draw_binomial"


@numba.njit
def apply(sampler, uniforms, parameters):
    draws = np.empty_like(uniforms)
    for i in range(uniforms.size):
        draws[i] = sampler(uniforms[i], *parameters)
    return draws


def draw(sampler, *parameters, uniforms=UNIFORMS):
    if sampler in (poisson, binomial):
        return draw_in_lanes(sampler, parameters, uniforms)
    compiled = native(sampler, f"f8(f8{',f8' * len(parameters)})")
    return apply(compiled.ctypes, uniforms, tuple(map(float, parameters)))


def draw_in_lanes(op, parameters, uniforms):
    values, parameters = np.append(uniforms, np.full(8, 0.5)), np.array(parameters, dtype=float)
    u, arguments = leaf(Source.UNIFORM, 0), (leaf(Source.PARAMETER, i) for i in range(len(parameters)))
    address = compile_routines({"draw": Routine(Loop.PARTICLES, {u: Expr(op, (u, *arguments))})})["draw"]
    frame = np.ones(FRAME_LENGTH, np.int64)
    frame[2 * Source.PARAMETER], frame[2 * Source.UNIFORM] = parameters.ctypes.data, values.ctypes.data
    run_routine(address, frame.ctypes.data, 0, len(uniforms))
    return values[:-8]


def draw_poisson(rate, uniforms=UNIFORMS):
    return draw(poisson, rate, uniforms=uniforms)


def draw_binomial(n, p, uniforms=UNIFORMS):
    return draw(binomial, n, p, uniforms=uniforms)


def assert_fits(draws, edges, cdf):
    """A chi-squared test on the bins that end at `edges`."""
    counts = np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1)
    expected = len(draws) * np.diff(cdf(edges), prepend=0, append=1)
    assert stats.chisquare(counts, expected).pvalue > FALSE_ALARM


def assert_counts_fit(draws, law):
    assert np.array_equal(draws, np.floor(draws))
    edges = np.unique(np.floor(law.mean() + law.std() * np.linspace(-3.7, 3.7, 75)))
    # Beyond this variance the normal limit is off by under 1e-6, and scipy's series are slow.
    limit = stats.norm(law.mean() - 0.5, law.std())
    assert_fits(draws, edges, limit.cdf if law.var() > 1e11 else law.cdf)


@pytest.mark.parametrize("rate", [1e-3, 0.7, 4, BELOW_LIMIT, INVERSION_LIMIT, 25, 400.5, 1e5])
def test_poisson_is_the_quantile_function(rate):
    uniforms = UNIFORMS[:5000]
    assert np.array_equal(draw_poisson(rate, uniforms), stats.poisson.ppf(uniforms, rate))


@pytest.mark.parametrize(
    "n, p",
    [(1, 0.5), (3, 0.3), (4, 0.5), (5, 0.5), (40, 0.7), (763, 0.002), (763, 0.05), (127, 0.5), (1e15, 1e-14)],
)
def test_binomial_is_the_quantile_function(n, p):
    cdf = np.cumsum(stats.binom.pmf(np.arange(200), n, p))
    assert np.array_equal(draw_binomial(n, p), np.searchsorted(cdf, UNIFORMS))


@pytest.mark.parametrize("rate", [20, 100.7, 1234.5, 1e6, 1e12, 1e15])
def test_large_poisson(rate):
    assert_counts_fit(draw_poisson(rate), stats.poisson(rate))


@pytest.mark.parametrize(
    "n, p",
    [
        (200, 0.5),
        (763, 0.085),
        (763, 0.135),
        (763, 0.5),
        (763, 0.8),
        (300, 0.9),
        (1e6, 0.3),
        (1e15, 1e-13),
        (1e15, 0.4),
    ],
)
def test_large_binomial(n, p):
    assert_counts_fit(draw_binomial(n, p), stats.binom(n, p))


@pytest.mark.parametrize("p", [0, 0.01, 0.1, 0.25, 0.4, 0.5])
def test_the_expansion_is_within_its_bound_at_every_step_of_the_distribution(p):
    for least in INVERSION_LIMIT * np.array([1, 1.3, 2, 5, 20, 100]):
        law = stats.binom(np.ceil(least / p), p) if p else stats.poisson(least)
        counts = np.arange(max(law.ppf(1e-15), 0) + 1, law.isf(1e-15))
        below, above = stats.norm.ppf(law.cdf(counts - 1)), stats.norm.isf(law.sf(counts - 1))
        normals = np.where(counts < least, below, above)
        expansion = smooth_count(leaf(Source.NORMAL, 0), as_expr(p), as_expr(law.mean()))
        excess, bound = evaluate(expansion, lambda *_, normals=normals: normals)
        assert np.all((abs(law.mean() + excess - counts) < bound) | (bound > 0.5))


def test_huge_counts_keep_their_last_digits():
    digits = draw_poisson(1e15) % 16
    assert_fits(digits, np.arange(15), stats.randint(0, 16).cdf)


@pytest.mark.parametrize("rate", [INVERSION_LIMIT, 13.2, 24, 300])
def test_the_far_tails_of_a_large_count_are_its_quantiles(rate):
    uniforms = stats.norm.cdf(np.linspace(-8, 6, 2000))
    assert np.array_equal(draw_poisson(rate, uniforms), stats.poisson.ppf(uniforms, rate))


@pytest.mark.parametrize("rate", [1e-9, 0.3, 7, BELOW_LIMIT])
def test_extreme_uniforms_stay_in_the_tails(rate):
    draws = draw(poisson, rate, uniforms=EXTREMES)
    assert draws[0] == stats.poisson.ppf(EXTREMES[0], rate)
    assert stats.poisson.isf(2e-12, rate) <= draws[2] <= stats.poisson.isf(5e-13, rate)


@pytest.mark.parametrize("n", range(1, 10))
def test_binomial_never_exceeds_its_trials(n):
    assert draw(binomial, n, 0.3, uniforms=EXTREMES)[2] == n


@pytest.mark.parametrize("shape", [0.05, 0.5, 0.999, 1, 1.001, 2.5, 40, 1e6, 1e15])
def test_gamma(shape):
    law = stats.gamma(shape) if shape < 1e12 else stats.norm(shape, math.sqrt(shape))
    draws = draw(gamma, shape)
    assert_fits(draws, law.ppf(stats.norm.cdf(np.linspace(-3.7, 3.7, 75))), law.cdf)
    np.testing.assert_allclose(draw(log_gamma, shape), np.log(draws), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("shape", [1e-3, 1e-8])
def test_log_gamma_survives_tiny_shapes(shape):
    law = stats.loggamma(shape)
    assert_fits(draw(log_gamma, shape), np.log(np.linspace(0.01, 0.99, 50)) / shape, law.cdf)


@pytest.mark.parametrize(
    "sampler, parameters, expected",
    [
        (poisson, (0,), 0),
        (binomial, (0, 0.3), 0),
        (binomial, (0, math.nan), 0),
        (binomial, (1e15, 0), 0),
        (binomial, (7, 1), 7),
        (gamma, (0,), 0),
        (gamma, (-0.0,), 0),
        (log_gamma, (0,), -math.inf),
    ],
)
def test_degenerate_parameters(sampler, parameters, expected):
    assert np.all(draw(sampler, *parameters, uniforms=EXTREMES) == expected)


@pytest.mark.parametrize("bad", [math.nan, -1, math.inf, -math.inf])
def test_invalid_parameters_give_nan(bad):
    calls = [(poisson, bad), (binomial, bad, 0.1), (binomial, 1, bad), (binomial, 2.5, 0.1)]
    for call in [*calls, (gamma, bad), (log_gamma, bad), (binomial, 9, 1.1)]:
        assert np.isnan(draw(*call, uniforms=EXTREMES)).all()


def test_the_largest_floats_end():
    huge = np.finfo(float).max / 2
    for call in [(poisson, huge), (binomial, huge, 0.5), (gamma, huge)]:
        expected = huge / 2 if call[0] is binomial else huge
        np.testing.assert_allclose(draw(*call, uniforms=UNIFORMS[:1000]), expected)
