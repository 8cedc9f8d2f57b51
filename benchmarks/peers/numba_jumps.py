"""Gillespie's direct method for predators and prey, as one would write it in Numba."""

import numba
import numpy as np
from scipy import stats

from benchmarks.harness.clock import timed


@numba.njit
def _paths(rng, rates, start, duration, count):
    ends = np.empty(count)
    for path in range(count):
        prey, predators = start
        time = 0.0
        while prey + predators > 0:
            birth, meal, death = rates[0] * prey, rates[1] * prey * predators, rates[2] * predators
            total = birth + meal + death
            time += rng.exponential() / total
            if time > duration:
                break
            pick = total * rng.random()
            if pick < birth:
                prey += 1
            elif pick < birth + meal:
                prey, predators = prey - 1, predators + 1
            else:
                predators -= 1
        ends[path] = prey
    return ends


def simulate(rates: list[float], start: list[int], duration: float, observed: float, count: int) -> dict:
    arguments = np.random.default_rng(1), np.array(rates), tuple(start), duration
    _paths(*arguments, 1)
    ends, seconds = timed(lambda: _paths(*arguments, count))
    return {"seconds": seconds, "loglik": np.log(stats.norm.pdf(observed, ends, 10).mean())}
