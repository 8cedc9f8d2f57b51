"""Simulation-based calibration.

Draw parameters from the prior and data from the model, then fit. Under a right sampler, the rank of each
true value among its posterior draws is uniform.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr

import pmc_smc as smc
from benchmarks.harness.clock import timed
from benchmarks.product.calibration_cases import CASES, ROWS, Case
from pmc_smc.filters.choice import Choice

DRAWS = 99
_RANKED_ROW = ROWS // 2
_FEW_PARTICLES = {"filter": "bootstrap", "noise": "independent", "n_particles": 4}
_WALK_VARIANCE, _WALK_THINNING = 0.2, 5

type Point = dict[str, np.ndarray]


class ReestimatingPMH(smc.PMH):
    """Monte Carlo within Metropolis, which is wrong: it estimates the current likelihood afresh each time."""

    def step(self, point: Point) -> tuple[Point, list]:
        if choice := Choice.in_seed(point["y_seed"]):
            point = point | {"y_seed": np.asarray(choice.fresh_seeds(self.rng, ()))}
        return super().step(point)


def default_sampler(case: str, data_sets: int, seed: int = 1) -> dict:
    model = CASES[case].model()
    return _calibrate(CASES[case], model, smc.PMH(model=model), 1, data_sets, seed)


def reestimating_sampler(case: str, data_sets: int, seed: int = 1) -> dict:
    model = CASES[case].model(**_FEW_PARTICLES)
    step = ReestimatingPMH(proposal_cov=_WALK_VARIANCE, iterations=1, model=model)
    return _calibrate(CASES[case], model, step, _WALK_THINNING, data_sets, seed)


def _calibrate(case: Case, model: pm.Model, step: smc.PMH, thinning: int, data_sets: int, seed: int) -> dict:
    start, as_posterior = model.initial_point(seed), _posterior_maker(model)

    def ranks_of_one(rng: np.random.Generator) -> dict[str, float]:
        truth, path, y = case.simulate(rng)
        pm.set_data({"data": y}, model=model)
        points = islice(_chain(step, start, DRAWS * thinning, rng), thinning - 1, None, thinning)
        trace = smc.sample_states(as_posterior(list(points)), model=model, random_seed=rng, progressbar=False)
        firsts = {name: trace.posterior[name].values.reshape(DRAWS, -1)[:, 0] for name in truth}
        ranks = {name: _rank(value, firsts[name], rng) for name, value in truth.items()}
        paths = trace.states["y_state"].sel(case.ranked_state).values[0]
        return ranks | {"state": _rank(path[_RANKED_ROW], paths[:, _RANKED_ROW], rng)}

    rows, seconds = timed(lambda: [ranks_of_one(rng) for rng in np.random.default_rng(seed).spawn(data_sets)])
    ranks = {name: [row[name] for row in rows] for name in rows[0]}
    return {"ranks": ranks, "draws": DRAWS, "rows": ROWS, "seconds": seconds}


def _chain(step: smc.PMH, point: Point, draws: int, rng: np.random.Generator) -> Iterator[Point]:
    """The loop of `pm.sample`, whose graph work would cost more than one of these fits."""
    step.setup_chain(rng, step.default_tune_steps, draws)
    for _ in range(step.default_tune_steps):
        point, _ = step.step(point)
    step.stop_tuning()
    for _ in range(draws):
        point, _ = step.step(point)
        yield point


def _posterior_maker(model: pm.Model) -> Callable[[list[Point]], xr.Dataset]:
    """Turns a chain's unconstrained points into draws on the natural scale."""
    columns, natural = {}, {}
    for rv in model.free_RVs:
        column = columns[model.rvs_to_values[rv].name] = pt.tensor(shape=(None,) * (1 + rv.ndim))
        transform = model.rvs_to_transforms[rv]
        natural[rv.name] = transform.backward(column, *rv.owner.inputs) if transform else column
    constrain = pytensor.function(list(columns.values()), list(natural.values()), mode="FAST_COMPILE")

    def as_posterior(points: list[Point]) -> xr.Dataset:
        values = constrain(*(np.array([point[name] for point in points]) for name in columns))
        return xr.Dataset(
            {
                name: (("chain", "draw", f"{name}_dim_0")[: 1 + draws.ndim], draws[None])
                for name, draws in zip(natural, values, strict=True)
            }
        )

    return as_posterior


def _rank(truth: float, draws: np.ndarray, rng: np.random.Generator) -> float:
    """On (0, 1). The jitter breaks ties, and makes a uniform rank a continuous uniform."""
    return float((np.sum(draws < truth) + rng.random() * (1 + np.sum(draws == truth))) / (draws.size + 1))
