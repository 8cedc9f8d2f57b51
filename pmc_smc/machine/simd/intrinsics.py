"""What Numba kernels need to work with raw memory, compiled routines and vector formulas.

The hot loops pass addresses, not arrays: an array argument costs more than a step of a small filter.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from pmc_smc.machine.jit import cgutils
from pmc_smc.machine.simd.emit import WORD, Emitter
from pmc_smc.symbolic.expr import Expr, Source, leaf


def _view_as(target: Any) -> Any:
    @intrinsic
    def view(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(target))

        return target(types.int64), generate

    return view


floats = _view_as(types.CPointer(types.float64))
integers = _view_as(types.CPointer(types.int64))


def record_at(dtype: Any) -> Any:
    """An intrinsic that views an address as a record of this structured dtype."""
    return _view_as(from_dtype(dtype))


@intrinsic
def offset(_: Any, pointer: Any, items: Any) -> Any:
    """`pointer + items`."""
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(args[0], WORD)


@intrinsic
def call(_: Any, function: Any, target: Any, first: Any, second: Any) -> Any:
    """Call the `void(int64, int64, int64)` at an address: a routine, or a `native` kernel."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.call(
            builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [WORD] * 3).as_pointer()), args[1:]
        )
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), generate


@intrinsic
def atomic_load(_: Any, pointer: Any) -> Any:
    """`pointer[0]`, where another thread may be writing it."""
    return types.int64(pointer), lambda _, builder, __, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def swap_if(_: Any, pointer: Any, expected: Any, new: Any) -> Any:
    """Atomically set `pointer[0]` to `new` if it is `expected`, and say whether it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(pointer, types.int64, types.int64), generate


CALL_SIGNATURE = "void(i8, i8, i8)"


def blockwise(formula: Callable[..., tuple[Expr, ...]]) -> Any:
    """Turn a formula into an intrinsic on one block of lanes: `f(*output_pointers, *inputs)`.

    An input that is a pointer gives one value a lane; a number is the same in all lanes.
    """
    n_inputs = formula.__code__.co_argcount

    @intrinsic
    def block(_: Any, *operands: Any) -> Any:
        packed = types.StarArgTuple.from_types([types.unliteral(operand) for operand in operands])

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = cgutils.unpack_tuple(builder, args[0])

            def load(node: Expr) -> Any:
                value = values[node.value[1] - n_inputs]
                return emitter.read(value, True) if isinstance(value.type, ir.PointerType) else value

            emitter = Emitter(builder, load)
            results = emitter.emit(formula(*(leaf(Source.OTHER, i) for i in range(n_inputs))))
            for result, pointer in zip(results, values[:-n_inputs], strict=True):
                emitter.write(result, pointer, True)
            return context.get_dummy_value()

        return types.void(packed), generate

    return block


def on_words(formula: Callable[[Expr], Expr], result: type = int) -> Any:
    """Turn a formula on one 64-bit word into a scalar intrinsic."""

    @intrinsic
    def scalar(_: Any, bits: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return Emitter(builder, lambda _: args[0]).emit([formula(leaf(Source.OTHER, 0))])[0]

        return (types.int64 if result is int else types.float64)(types.int64), generate

    return scalar
