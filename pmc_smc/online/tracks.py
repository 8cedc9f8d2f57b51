"""A model with several state-space variables, each with its own rows, clock and filters.

The cloud follows one variable at a time. The others wait, and count among the model's other terms: their
filters are run again at every move, and travel with the members in `aside`.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pmc_smc.online.population.cloud import Members
from pmc_smc.online.population.learning import LearnerState
from pmc_smc.online.problem import Problem, Track


def following(problem: Problem, others: Sequence[Track]) -> Problem:
    """`problem`, with `others` waiting."""
    if not (others or problem.others):
        return problem
    problem = copy.copy(problem)
    problem.others = tuple(others)
    return problem


def turned(problem: Problem, state: LearnerState, number: int) -> tuple[Problem, LearnerState]:
    """The same posterior, following the variable of that `number`."""
    if number == problem.number:
        return problem, state
    members, tracks, filters, end = state.cloud.members, list(problem.others), [], 0
    for other in tracks:
        length = other.problem.n_series * other.problem.engine(other.problem.method).row_length(
            other.n_particles
        )
        flat = members.aside[:, end : (end := end + length)]
        filters.append(np.ascontiguousarray(flat).reshape(len(flat), other.problem.n_series, -1))
    tracks.insert(problem.number, Track(following(problem, ()), state.rows, state.cloud.n_particles))
    filters.insert(problem.number, members.filters)
    (problem, rows, n_particles), own = tracks.pop(number), filters.pop(number)
    members = Members.of(members.position, problem.inputs(members.position), own, filters)
    cloud = replace(state.cloud, members=members, n_particles=n_particles, n_rows=len(rows))
    return following(problem, tracks), LearnerState(cloud, rows, state.history)
