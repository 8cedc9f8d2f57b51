"""Expressions to LLVM instructions, on single values or on `WIDTH` lanes at once."""

import ctypes
import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from llvmlite import binding, ir

from pmc_smc.machine.jit import cgutils, native
from pmc_smc.machine.simd.counts import LARGEST_INVERTED, draw_binomial, draw_poisson
from pmc_smc.machine.simd.expm import expm
from pmc_smc.machine.simd.maths import EXPANSIONS
from pmc_smc.machine.simd.tables import Gather, emit_gather, emit_table
from pmc_smc.machine.variates import count_quantile, gamma, hypergeometric, log_gamma, student, von_mises
from pmc_smc.symbolic.expr import Expr, Source, leaf, walk
from pmc_smc.symbolic.loops import invariants, unpacked

WIDTH = 8  # Two AVX2 registers: the second hides the latency of the first.
DOUBLE, WORD, INT, BIT = ir.DoubleType(), ir.IntType(64), ir.IntType(32), ir.IntType(1)

_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}
_INTRINSICS = {"absolute": "fabs"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "fma")
}
_BITWISE = {
    **{"word_add": "add", "word_multiply": "mul", "shl": "shl", "lshr": "lshr", "xor": "xor"},
    **{"word_and": "and_", "word_or": "or_", "logical_and": "and_", "logical_or": "or_"},
}
_LIBM = {name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "pow", "lgamma")} | {
    f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
}
_VARIATES = {
    f"draw_{sampler.__name__}": sampler
    for sampler in (count_quantile, gamma, hypergeometric, log_gamma, student, von_mises)
}
_COUNTS: dict[str, Callable[..., Expr]] = {"draw_binomial": draw_binomial, "draw_poisson": draw_poisson}
_EXPANSIONS = EXPANSIONS | _COUNTS
# The long ones, in multiples of an exponential's code.
_LENGTHS = dict.fromkeys(
    ("exp", "expm1", "log", "log1p", "expit", "log_expit", "power", "normal_quantile"), 1
)
_LENGTHS |= {"gammaln": 3} | dict.fromkeys(_COUNTS, 6)
_MOST_COPIED = 100  # In those multiples, which take some seconds to compile. A call costs little beside one.
_FUSED, _UNROLLED = ("contract",), 4


def padded(count: int) -> int:
    """`count` rounded up to whole blocks of lanes."""
    return -(-count // WIDTH) * WIDTH


def is_too_long_to_copy(roots: Iterable[Expr]) -> bool:
    return sum(_LENGTHS.get(node.op, 0) for node in walk(roots)) > _MOST_COPIED


@functools.cache
def link(op: str, n_args: int) -> str:
    """Make a function with no vector form known to the linker, and give its symbol."""
    if op in _LIBM:
        return _LIBM[op]
    if op in _VARIATES:
        address = native(_VARIATES[op], f"f8({'f8,' * n_args})").address
    else:
        address = _special_function(op, n_args)
    binding.add_symbol(f"pmc_smc_{op}", address)
    return f"pmc_smc_{op}"


def _special_function(name: str, n_args: int) -> int:
    from numba.extending import get_cython_function_address
    from scipy.special import cython_special

    signature_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    exported = cython_special.__pyx_capi__
    for symbol in (name, *(f"__pyx_fuse_{variant}{name}" for variant in range(3))):
        if symbol in exported and signature_of(exported[symbol]).startswith(
            b"double (" + b"double, " * n_args
        ):
            return get_cython_function_address(cython_special.__name__, symbol)
    raise LookupError(f"SciPy exports no real-valued function {name}.")


def _is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def _element(value: Any) -> Any:
    return value.type.element if _is_vector(value) else value.type


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, WIDTH) if _is_vector(value) else element


class Emitter:
    """Writes expressions into a function. A value stays scalar until it meets a vector."""

    def __init__(
        self, builder: ir.IRBuilder, load: Callable[[Expr], Any], gather: Gather | None = None
    ) -> None:
        self.builder, self.load, self.gather = builder, load, gather
        self.values: MutableMapping[Expr, Any] = {}
        self.calls: set[tuple[str, int]] = set()
        self.shares_code = False  # Whether long expansions are called, in place of a copy for each use.

    def emit(self, roots: Iterable[Expr]) -> list[Any]:
        def needed_first(node: Expr) -> Iterable[Expr]:
            if node in self.values:
                return ()
            return (
                invariants(node) if node.op == "loop" else node.args[:2] if node.op == "rarely" else node.args
            )

        roots = list(roots)
        for node in walk(roots, needed_first):
            if node not in self.values:
                self.values[node] = self._instruction(node)
        return [self.values[root] for root in roots]

    def emit_invariants(self, roots: Iterable[Expr], varying: frozenset[Source]) -> None:
        """Ahead of a loop over `varying`: all that does not change in it, inside its counts too."""

        def inside(node: Expr) -> tuple[Expr, ...]:
            if node.sources.isdisjoint(changing):
                return ()
            return (*node.args, _COUNTS[node.op](*node.args)) if node.op in _COUNTS else node.args

        changing = varying | {Source.LOCAL}
        self.emit(node for node in walk(roots, inside) if node.sources.isdisjoint(changing))

    def number(self, value: Any) -> Any:
        if _element(value) != BIT:
            return value
        return self.builder.select(*self._aligned([value, DOUBLE(1), DOUBLE(0)]))

    def spread(self, value: Any) -> Any:
        if _is_vector(value):
            return value
        vector = ir.VectorType(value.type, WIDTH)
        if isinstance(value, ir.Constant):
            return ir.Constant(vector, [value] * WIDTH)
        first = self.builder.insert_element(vector(ir.Undefined), value, INT(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(INT, WIDTH)(None))

    def _aligned(self, values: list[Any]) -> list[Any]:
        return [self.spread(value) for value in values] if any(map(_is_vector, values)) else values

    def _instruction(self, node: Expr) -> Any:
        builder, op = self.builder, node.op
        if op in ("constant", "word"):
            return (DOUBLE if op == "constant" else WORD)(node.value)
        if op == "lane":
            return ir.VectorType(WORD, WIDTH)(list(range(WIDTH)))
        if op == "leaf":
            return self.load(node)
        if op == "rarely":
            return self._rarely(*node.args)
        if op == "loop":
            return self._loop(node)
        if op == "expm":
            return self.emit(expm(*node.args))
        if op == "table":
            return emit_table(builder.module, node.value)
        if op == "gather":
            return emit_gather(self, node)
        if op == "part":
            return self.values[node.args[0]][int(node.args[1].value)]
        if op in _LENGTHS and self.shares_code:
            return self._shared(op, self._aligned([self.number(self.values[arg]) for arg in node.args]))
        if op in _EXPANSIONS:
            return self.emit([_EXPANSIONS[op](*node.args)])[0]
        args = [self.values[arg] for arg in node.args]
        if op == "correlated":
            return args[0]
        args = self._aligned(args)
        if op in _BITWISE:
            return getattr(builder, _BITWISE[op])(*args)
        if op == "logical_not":
            return builder.not_(*args)
        if op == "where":
            return builder.select(args[0], *map(self.number, args[1:]))
        args = [self.number(arg) for arg in args]
        if op in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[op])(*args, flags=_FUSED)
        if op in _COMPARISONS:
            return builder.fcmp_ordered(_COMPARISONS[op], *args)
        if op == "true":
            return builder.fcmp_unordered("!=", args[0], args[0].type(None))
        if op in ("to_bits", "from_bits"):
            return builder.bitcast(args[0], _like(args[0], WORD if op == "to_bits" else DOUBLE))
        if op == "invert":
            return self._invert(*args)
        if op in _INTRINSICS:
            suffix = f"v{WIDTH}f64" if _is_vector(args[0]) else "f64"
            return self._call(f"llvm.{_INTRINSICS[op]}.{suffix}", args)
        return self._lane_by_lane(op, args)

    def _call(self, symbol: str, args: list[Any]) -> Any:
        signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, symbol), args)

    def _shared(self, op: str, args: list[Any]) -> Any:
        signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, f"{op}_{_is_vector(args[0])}"
        )
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("noinline")
            inner = Emitter(ir.IRBuilder(function.append_basic_block()), lambda x: function.args[x.value[1]])
            inner.builder.ret(*inner.emit([Expr(op, tuple(leaf(Source.STATE, i) for i in range(len(args))))]))
            self.calls |= inner.calls
        return self.builder.call(function, args)

    def _lane_by_lane(self, op: str, args: list[Any]) -> Any:
        self.calls.add((op, len(args)))
        symbol = link(op, len(args))
        cython_flag = [] if op in _LIBM or op in _VARIATES else [INT(0)]
        if not _is_vector(args[0]):
            return self._call(symbol, args + cython_flag)
        result = args[0]
        for lane in map(INT, range(WIDTH)):
            scalars = [self.builder.extract_element(arg, lane) for arg in args]
            result = self.builder.insert_element(result, self._call(symbol, scalars + cython_flag), lane)
        return result

    def _any(self, flags: Any) -> Any:
        packed = self.builder.bitcast(flags, ir.IntType(WIDTH)) if _is_vector(flags) else flags
        return self.builder.icmp_unsigned("!=", packed, packed.type(0))

    def _invert(self, u: Any, zero_mass: Any, scale: Any, odds: Any) -> Any:
        """How many masses `u` outlasts, where P(k) / P(k - 1) = scale / k - odds."""
        builder, zero = self.builder, u.type(None)
        reciprocals = ir.ArrayType(DOUBLE, LARGEST_INVERTED)([1 / (k + 1) for k in range(LARGEST_INVERTED)])
        table = cgutils.global_constant(
            builder.module, builder.module.get_unique_name("reciprocals"), reciprocals
        )
        starts, before = (WORD(0), zero, zero_mass, builder.fsub(u, zero_mass)), builder.block
        loop, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        k, count, mass, left = carried = [builder.phi(start.type) for start in starts]
        for _ in range(_UNROLLED):
            count = builder.fadd(count, self.number(builder.fcmp_ordered(">", left, zero)))
            _, reciprocal = self._aligned([u, builder.load(builder.gep(table, [WORD(0), k]))])
            ratio = builder.fsub(builder.fmul(scale, reciprocal, flags=_FUSED), odds, flags=_FUSED)
            mass = builder.fmul(mass, ratio)
            k, left = builder.add(k, WORD(1)), builder.fsub(left, mass)
        for phi, start, end in zip(carried, starts, (k, count, mass, left), strict=True):
            phi.add_incoming(start, before)
            phi.add_incoming(end, loop)
        unfinished = self._any(builder.fcmp_ordered(">", left, zero))
        builder.cbranch(
            builder.and_(unfinished, builder.icmp_signed("<", k, WORD(LARGEST_INVERTED))), loop, after
        )
        builder.position_at_end(after)
        return count

    def _rarely(self, condition: Expr, usual: Expr, rare: Expr) -> Any:
        builder = self.builder
        flags, common = self._aligned([self.values[condition], self.values[usual]])
        before, outside = builder.block, self.values
        with builder.if_then(self._any(flags), likely=False):
            self.values = ChainMap({}, outside)
            mixed = builder.select(*self._aligned([flags, self.number(*self.emit([rare])), common]))
            self.values, inside = outside, builder.block
        with builder.goto_block(before):
            common = self._aligned([common, mixed])[0]
        result = builder.phi(common.type)
        result.add_incoming(common, before)
        result.add_incoming(mixed, inside)
        return result

    def _loop(self, node: Expr) -> list[Any]:
        """Lanes that have finished keep their values until the last one has."""
        builder, outside = self.builder, self.values
        again, values, starts, updates = unpacked(node)
        firsts = [BIT(1), *(self.number(outside[start]) for start in starts)]
        read = (outside[inner] for inner in walk(node.args, self._uncomputed) if inner in outside)
        if any(_is_vector(value) for value in read if not isinstance(value, list)):
            firsts = list(map(self.spread, firsts))
        before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        running, *held = phis = [builder.phi(first.type) for first in firsts]
        self.values = ChainMap(dict(zip(values, held, strict=True)), outside)
        goes_on, *updated = self._aligned([*self.emit([again, *updates]), running])[:-1]
        self.values = outside
        results = [
            builder.select(running, self.number(new), old) for new, old in zip(updated, held, strict=True)
        ]
        running = builder.and_(running, goes_on)
        for phi, first, last in zip(phis, firsts, [running, *results], strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(last, builder.block)
        builder.cbranch(self._any(running), body, after)
        builder.position_at_end(after)
        return results

    def _uncomputed(self, node: Expr) -> tuple[Expr, ...]:
        return () if node in self.values else node.args

    def read(self, pointer: Any, vector: bool) -> Any:
        kind = ir.VectorType(DOUBLE, WIDTH) if vector else DOUBLE
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=8)

    def write(self, value: Any, pointer: Any, vector: bool) -> None:
        value = self.spread(self.number(value)) if vector else self.number(value)
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=8)
