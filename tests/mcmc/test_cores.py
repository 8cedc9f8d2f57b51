"""A chain that shares its particles among threads makes the same draws."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pmc_smc as smc
from pmc_smc.machine.particles import crew
from pmc_smc.mcmc.long_runs import cores
from tests.mcmc.posteriors import sample

COUNTS = [4, 9, 7, 12, 8, 11, 6, 10]


def population(**options):
    with pm.Model() as model:
        rate = pm.HalfNormal("rate", 5)
        smc.StateSpace(
            "y",
            initial=pm.Poisson.dist(10),
            transition=lambda n: pm.Binomial.dist(n, 0.8) + pm.Poisson.dist(rate * pm.LogNormal.dist(0, 0.2)),
            observation=lambda n: pm.Poisson.dist(0.5 * n + 0.1),
            substeps=3,
            observed=COUNTS,
            **{"filter": "bootstrap"} | options,
        )
    return model


@pytest.mark.parametrize(
    "options", [{"n_particles": 2_003, "noise": noise} for noise in ("independent", "lattice", "antithetic")]
)
def test_a_filter_gives_the_same_bits_on_any_number_of_threads(options):
    def estimates(threads):
        with crew.assisted(threads):
            return smc.estimate_loglik({"rate": 3.0}, replicates=20, model=model, random_seed=1, **options)

    model = population()
    alone = estimates(1)
    for threads in (2, 3, 7):
        crew.CREW[crew._ROW :] = 0
        np.testing.assert_array_equal(estimates(threads), alone)
        assert crew.CREW[2 * crew._ROW :].any()  # Slices were offered.
    with crew.assisted(2), ThreadPoolExecutor(2) as pool:  # Two filters contend for one crew.
        for shared in pool.map(estimates, (1, 1)):
            np.testing.assert_array_equal(shared, alone)


@pytest.mark.parametrize(("n_particles", "threads"), [(20_000, {2}), (50, set())])
def test_only_idle_cores_are_used_and_only_where_they_pay(n_particles, threads, monkeypatch):
    def fit(**options):
        step = smc.PMH(proposal_cov=0.1, iterations=2, model=model)
        return sample(model, step=step, chains=1, tune=0, draws=5, **options).posterior

    model, hired, running = population(n_particles=n_particles), set(), threading.active_count()
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.setattr(cores, "assisted", lambda count: hired.add(count) or crew.assisted(count))
    alone = fit(cores=1)
    assert not hired
    xr.testing.assert_equal(fit(cores=2), alone)
    assert hired == threads
    assert threading.active_count() == running
