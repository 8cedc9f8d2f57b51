"""The series, the parameters to judge and the reference posterior means. Needs only NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.harness.process import CHECKOUT, Unavailable

RICKER_START = math.log(7)
STUDENT_DEGREES = 4
BINOMIAL_TRIALS = 20
DISPERSION = 30
SCHOOL_SIZE = 763
SCHOOL_SUBSTEPS = 12
BED_LEAVING_RATE = 512 / 1540
BACKGROUND_CASES = 1e-6


class Estimate(NamedTuple):
    mean: float
    error: float


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    load: Callable[[], np.ndarray]
    parameters: tuple[str, ...]
    reference: dict[str, Estimate] = field(default_factory=dict)


def _quoted(mean: str, error: float = 0.0) -> Estimate:
    """A printed mean, with the error of rounding to its last digit added to its Monte Carlo error."""
    last_digit = 10.0 ** -len(mean.partition(".")[2])
    return Estimate(float(mean), math.hypot(error, last_digit / math.sqrt(12)))


def shared_column(file: str, column: str, dtype: type = float) -> np.ndarray:
    """Series whose licences keep them out of the repository."""
    path = CHECKOUT.parent / "shared" / file
    if not path.exists():
        raise Unavailable(f"{path.name} is absent")
    return np.genfromtxt(path, delimiter=",", names=True)[column].astype(dtype)


def _path(mean: Callable[[float], float], start: float, shocks: np.ndarray) -> np.ndarray:
    states, state = np.empty_like(shocks), start
    for t, shock in enumerate(shocks):
        states[t] = state = mean(state) + shock
    return states


def _linear_gaussian(seed: int, length: int, sigma_e: float) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return _path(lambda x: 0.75 * x, 0.0, rng.standard_normal(length)) + rng.normal(0, sigma_e, length)


def _ricker() -> np.ndarray:
    rng = np.random.default_rng(3)
    # The map is chaotic, so the series depends on each last bit. NumPy's exp differs between processors.
    sizes, size = [], 7.0
    for shock in 0.3 * rng.standard_normal(100):
        size = math.exp(3.8) * size * math.exp(shock - size)
        sizes.append(size)
    return rng.poisson(10 * np.array(sizes))


def _student() -> np.ndarray:
    rng = np.random.default_rng(8)
    return rng.normal(_path(lambda x: 0.8 * x, 0.0, 0.5 * rng.standard_t(STUDENT_DEGREES, 200)), 0.8)


def _binomial() -> np.ndarray:
    rng = np.random.default_rng(5)
    log_odds = -1 + _path(lambda x: 0.9 * x, 0.0, rng.normal(0, 0.3, 300))
    return rng.binomial(BINOMIAL_TRIALS, 1 / (1 + np.exp(-log_odds)))


def _laplace() -> np.ndarray:
    rng = np.random.default_rng(9)
    means = np.exp(3 + _path(lambda x: 0.85 * x, 0.0, rng.laplace(0, 0.25, 200)))
    return rng.negative_binomial(DISPERSION, DISPERSION / (DISPERSION + means))


def _logistic() -> np.ndarray:
    rng = np.random.default_rng(10)
    return rng.poisson(np.exp(1.5 + _path(lambda x: 0.9 * x, 0.0, rng.logistic(0, 0.12, 300))))


def _volatility(length: int) -> np.ndarray:
    rng = np.random.default_rng(6)
    log_variance = -1 + _path(lambda x: 0.95 * x, 0.0, rng.normal(0, 0.25, length))
    return rng.normal(0, np.exp(log_variance / 2))


def polio_design(length: int) -> np.ndarray:
    """Level, trend, and yearly and half-yearly waves."""
    month = np.arange(1, length + 1)
    waves = [wave(2 * np.pi * month / period) for period in (12, 6) for wave in (np.cos, np.sin)]
    return np.column_stack([np.ones(length), month / 1000, *waves])


def regressors(length: int, count: int) -> np.ndarray:
    """A constant, a trend, a step, monthly dummies, and noise in the columns that are left."""
    month, noise = np.arange(length), np.random.default_rng(11).standard_normal((length, count - 14))
    dummies = month[:, None] % 12 == np.arange(1, 12)
    return np.column_stack([np.ones(length), month / length - 0.5, month > 0.85 * length, dummies, noise])


def _counts_by_regression(count: int) -> np.ndarray:
    rng = np.random.default_rng(12)
    beta = np.concatenate([[2.2, -0.5, -0.3], rng.normal(0, 0.15, 11), rng.normal(0, 0.02, count - 14)])
    path = _path(lambda x: 0.6 * x, 0.0, rng.normal(0, 0.1, 192))
    return rng.poisson(np.exp(regressors(192, count) @ beta + path))


def _returns_by_regression(count: int) -> np.ndarray:
    return _volatility(750) + regressors(750, count) @ np.random.default_rng(13).normal(0, 0.2, count)


_LGSS = ("phi", "sigma_v", "sigma_e")
_AR1 = ("mu", "phi", "sigma")

# W1 and W1b are exact. W2 and W3 are quoted without errors, so they get those of the 1,500 draws kept.
COMPARED = {
    "w1": Workload(
        "W1: linear Gaussian, T = 250",
        "lgss",
        partial(_linear_gaussian, seed=1, length=250, sigma_e=0.1),
        _LGSS,
        {"phi": _quoted("0.6598"), "sigma_v": _quoted("0.8661"), "sigma_e": _quoted("0.2501")},
    ),
    "w1b": Workload(
        "W1b: linear Gaussian, T = 1,000",
        "lgss",
        partial(_linear_gaussian, seed=2, length=1000, sigma_e=1.0),
        _LGSS,
        {"phi": _quoted("0.6712"), "sigma_v": _quoted("1.1274"), "sigma_e": _quoted("0.9175")},
    ),
    "w2": Workload(
        "W2: volatility, T = 750",
        "volatility",
        partial(shared_column, "peers/data/w2.csv", "y"),
        _AR1,
        {"mu": _quoted("-1.696", 0.0022), "phi": _quoted("0.603", 0.004), "sigma": _quoted("0.473", 0.0034)},
    ),
    "w3": Workload(
        "W3: Ricker counts, T = 100",
        "ricker",
        _ricker,
        ("log_r", "sigma", "log_phi"),
        {
            "log_r": _quoted("3.748", 0.0026),
            "sigma": _quoted("0.379", 0.0018),
            "log_phi": _quoted("2.324", 0.0008),
        },
    ),
    "pound_dollar": Workload(
        "Pound/dollar, T = 945",
        "pound_dollar",
        partial(shared_column, "data/pound_dollar.csv", "y_demeaned"),
        _AR1,
        {"phi": _quoted("0.9781", 0.0004), "sigma": _quoted("0.1569", 0.0012)},
    ),
    "omxs30": Workload(
        "OMXS30, T = 500",
        "omxs30",
        partial(shared_column, "data/omxs30_returns.csv", "y"),
        _AR1,
        {
            "mu": _quoted("-0.125", 0.008),
            "phi": _quoted("0.9696", 0.0007),
            "sigma": _quoted("0.1515", 0.0017),
        },
    ),
    "influenza": Workload(
        "Influenza SIR, T = 14",
        "influenza",
        partial(shared_column, "data/bsflu.csv", "B", int),
        ("beta", "mu_i", "rho"),
    ),
    "polio": Workload(
        "Polio regression, T = 168",
        "polio",
        partial(shared_column, "data/polio.csv", "cases", int),
        ("beta", "phi", "sigma"),
    ),
    "student": Workload("Student-t transition, T = 200", "student", _student, _LGSS),
    "laplace": Workload("Laplace transition, counts, T = 200", "laplace", _laplace, _AR1),
    "logistic": Workload("Logistic transition, counts, T = 300", "logistic", _logistic, _AR1),
    "binomial": Workload("Binomial observation, T = 300", "binomial", _binomial, _AR1),
}

LONG_SERIES = {
    length: Workload(f"T = {length:,}", "volatility", partial(_volatility, length), _AR1)
    for length in (1_000, 10_000, 100_000)
}

MANY_PARAMETERS = {
    f"{model}_{count}": Workload(
        f"{title}, {count} regressors", f"{model}_{count}", partial(load, count), names
    )
    for title, model, count, load, names in (
        ("Counts, T = 192", "counts", 60, _counts_by_regression, ("beta", "phi", "sigma")),
        ("Counts, T = 192", "counts", 200, _counts_by_regression, ("beta", "phi", "sigma")),
        ("Volatility, T = 750", "returns", 50, _returns_by_regression, ("beta", *_AR1)),
    )
}

WORKLOADS = COMPARED | MANY_PARAMETERS
WORKLOADS |= {f"volatility_{length}": workload for length, workload in LONG_SERIES.items()}
