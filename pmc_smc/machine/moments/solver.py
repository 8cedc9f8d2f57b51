"""Run the moment filter on a particle filter's tables: for its twist, or for its own likelihood."""

from collections.abc import Mapping

import numpy as np

from pmc_smc.machine.jit import native
from pmc_smc.machine.memory import Records, fenced
from pmc_smc.machine.moments.backward import centre_twist, drop_if_lost, fit_twist
from pmc_smc.machine.moments.forward import filter_moments
from pmc_smc.machine.moments.plan import ROUTINES, SOLVER, Plan, solver_at
from pmc_smc.machine.particles.job import job_at
from pmc_smc.machine.program import Program
from pmc_smc.machine.simd.emit import WIDTH, padded
from pmc_smc.machine.simd.intrinsics import CALL_SIGNATURE, call, integers
from pmc_smc.symbolic.expr import Source

_TWIST = 2 * Source.TWIST
_N_VECTORS = 5
_SERIAL, _ROW, _ENTRY = (
    5.0,
    2.0,
    1.0,
)  # An operation's cost beside lanes'; nanoseconds for a block, and for a number.
_TWIST_PASSES = 3.0  # The twist's algebra, beside that of the forward pass.
_SENSING = 2.5 * WIDTH  # Values of a density, in the passes of one quadrature.


def solve_moments(address: int, only_forward: int, _: int) -> None:
    job = job_at(address)
    solver, count = solver_at(job.moments), job.last_step + 1 if only_forward else job.n_steps
    for i in range(_TWIST + 2):  # The tables over time. Its particles are the nodes of a quadrature.
        integers(job.moments)[i] = integers(address)[i]
    solver.table, solver.stride = integers(address)[_TWIST], integers(address)[_TWIST + 1]
    call(job.setup, address, 0, 1)
    filter_moments(solver, job.moments, count)
    if not only_forward:
        fit_twist(solver, count)
        centre_twist(solver, count)
        drop_if_lost(solver, count)
        call(job.finish, address, 0, count)


def solver_address() -> int:
    return native(solve_moments, CALL_SIGNATURE).address


def solver_record(plan: Plan, addresses: Mapping[str, int]) -> Records:
    n_states, record = len(plan.offsets), Records(SOLVER)
    width, nodes = padded(n_states), fenced(np.zeros(2 * WIDTH))
    record.store(**vars(plan.columns), **{name: addresses[name] for name in ROUTINES})
    record.store(n_states=n_states, width=width, offsets=plan.offsets, members=plan.members, nodes=nodes)
    record.store(n_shocks=plan.n_shocks, n_narrowed=plan.n_narrowed, n_sensors=plan.n_sensors)
    record.store(sensors=np.array([addresses[f"sensor{i}"] for i in range(plan.n_sensors)]))
    for name in ("dynamics", "loading", "aims", "pairs"):
        pairs = getattr(plan, name)
        record.store(**{f"{name}_at": fenced(pairs.flatten()), f"n_{name}": len(pairs)})
    for name, rows in {
        "matrix": n_states,
        "half": n_states,
        "turned": n_states,
        "vectors": _N_VECTORS,
    }.items():
        record.store(**{name: fenced(np.zeros(rows * width))})
    record.table["frame"][0, [2 * Source.STATE, 2 * Source.WEIGHT]] = (
        nodes.ctypes.data,
        nodes[WIDTH:].ctypes.data,
    )
    return record


def step_cost(program: Program, substeps: int, only_forward: bool = False) -> float:
    """Rough nanoseconds for a step."""
    if not (plan := program.moments):
        return 0.0
    n_states, blocks = len(plan.offsets), padded(len(plan.offsets)) // WIDTH
    algebra = _ROW * blocks * 2 * len(plan.dynamics) + _ENTRY * n_states**2
    sensing = sum(
        _SENSING * program.cost(f"sensor{i}") + _ROW * blocks * n_states for i in range(plan.n_sensors)
    )
    twist = _TWIST_PASSES * (algebra + (_ENTRY + _ROW * blocks) * n_states * plan.n_shocks)
    return _SERIAL * program.cost("predict") + algebra + sensing / substeps + twist * (not only_forward)
