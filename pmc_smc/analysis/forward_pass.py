"""Choose a filter that describes the states, and run it at each posterior draw."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pmc_smc.analysis.draws import Draws
from pmc_smc.filters.beliefs.forward_pass import ForwardPass, forward_passes
from pmc_smc.filters.choice import Choice
from pmc_smc.filters.estimator import Estimator
from pmc_smc.filters.simulation.dynamics import Dynamics
from pmc_smc.filters.spec import Spec
from pmc_smc.filters.tuning import choose_once, pilot_at_point
from pmc_smc.variables.terms import Term

_PARTICLES_AT_A_POINT, _PARTICLES_FOR_A_DRAW, _MOST_GROWTH = 4_000, 500, 64
_ROWS_REMEMBERED = 100  # A filter forgets, so only the noise of so many rows adds up in its states.


def usual_count(draws: Draws) -> int:
    return _PARTICLES_AT_A_POINT if draws.count == 1 else _PARTICLES_FOR_A_DRAW


def describing_filter(
    term: Term, draws: Draws, rng: np.random.Generator, **options: Any
) -> tuple[Spec, Choice]:
    """A sound filter whose particles describe the filtering distribution, which steered ones hardly cover."""
    spec, count = term.spec_with(**options).with_states(), usual_count(draws)
    if all(method.kind.is_steered for method in spec.methods()):
        fixed = spec.options.n_particles and max(count, spec.options.n_particles)
        spec = replace(spec, options=replace(spec.options, filter="auto", n_particles=fixed))
    methods = [method for method in spec.methods() if not method.kind.is_steered]
    if not spec.belief.is_noisy:
        return spec, Choice(methods[0], spec.options.n_particles or count)
    inputs = next(draws.batches(term, 1)).inputs(0)
    estimator = Estimator(spec, term.observed, inputs.times)
    pilot = pilot_at_point(estimator, inputs, rng, load=min(1, _ROWS_REMEMBERED / estimator.n_rows))
    choices = choose_once(replace(pilot, most=_MOST_GROWTH * count), methods)
    needed = max(choice.n_particles for choice in choices)
    return spec, Choice(choices[0].method, spec.options.n_particles or max(count, needed))


def each_draw(term: Term, spec: Spec, draws: Draws, rng: np.random.Generator) -> Iterator[ForwardPass]:
    estimator, dynamics = None, Dynamics(spec.description, rng)
    for batch in draws.batches(term):
        estimator = estimator or Estimator(spec, term.observed, batch.times)
        yield from forward_passes(estimator, dynamics, batch)
