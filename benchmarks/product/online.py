"""`SMC2`: its speed on W2, and how well it knows its error."""

import pickle
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.signal import lfilter
from statsmodels.datasets import nile

import pmc_smc as smc
from benchmarks.harness.clock import seconds_per_call, timed
from benchmarks.product.models import build
from benchmarks.workloads import WORKLOADS
from pmc_smc.filters.estimator import Estimator
from pmc_smc.online.workers import Workers
from pmc_smc.variables.terms import find_terms


def _started(y: np.ndarray, **options) -> smc.SMC2:
    """A learner that has taken in one row, and so has compiled."""
    return smc.SMC2(build("volatility", y[:1]), progressbar=False, **{"random_seed": 0} | options)


def _noisy_ar1(phi: float, length: int, rng: np.random.Generator) -> np.ndarray:
    return lfilter([1], [1, -phi], rng.normal(size=length)) + 0.5 * rng.normal(size=length)


def _hierarchy(length: int, filter: str, is_centred: bool = False) -> pm.Model:
    """Fourteen series, each with its own persistence: sixteen parameters."""
    rng = np.random.default_rng(0)
    y = np.array([_noisy_ar1(phi, length, rng) for phi in np.tanh(rng.normal(0.7, 0.3, 14))])
    with pm.Model() as model:
        mean, sd = pm.Normal("mean"), pm.HalfNormal("sd", 0.5)
        effects = pm.Normal("z", mean, sd, shape=14) if is_centred else mean + sd * pm.Normal("z", shape=14)
        smc.LGSS("y", pt.tanh(effects), 1.0, 0.5, observed=y, shape=y.shape, filter=filter)
    return model


def hierarchy(length: int, draws: int, filter: str) -> dict:
    options = {"cores": 1, "random_seed": 0, "progressbar": False}
    smc.SMC2(_hierarchy(2, filter), draws=64, **options)
    model = _hierarchy(length, filter)
    learner, seconds = timed(lambda: smc.SMC2(model, draws=draws, **options))
    sweeps = learner.history["sweeps"].values
    return {
        "rows": length,
        "seconds": seconds,
        "renewals": int(np.count_nonzero(sweeps)),
        "sweeps": int(sweeps.sum()),
    }


def stream(method: str, filter: str, stops: list[int], draws: int) -> dict:
    """The time so far, the size of a checkpoint and the posterior, at each of the `stops`."""
    y = _noisy_ar1(0.8, 100_000, np.random.default_rng(0))
    with pm.Model() as model:
        sigma_v, sigma_e = (pt.sqrt(pm.InverseGamma(name, 2, 1)) for name in ("q", "r"))
        smc.LGSS("y", pm.Normal("phi"), sigma_v, sigma_e, observed=y[:1], filter=filter)
    learner = smc.SMC2(model, method=method, draws=draws, cores=1, random_seed=0, progressbar=False)
    seconds, records = 0.0, []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for stop in stops:
            seconds += timed(lambda stop=stop: learner.update(y[learner.n_observations : stop]))[1]
            learner.save(path := Path(folder, "learner.nc"))
            posterior = learner.idata.posterior.to_dataset().to_dataarray()
            records.append(
                {
                    "rows": stop,
                    "seconds": seconds,
                    "bytes": path.stat().st_size,
                    "means": posterior.mean(["chain", "draw"]).values.tolist(),
                    "sds": posterior.std(["chain", "draw"]).values.tolist(),
                    "warned": any("lost the posterior" in str(each.message) for each in caught),
                }
            )
    return {"stops": records}


def evidence(length: int, draws: int, runs: int) -> dict:
    y = WORKLOADS["w2"].load()[:length]
    model = build("volatility", y)

    def run(seed: int) -> smc.SMC2:
        return smc.SMC2(model, draws=draws, random_seed=seed, cores=1, progressbar=False)

    run(runs)
    learners, seconds = timed(lambda: [run(seed) for seed in range(runs)])
    return {
        "estimates": [learner.log_evidence for learner in learners],
        "claimed": np.sqrt(np.mean([learner.log_evidence_error**2 for learner in learners])),
        "seconds": seconds / runs,
        "draws": draws,
    }


def error(model: str, data: str, length: int, draws: int, seeds: int) -> dict:
    """The spread of the log evidence between seeds, and the claimed error, as root mean squares over rows."""
    if model == "hierarchy":
        built = _hierarchy(length, "exact", is_centred=data == "centred")
    else:
        y = nile.load().data["volume"].to_numpy() if data == "nile" else WORKLOADS[data].load()
        built = build(model, y[:length])
    histories = [
        smc.SMC2(built, draws=draws, random_seed=seed, cores=1, progressbar=False).history
        for seed in range(seeds)
    ]
    estimates, errors = (
        np.array([history[name] for history in histories]) for name in ("log_evidence", "log_evidence_error")
    )
    squares = ((estimates - estimates.mean(axis=0)) ** 2).mean(axis=1) * seeds / (seeds - 1)
    return {
        "rows": estimates.shape[1],
        "seeds": seeds,
        "true": np.sqrt(squares.mean()),
        "true_error": squares.std(ddof=1) / np.sqrt(4 * seeds * squares.mean()),
        "claimed": np.sqrt(np.mean(errors**2)),
    }


def update(length: int, draws: int) -> dict:
    """One row against the bare filter loop on as many particles, and what a cluster would carry."""
    y, batches, run = WORKLOADS["w2"].load()[:length], {}, Workers.run
    # The fewer the particles, the more the rest of an update shows.
    learner = _started(y, draws=draws, cores=1, max_particles=32)

    def keep_last_batch(workers, batch):
        if len(batch.parameters) >= draws:  # Not a probe of the noise.
            batches["sweep" if batch.filters is None else "row"] = batch
        return run(workers, batch)

    Workers.run = keep_last_batch
    seconds = np.array([timed(lambda value=value: learner.update(value))[1] for value in y[1:]])
    history, (term,) = learner.history, find_terms(build("volatility", y))
    calm = (history["sweeps"] == 0) & (history["n_particles"] == learner.n_particles)
    inputs = term.inputs_at({name: mean.values[-1] for name, mean in history["mean"].items()})
    bare = Estimator(term.spec, term.observed, inputs.times).filter(term.spec.methods()[0], inputs)
    bare.set_particles(learner.n_particles)
    return {
        "seconds": np.median(seconds[calm.values[1:]]),
        "bare_seconds": seconds_per_call(lambda: bare.run(0), 0.3) * draws / length,
        "draws": draws,
        "n_particles": learner.n_particles,
        "traffic": {
            name: {
                "rows": int(batch.steps[-1] - max(batch.steps[0], 1)),
                "bytes": len(pickle.dumps((batch, batch.run()))),
                "seconds": timed(batch.run)[1],
            }
            for name, batch in batches.items()
        },
    }


def threads(length: int, draws: int) -> dict:
    y = WORKLOADS["w2"].load()[:length]

    def wall_seconds(cores: int) -> float:
        learner = _started(y, draws=draws, cores=cores)
        return timed(lambda: learner.update(y[1:]), time.perf_counter)[1]

    return {"one": wall_seconds(1), "two": wall_seconds(2)}
