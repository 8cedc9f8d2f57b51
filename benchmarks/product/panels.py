"""A default fit of a panel, phase by phase, and then its states and a forecast."""

import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc
from benchmarks import panel_cases
from benchmarks.harness.clock import cpu_seconds, timed
from benchmarks.posterior import draws_of

_PATHS, _HORIZON = 10, 5


def _build(n_series: int, form: str) -> pm.Model:
    with pm.Model() as model:
        phi, sigma, level = panel_cases.priors(n_series, form)
        smc.StateSpace(
            "y",
            initial=0.0,
            transition=lambda x: pm.Normal.dist(phi * x, sigma),
            observation=lambda x, series: pm.Poisson.dist(
                pt.exp(x + (level[series] if level.ndim else level))
            ),
            observed=panel_cases.counts(n_series, form),
            dims=("series", "time"),
        )
    return model


def _resident_megabytes(field: str) -> float:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1e3


def fit(n_series: int, form: str, draws: int) -> dict:
    before = _resident_megabytes("VmRSS")
    model, build_seconds = timed(lambda: _build(n_series, form))
    options, ticks = {"model": model, "random_seed": 1, "progressbar": False}, [cpu_seconds()]
    trace = pm.sample(draws, chains=1, cores=1, callback=lambda **_: ticks.append(cpu_seconds()), **options)
    end, few = cpu_seconds(), trace.isel(draw=slice(_PATHS))
    states = timed(lambda: smc.sample_states(few, **options))[1]
    forecast = timed(lambda: smc.forecast(few, _HORIZON, **options))[1]
    return {
        "draws": draws_of(trace, panel_cases.FORMS[form]),
        "loop_seconds": ticks[-1] - ticks[1],
        "phases": {
            "Build": build_seconds + ticks[1] - ticks[0],
            "Warm-up": ticks[-1 - draws] - ticks[1],
            "100 draws": (ticks[-1] - ticks[-1 - draws]) * 100 / draws,
            "Trace": end - ticks[-1],
            "States": states,
            "Forecast": forecast,
        },
        "megabytes": _resident_megabytes("VmHWM") - before,
    }
