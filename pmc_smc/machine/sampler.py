"""Draw random expressions over whole arrays, in compiled code.

A filter moves its particles through time. After a fit the need is different: one move, or one
observation, for each of many given states, each with its own parameters, time and covariates.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pmc_smc.machine.limits import require_memory
from pmc_smc.machine.memory import fenced
from pmc_smc.machine.simd.emit import padded
from pmc_smc.machine.simd.routine import Loop, Routine, compile_routines, run_routine
from pmc_smc.symbolic.expr import NOISE, Expr, Source, leaf, substitute, walk


class Sampler:
    def __init__(self, expressions: Iterable[Expr]) -> None:
        self._expressions = list(expressions)
        self._leaves = [node for node in walk(self._expressions) if node.op == "leaf"]
        self._addresses: dict[tuple[bool, ...], int] = {}

    def _compiled(self, varies: tuple[bool, ...]) -> int:
        """Leaf i is read as parameter i if it is one number, and otherwise as state i."""
        if varies not in self._addresses:
            places = (leaf(Source.STATE if each else Source.PARAMETER, i) for i, each in enumerate(varies))
            values = substitute(self._expressions, dict(zip(self._leaves, places, strict=True)))
            routine = Routine(
                Loop.PARTICLES, {leaf(Source.OTHER, i): value for i, value in enumerate(values)}
            )
            self._addresses[varies] = compile_routines({"draw": routine})["draw"]
        return self._addresses[varies]

    def __call__(
        self, read: Callable[[Source, int], Any], shape: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        """Draws as (expression, *shape). `read` gives a leaf as a number, or an array that broadcasts."""
        count, n_leaves, n_results = math.prod(shape), len(self._leaves), len(self._expressions)
        require_memory(8 * count * (n_leaves + n_results), f"Drawing {count:,} values at once")
        scalars, varies = np.zeros(n_leaves), []
        inputs, results = (fenced(np.empty((rows, padded(count)))) for rows in (n_leaves, n_results))
        inputs[:, count:] = 0.5
        for i, node in enumerate(self._leaves):
            source, column, _ = node.value
            value = None if source in NOISE else read(source, column)
            varies.append(value is None or np.ndim(value) > 0)
            if value is None:
                (rng.standard_normal if source is Source.NORMAL else rng.random)(out=inputs[i, :count])
            elif varies[-1]:
                inputs[i, :count].reshape(shape)[...] = value
            else:
                scalars[i] = value
        frame = np.zeros((len(Source), 2), np.int64)
        frame[Source.PARAMETER] = scalars.ctypes.data, 1
        frame[Source.STATE] = inputs.ctypes.data, padded(count)
        frame[Source.OTHER] = results.ctypes.data, padded(count)
        run_routine(self._compiled(tuple(varies)), frame.ctypes.data, 0, count)
        return results[:, :count].reshape(n_results, *shape)
