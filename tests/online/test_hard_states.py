"""Series on which a filter is quiet and too low. SMC2 gets the evidence right, or names the rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pmc_smc as smc
from tests import oracles
from tests.online.grids import Exact, learner, midpoints


@dataclass(frozen=True)
class Case:
    """A model of one parameter, uniform on `support`. The last four fields are for `oracles.quadrature`."""

    y: np.ndarray
    support: tuple[float, float]
    functions: Callable
    grid: np.ndarray
    start: object
    move: Callable
    density: Callable

    def model(self, fixed=None):
        with pm.Model() as model:
            smc.StateSpace("y", **self.functions(fixed or pm.Uniform("p", *self.support)), observed=self.y)
        return model

    def logliks(self, p):
        move, density = lambda new, old: self.move(new, old, p), lambda y, x, _: self.density(y, x)
        return oracles.quadrature(self.y, self.grid, self.start, move, density).increments.cumsum()


def walk(new, old, sd):
    return np.exp(-0.5 * ((new - old) / sd) ** 2) / (sd * np.sqrt(2 * np.pi))


CASES = {
    "censored": Case(
        np.r_[np.tile([0.8, 1.9], 6), 0.7, np.zeros(12), 0.6],
        (0.3, 1.2),
        lambda p: {
            "initial": 1.0,
            "transition": lambda x: pm.Normal.dist(x, p),
            "observation": lambda x: pm.Censored.dist(pm.Normal.dist(x, 0.05), lower=0, upper=None),
        },
        np.arange(-11, 3, 0.04),
        1.0,
        walk,
        lambda y, x: stats.norm.pdf(y, x, 0.05) if y else stats.norm.cdf(0, x, 0.05),
    ),
    "zeros_from_a_vague_start": Case(
        np.r_[0, 2, 1, np.zeros(30)],
        (0.5, 4.0),
        lambda p: {
            "initial": pm.Normal.dist(0, 1000),
            "transition": lambda x: pm.Normal.dist(x, p),
            "observation": lambda x: pm.Poisson.dist(pt.exp(x)),
        },
        np.arange(-110, 25, 0.3),
        stats.norm(0, 1000).pdf,
        walk,
        lambda y, x: np.exp(y * x - np.exp(x) - special.gammaln(y + 1)),
    ),
    "late_take_off": Case(
        np.r_[np.zeros(20), 1, 2, 4, 7, 12, 22, 35],
        (0.5, 2.5),
        lambda p: {
            "initial": 1,
            "transition": lambda x: pm.Poisson.dist(p * x),
            "observation": lambda x: pm.Poisson.dist(0.3 * x + 0.05),
        },
        np.arange(220),
        1,
        lambda new, old, p: stats.poisson.pmf(new, p * old),
        lambda y, x: stats.poisson.pmf(y, 0.3 * x + 0.05),
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_evidence_and_the_posterior_are_right(case):
    values, _ = midpoints(*case.support, 25)
    exact = Exact(np.transpose([case.logliks(p) for p in values]) - np.log(len(values)), {"p": values})
    exact.check(learner(case.model(), draws=256), [len(case.y) // 2, len(case.y)])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_evidence_is_right_with_no_free_variables(case):
    fixed = 0.3 if case is CASES["censored"] else np.mean(case.support)  # Too small a step for the data.
    fitted = learner(case.model(fixed))
    assert abs(fitted.log_evidence - case.logliks(fixed)[-1]) < 4 * fitted.log_evidence_error < 2


def test_a_checkpoint_whose_particles_had_all_died_out_follows_the_take_off(tmp_path):
    """As one that an earlier release wrote, with the bootstrap filter."""
    case = CASES["late_take_off"]
    with pm.Model() as before:
        smc.StateSpace(
            "y", **case.functions(pm.Uniform("p", 0.5, 2.5)), observed=case.y[:20], filter="bootstrap"
        )
    learner(before, draws=256).save(tmp_path / "learner.nc")
    resumed = smc.SMC2.load(tmp_path / "learner.nc", case.model(), progressbar=False).update(case.y[20:])
    assert abs(resumed.log_evidence + 40.50) < 4 * resumed.log_evidence_error < 0.5


def test_a_named_filter_that_has_died_out_gets_more_particles_or_stops():
    case = CASES["late_take_off"]

    def fitted(y):
        with pm.Model() as model:
            smc.StateSpace("y", **case.functions(pm.Uniform("p", 0.5, 2.5)), observed=y, filter="bootstrap")
        return learner(model, draws=256)

    with pytest.raises(ValueError, match=r"up to row 23 .* bootstrap filter misses"):
        fitted(case.y)
    short, (values, _) = replace(case, y=case.y[14:]), midpoints(*case.support, 25)
    exact = Exact(np.transpose([short.logliks(p) for p in values]) - np.log(len(values)), {"p": values})
    exact.check(fitted(short.y), [len(short.y)])


WAVE = np.sin(np.arange(15.0))


@pytest.mark.parametrize("is_free", [True, False])
@pytest.mark.parametrize(
    ("start", "transition", "name"),
    [
        (0, lambda x: x + 20 * pm.Poisson.dist(1e-9), "auto"),
        (0.0, lambda x: pm.Normal.dist(x / 2), "bootstrap"),
    ],
)
def test_a_row_that_no_filter_reaches_is_named(start, transition, name, is_free):
    with pm.Model() as model:
        sd = pm.Uniform("sd", 0.5, 0.8) if is_free else 0.7
        functions = {"transition": transition, "observation": lambda x: pm.Normal.dist(x, sd)}
        smc.StateSpace("y", initial=start, **functions, observed=WAVE, filter=name)
    fitted = learner(model, draws=64)
    with pytest.raises(ValueError, match=r"the data (at|up to) row 15 \(t = 16"):
        fitted.update(20.0)
    assert fitted.update(np.nan).n_observations == 16


def test_a_surprise_is_found_however_the_rows_are_batched():
    case = CASES["late_take_off"]
    y = np.append(case.y[:23], 45)
    with pm.Model() as model:
        smc.StateSpace("y", **case.functions(1.5), observed=y[:1])
    whole, by_row = learner(model).update(y[1:]), learner(model)
    for value in y[1:]:
        by_row.update(value)
    assert whole.history["sweeps"][-1] and whole.history.identical(by_row.history)
