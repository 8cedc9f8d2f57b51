"""Each chain finds the posterior's modes from the default start, and gives them their shares."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special

import pmc_smc as smc
from benchmarks.product.fooling import search as families
from benchmarks.product.fooling.fits import errors
from pmc_smc.mcmc.adaptation.scanning import Scanner
from pmc_smc.mcmc.adaptation.starts import Axes
from tests.mcmc.posteriors import lgss_data, sample


def assert_share(inside, exact):
    """Of one chain's draws, within four standard errors."""
    inside = np.asarray(inside, dtype=float).reshape(1, -1)
    ess = float(az.ess(inside, method="mean"))
    assert ess > 200
    assert abs(inside.mean() - exact) < 4 * np.sqrt(exact * (1 - exact) / ess)


@pytest.mark.parametrize(
    "family",
    [
        families.small_mode,
        families.late_cycle,
        families.aliased_frequency,
        families.switched_labels,
        families.unequal_widths,
        families.flat_priors,
        families.signs_in_a_panel,
    ],
)
def test_one_chain_gives_the_exact_marginals(family):
    model, reference = family(np.random.default_rng(1))
    posterior = sample(model, chains=1).posterior
    for name, exact in reference.items():
        assert float(az.ess(posterior[name])) > 200, name
        assert np.abs(errors(posterior[name].values, *exact)).max() < 4, name


def test_a_weekly_cycle_is_found_under_a_prior_that_reaches_a_year():
    model, reference = families.cycle(np.random.default_rng(0), 1_095, period=7, amplitude=0.5)
    periods = sample(model, chains=1, draws=400).posterior["period"].values
    assert np.abs(periods - 7).max() < 0.1
    assert np.abs(errors(periods, *reference["period"])).max() < 4


def test_a_period_that_a_panel_shares_is_found_though_the_amplitudes_cancel():
    rng, signs = np.random.default_rng(1), np.tile([1, -1], 6)
    y = rng.normal(0.6 * signs[:, None] * np.sin(2 * np.pi * np.arange(1, 101) / 8.6), 0.9)
    with pm.Model() as model:
        period, amplitudes = pm.Uniform("period", 2, 400), pm.Normal("amplitudes", shape=len(signs))
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(0.3 * x, 0.5),
            observation=lambda x, t, series: pm.Normal.dist(
                x + amplitudes[series] * pt.sin(2 * np.pi * t / period), 0.7
            ),
            observed=y,
        )
    assert np.abs(sample(model, chains=3, draws=20).posterior["period"] - 8.6).max() < 0.1


def test_each_chain_gives_a_negative_loading_its_share_wherever_it_starts():
    model, reference = families.sign_of_a_loading(np.random.default_rng(0))
    values, masses = reference["loading"]
    exact = masses[values < 0].sum()
    assert exact == pytest.approx(0.36, abs=0.02)
    for chain in sample(model, initvals=[{"loading": -1.0}, {"loading": 40.0}]).posterior["loading"]:
        assert_share(chain < 0, exact)


def test_a_stronger_cycle_in_the_later_rows_displaces_that_of_the_first():
    times = np.arange(1, 301)
    y = lgss_data(300, 0.5, 0.5) + np.sin(2 * np.pi * times / np.where(times < 90, 23, 5.3))
    with pm.Model() as model:
        period, amplitude, phase = pm.Uniform("period", 2, 400), pm.Normal("amplitude"), pm.Normal("phase")
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(0.5 * x, 0.5),
            observation=lambda x, t: pm.Normal.dist(
                x + amplitude * pt.sin(2 * np.pi * t / period + phase), 0.5
            ),
            observed=y,
        )
    assert np.abs(sample(model, chains=1, draws=100).posterior["period"] - 5.3).max() < 0.1


def test_signs_that_flip_only_together_are_crossed_beside_another_step():
    """The likelihood is the same at both modes, so the shares are those of the priors, which are alike."""
    rng = np.random.default_rng(2)
    y = 2 + np.outer(lgss_data(60, sigma_e=0), [1.0, -0.7, 1.5]) + rng.normal(0, 0.5, (60, 3))
    with pm.Model() as model:
        spread = pm.HalfNormal("spread", 2)
        first, level, others = pm.Normal("first", 0, spread), pm.Flat("level"), pm.Normal("others", shape=2)
        loadings = pt.concatenate([first[None], others])
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(0.7 * x, 1),
            observation=lambda x: pm.Normal.dist(level + loadings * x, 0.5),
            observed=y,
        )
        steps = [smc.PMH([first, level, others]), pm.Slice([spread])]
    assert_share(sample(model, step=steps, chains=1).posterior["first"] < 0, 0.5)


def scan(loglik, rng):
    """Along one axis through 0, under a flat prior. Also gives the points that were added to the first."""
    axes = Axes.through(np.zeros(1), np.ones(1), np.ones(1, bool), lambda points: np.zeros(len(points)))
    scanner = Scanner(lambda points: loglik(points[:, 0]), rng, spare=10_000)
    return scanner.lines(axes, 30, {}), 10_000 - scanner.spare


def test_a_scan_resolves_a_needle_among_many_peaks():
    def loglik(x):
        return 3 * np.cos(40 * x) + 50 * special.sinc(10 * (x - 7.3))

    (line,), _ = scan(loglik, np.random.default_rng(0))
    assert line.peaks[np.argmax(loglik(line.peaks[:, 0])), 0] == pytest.approx(7.3, abs=0.05)


def test_the_noise_of_a_collapsed_filter_sets_off_no_refinement():
    rng = np.random.default_rng(0)
    added = [scan(lambda x: -(x**2) - (x < -2) * rng.lognormal(5, 2, len(x)), rng)[1] for _ in range(20)]
    assert max(added) < 100
