"""Routines: loops that assign expressions to columns, compiled to machine code and cached on disk.

Every routine is `void routine(frame, step, count)`. The frame holds, for each `Source`, the address
of its first column and the distance between columns. The cache key is a hash of the expressions,
this package's source and the processor, so new data or a new particle count never recompiles.
"""

import ctypes
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from llvmlite import ir

from pmc_smc.machine.jit import cgutils, compile_library, source_stamp
from pmc_smc.machine.simd.emit import DOUBLE, WIDTH, WORD, Emitter, is_too_long_to_copy, link
from pmc_smc.machine.simd.maths import rarely
from pmc_smc.machine.simd.tables import with_gathers
from pmc_smc.symbolic.expr import NOISE, PER_PARTICLE, PER_STEP, ZERO, Expr, Source, leaf, substitute, walk


class Loop(Enum):
    PARTICLES = (
        "`count` particles at one step, in lanes; and at a further step for each `NEXT_STEP` in `count`"
    )
    STEPS = "steps 0 to `count` - 1, in lanes"
    FORWARDS = "steps 0 to `count` - 1, one at a time"
    BACKWARDS = "steps `count` - 1 to 0, one at a time"


@dataclass(frozen=True)
class Routine:
    """Assignments to leaves. All right-hand sides are read before anything is written."""

    loop: Loop
    assignments: Mapping[Expr, Expr]


NEXT_STEP = 2**32  # With few particles, a call costs as much as their step.
FRAME_LENGTH = 2 * len(Source)
_COSTLY = {"gammaln", "erf", "erfc", "erfcx", "gammainc", "gammaincc", "betainc"}  # Far more than a branch.
# Columns of a twist. More are read where they are used: held across a loop, they slow compilation.
_MOST_HELD = 200
_PROTOTYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


def run_routine(address: int, frame: int, step: int, count: int) -> None:
    _PROTOTYPE(address)(int(frame), step, count)


def compile_routines(routines: Mapping[str, Routine]) -> dict[str, int]:
    """The address of each routine's machine code. The names are the library's own, never a user's."""
    key = _fingerprint(routines)

    def define(module: ir.Module) -> set[tuple[str, int]]:
        return set().union(*(_define(module, f"{name}_{key}", body) for name, body in routines.items()))

    address_of = compile_library(key, define, lambda call: link(*call))
    return {name: address_of(f"{name}_{key}") for name in routines}


def _fingerprint(routines: Mapping[str, Routine]) -> str:
    listing: list[Any] = [source_stamp(Path(__file__))]
    for name, routine in routines.items():
        roots = [*routine.assignments, *routine.assignments.values()]
        number = {node: i for i, node in enumerate(walk(roots))}
        listing += [name, routine.loop.name, [number[root] for root in roots]]
        listing += [(node.op, node.value, [number[arg] for arg in node.args]) for node in number]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:32]


def _define(module: ir.Module, name: str, routine: Routine) -> set[tuple[str, int]]:
    """Add one routine to `module`, and return the outside functions that it calls."""
    values = with_gathers(routine.assignments.values())
    routine = Routine(routine.loop, dict(zip(routine.assignments, values, strict=True)))
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD] * 3), name)
    builder = ir.IRBuilder(function.append_basic_block())
    frame_address, first_step, count = function.args
    frame = builder.inttoptr(frame_address, WORD.as_pointer())
    roots = [*routine.assignments, *routine.assignments.values()]
    leaves = [node for node in walk(roots) if node.op == "leaf"]

    def stride(source: Source) -> Any:
        return builder.load(builder.gep(frame, [WORD(2 * source + 1)]))

    starts = {}
    for node in leaves:
        source, column, lag = node.value
        base = builder.inttoptr(builder.load(builder.gep(frame, [WORD(2 * source)])), DOUBLE.as_pointer())
        starts[node] = builder.gep(base, [builder.sub(builder.mul(stride(source), WORD(column)), WORD(lag))])
    if routine.loop is Loop.PARTICLES:
        # A step's noise follows that of the step before.
        rows = {
            s: 1 + max((n.value[1] for n in leaves if n.value[0] is s), default=-1) for s in sorted(NOISE)
        }
        noise_per_step = {source: builder.mul(stride(source), WORD(n)) for source, n in rows.items()}
        n_steps = builder.add(builder.udiv(count, WORD(NEXT_STEP)), WORD(1))
        with cgutils.for_range(builder, n_steps) as steps:
            shifts = dict.fromkeys(PER_STEP, builder.add(first_step, steps.index))
            shifts |= {source: builder.mul(size, steps.index) for source, size in noise_per_step.items()}
            starts = {n: builder.gep(start, [shifts.get(n.value[0], WORD(0))]) for n, start in starts.items()}
            calls = _emit_loop(builder, routine, starts, stride, builder.urem(count, WORD(NEXT_STEP)))
    else:
        calls = _emit_loop(builder, routine, starts, stride, count)
    builder.ret_void()
    return calls


def _skipping_unseen(roots: list[Expr]) -> list[Expr]:
    """Branch around each costly density at steps where it is not observed, unless another shares its cost."""
    computed = set(roots)

    def costly_parts(density: Expr) -> set[Expr]:
        reached = walk([density], lambda node: () if node in computed else node.args)
        return {node for node in reached if node.op in _COSTLY and node.sources & PER_PARTICLE}

    def is_switch(node: Expr) -> bool:
        return node.op == "where" and node.args[0].sources == {Source.DATA} and node.args[2] is ZERO

    outermost = filter(is_switch, walk(roots, lambda node: () if is_switch(node) else node.args))
    densities = {node: costly_parts(node.args[1]) for node in outermost}
    uses = Counter(part for parts in densities.values() for part in parts)
    skipped = (node for node, parts in densities.items() if parts and all(uses[part] == 1 for part in parts))
    return substitute(roots, {node: rarely(*node.args) for node in skipped})


def _emit_loop(
    builder: ir.IRBuilder,
    routine: Routine,
    starts: Mapping[Expr, Any],
    stride: Callable[[Source], Any],
    count: Any,
) -> set[tuple[str, int]]:
    """The loop over particles or steps. `starts` points to each leaf's first value."""
    in_lanes = routine.loop in (Loop.PARTICLES, Loop.STEPS)
    varying = PER_PARTICLE if routine.loop is Loop.PARTICLES else PER_STEP
    roots = list(routine.assignments.values())
    if routine.loop is Loop.PARTICLES:
        roots = _skipping_unseen(roots)

    fitted = [node for node in starts if node.value[0] is Source.TWIST]
    is_long = routine.loop is Loop.PARTICLES and len(fitted) > _MOST_HELD

    def place(node: Expr) -> tuple[Any, bool]:
        if node.value[0] in varying:
            return builder.gep(starts[node], [position]), in_lanes
        if is_long and node.value[0] is Source.TWIST:
            columns, lag = (a - b for a, b in zip(node.value[1:], fitted[0].value[1:], strict=True))
            distance = builder.sub(builder.mul(stride(Source.TWIST), WORD(columns)), WORD(lag))
            return builder.gep(starts[fitted[0]], [distance]), False
        return starts[node], False

    # A recursion keeps its last step in registers, which start at zero.
    lag = {Loop.FORWARDS: 1, Loop.BACKWARDS: -1}.get(routine.loop)
    registers = {
        target: cgutils.alloca_once_value(builder, DOUBLE(0)) for target in routine.assignments if lag
    }
    carried = {
        leaf(target.value[0], target.value[1], lag): register for target, register in registers.items() if lag
    }

    def load(node: Expr) -> Any:
        return builder.load(carried[node]) if node in carried else emitter.read(*place(node))

    def gather(node: Expr, column: Any, lane: int) -> Any:
        pointer, is_vector = place(node)
        distance = builder.mul(builder.sub(column, WORD(node.value[1])), stride(node.value[0]))
        return builder.load(builder.gep(pointer, [builder.add(distance, WORD(lane * is_vector))]))

    emitter = Emitter(builder, load, gather)
    emitter.shares_code = is_too_long_to_copy(roots)
    emitter.emit_invariants(roots, varying | {Source.TWIST} if is_long else varying)
    with cgutils.for_range_slice(builder, WORD(0), count, WORD(WIDTH if in_lanes else 1)) as (position, _):
        if routine.loop is Loop.BACKWARDS:
            position = builder.sub(builder.sub(count, WORD(1)), position)
        for target, value in zip(routine.assignments, emitter.emit(roots), strict=True):
            emitter.write(value, *place(target))
            if target in registers:
                emitter.write(value, registers[target], False)
    return emitter.calls
