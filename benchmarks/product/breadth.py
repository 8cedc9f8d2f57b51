"""Every public call at two sizes, and how long each leaves Ctrl-C unanswered on a very large input."""

import ctypes
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pmc_smc as smc
from benchmarks.harness.clock import timed
from benchmarks.product import breadth_cases as cases
from benchmarks.product.breadth_cases import Case

matplotlib.use("agg")

type Call = Callable[[], object]


def _drawn(plot: Callable, *args, **kwargs) -> None:
    plot(*args, **kwargs)
    plt.gcf().canvas.draw()
    plt.close("all")


def _nuts(case: Case, draws: int = 50) -> Call:
    return partial(pm.sample, draws, tune=draws, chains=1, compute_convergence_checks=False, **case.quietly)


def _stream(case: Case, method: str) -> None:
    smc.SMC2(method=method, draws=256, cores=1, **case.quietly).idata  # noqa: B018


# Each prepares what its call needs, off the clock, and gives the call.
CALLS: dict[str, Callable[[Case], Call]] = {
    "build": lambda c: partial(c.build, c.rows),
    "exact_model": lambda c: partial(smc.exact_model, c.model),
    "pm.sample": _nuts,
    "pm.sample_prior_predictive": lambda c: partial(pm.sample_prior_predictive, 5 * c.draws, **c.options),
    "pm.sample_posterior_predictive": lambda c: partial(pm.sample_posterior_predictive, c.trace, **c.quietly),
    "estimate_loglik": lambda c: partial(smc.estimate_loglik, c.point, **c.options),
    "filter_states, point": lambda c: partial(smc.filter_states, c.point, **c.quietly),
    "filter_states, trace": lambda c: partial(smc.filter_states, c.trace, draws=5, **c.quietly),
    "sample_states": lambda c: partial(smc.sample_states, c.trace, **c.quietly),
    "sample_states, no seed": lambda c: partial(
        smc.sample_states, c.seedless.isel(draw=slice(5)), **c.quietly
    ),
    "forecast": lambda c: c.forecast,
    "forecast, point": lambda c: partial(smc.forecast, c.point, c.rows // 10, draws=c.draws, **c.quietly),
    "forecast, counterfactual": lambda c: c.counterfactual,
    "simulate": lambda c: partial(smc.simulate, c.trace, **c.quietly),
    "simulate, prior": lambda c: partial(smc.simulate, draws=c.draws, **c.quietly),
    "most_likely_states": lambda c: partial(smc.most_likely_states, c.point, model=c.model),
    "compare": lambda c: partial(
        smc.compare, {"a": (c.trace, c.model), "b": (c.point, c.model)}, draws=5, progressbar=False
    ),
    "maximize": lambda c: partial(smc.maximize, starts=2, **c.quietly),
    "profile": lambda c: partial(smc.profile, *c.profiled, starts=2, **c.quietly),
    "resume": lambda c: partial(smc.resume, c.sampled, c.draws // 10, cores=1, **c.quietly),
    "SMC2, variational": lambda c: partial(_stream, c, "variational"),
    "SMC2, particle learning": lambda c: partial(_stream, c, "particle-learning"),
    "predictive_scores": lambda c: partial(smc.predictive_scores, c.trace, draws=5, **c.quietly),
    "diagnose": lambda c: partial(smc.diagnose, c.trace, draws=4, **c.quietly),
    "compare_posteriors": lambda c: partial(smc.compare_posteriors, c.trace, c.seedless),
    "plot_states": lambda c: partial(_drawn, smc.plot_states, c.smoothed),
    "plot_residuals": lambda c: partial(_drawn, smc.plot_residuals, c.filtered),
    "plot_filter": lambda c: partial(_drawn, smc.plot_filter, c.filtered),
    "plot_forecast": lambda c: partial(_drawn, smc.plot_forecast, c.predicted),
    "plot_comparison": lambda c: partial(_drawn, smc.plot_comparison, c.trace, c.seedless),
    "plot_particles": lambda c: partial(_drawn, smc.plot_particles, c.point, replicates=2, **c.quietly),
}


def growth(calls: dict[str, list[str]], rows: int) -> dict:
    """`calls` names those to time on each model, at `rows` and at ten times as many."""
    results = []
    for model, names in calls.items():
        small, large = (Case(getattr(cases, model), size) for size in (rows, 10 * rows))
        for name in names:
            runs = [_cost(CALLS[name](case)) for case in (small, small, large)]
            seconds, megabytes = zip(*runs, strict=True)
            results.append({"model": model, "call": name, "seconds": seconds, "megabytes": megabytes[1:]})
    return {"rows": rows, "calls": results}


def _cost(call: Call) -> tuple[float, float]:
    """CPU seconds, and the megabytes by which the resident memory rose at its peak."""

    def peak() -> float:
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    ctypes.CDLL(None).malloc_trim(0)  # Or the call would reuse, unseen, what earlier ones freed.
    Path("/proc/self/clear_refs").write_text("5")
    before, (_, seconds) = peak(), timed(call)
    return seconds, peak() - before


def _long_calls(scale: float) -> dict[str, Callable[[], Call]]:
    """By what is large about them. Each would take far longer than it is given."""

    @cache
    def case(model: str, rows: float, draws: int = cases.DRAWS, **sizes: int) -> Case:
        build = getattr(cases, model)
        return Case(partial(build, **sizes) if sizes else build, int(rows), draws)

    def on(name: str, model: str, rows: int, draws: int = cases.DRAWS, **sizes: int) -> Callable[[], Call]:
        def prepare() -> Call:
            if not sizes and draws == cases.DRAWS:
                CALLS[name](case(model, 20, 10))()  # So that the time is not spent compiling.
            return CALLS[name](case(model, rows * scale, draws, **sizes))

        return prepare

    def with_particles(function: Callable) -> Callable[[], Call]:
        short, count = case("herd", 300), int(2e6 * scale)
        return lambda: partial(function, short.point, n_particles=count, **short.options)

    def gradient() -> Call:
        model = case("track", 20_000 * scale, states=60).model
        function = model.logp_dlogp_function(ravel_inputs=True)
        function.set_extra_values({})
        return lambda: [function(np.zeros(2)) for _ in range(100)]

    long_series = ("estimate_loglik", "filter_states, point", "sample_states", "sample_states, no seed")
    long_series += ("forecast", "predictive_scores", "diagnose", "plot_particles", "forecast, point")
    long_series += ("forecast, counterfactual", "simulate", "compare", "maximize", "profile")
    long_series += ("SMC2, variational",)
    many_draws = ("pm.sample_prior_predictive", "pm.sample_posterior_predictive", "sample_states")
    return {
        "build; a list of 3,000,000 rows": lambda: partial(cases.level, int(3e6 * scale)),
        "estimate_loglik; 2,000,000 particles": with_particles(smc.estimate_loglik),
        "filter_states; 2,000,000 particles": with_particles(smc.filter_states),
        **{f"{name}; 300,000 rows": on(name, "volatility", 300_000) for name in long_series},
        **{f"{name}; 20,000 draws": on(name, "herd", 300, 20_000) for name in many_draws},
        "resume; 20,000 draws": on("resume", "volatility", 300, 200_000),
        "SMC2, particle learning; 300,000 rows": on("SMC2, particle learning", "level", 300_000),
        "most_likely_states; forward, 16 states, 1,000,000 rows": on(
            "most_likely_states", "regimes", 10**6, 8, states=16
        ),
        "estimate_loglik; Kalman, 60 states, 200,000 rows": on(
            "estimate_loglik", "track", 200_000, states=60
        ),
        "sample_states; Kalman, 60 states, 20,000 rows": on("sample_states", "track", 20_000, 2, states=60),
        "the compiled gradient; Kalman, 60 states, 20,000 rows": gradient,
        "sample_states; forward, 16 states, 1,000,000 rows": on(
            "sample_states", "regimes", 10**6, 8, states=16
        ),
    }


def interrupts(scale: float, seconds: float) -> dict:
    return {name: longest_wait(prepare(), seconds) for name, prepare in _long_calls(scale).items()}


def longest_wait(call: Call, seconds: float) -> float:
    """The longest that a Ctrl-C waited, at any moment of the call's first `seconds`.

    A real SIGINT is sent every 20 ms. The handler notes when it gets to run, and at the end raises. It raises
    again every half second, because Numba drops an exception that lands while it generates machine code.
    """
    answered, done = [time.monotonic()], False
    due = answered[0] + seconds

    def handle(*_) -> None:
        nonlocal due
        now = time.monotonic()
        if answered[-1] - answered[0] < seconds:
            answered.append(now)
        if now >= due and not done:
            due = now + 0.5
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)
    # From another process, as a terminal does. A thread could not send while compiled code holds the GIL.
    with subprocess.Popen(["sh", "-c", f"while kill -INT {os.getpid()}; do sleep 0.02; done"]) as sender:
        try:
            call()
        except KeyboardInterrupt:
            pass
        finally:
            done = True
            answered.append(time.monotonic())
            sender.kill()
    return float(np.diff(answered).max())
