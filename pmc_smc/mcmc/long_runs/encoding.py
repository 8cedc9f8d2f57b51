"""Records as text: compressed JSON, from which reading builds only plain values and this package's records.

Arrays and floats come back bit for bit. A frozen dataclass or an enum is stored by its name and its fields,
so a new kind of proposal needs no code here.
"""

import base64
import functools
import json
import sys
import zlib
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np
from pymc.util import RandomGeneratorState, get_state_from_generator, random_generator_from_state


def encode(value: Any) -> str:
    return _as_text(zlib.compress(json.dumps(_plain(value), separators=(",", ":")).encode()))


def decode(text: str) -> Any:
    try:
        return _built(json.loads(zlib.decompress(base64.b64decode(text))))
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(
            "The sampler's state in the trace is damaged, or comes from another release of pmc_smc. "
            "Resume with the release that began the run, or call pm.sample again."
        ) from error


def as_stored[Value](value: Value) -> Value:
    """As a resumed run will see it: the order of an array in memory decides how products with it round."""
    return _built(_plain(value))


def _as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _plain(value: Any) -> Any:
    """A JSON scalar, or a list that starts with the kind of value."""
    match value:
        case np.ndarray() | np.generic() if value.dtype.kind in "biuf":
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return ["array", value.dtype.str, shape, _as_text(value.tobytes())]
        case Enum():
            return ["enum", type(value).__name__, value.name]
        case None | bool() | int() | float() | str():
            return value
        case range():
            return ["range", value.start, value.stop, value.step]
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", *map(_plain, value)]
        case dict():
            return ["dict", {key: _plain(entry) for key, entry in value.items()}]
        case np.random.Generator():
            return ["generator", *map(_plain, get_state_from_generator(value))]
        case _ if is_dataclass(value):
            given = {field.name: _plain(getattr(value, field.name)) for field in fields(value) if field.init}
            return ["record", type(value).__name__, given]
    raise TypeError(f"A {type(value).__name__} cannot be stored in a trace.")


def _built(plain: Any) -> Any:
    match plain:
        case ["array", dtype, shape, content]:
            values = np.frombuffer(base64.b64decode(content), dtype)
            return values[0] if shape is None else values.reshape(shape).copy()
        case ["enum", name, member]:
            return _own_class(name)[member]
        case ["range", *limits]:
            return range(*limits)
        case ["list" | "tuple" as kind, *entries]:
            return (list if kind == "list" else tuple)(map(_built, entries))
        case ["dict", entries]:
            return {key: _built(entry) for key, entry in entries.items()}
        case ["generator", bits, seed]:
            state = RandomGeneratorState(_built(bits), _built(seed))
            if issubclass(getattr(np.random, state[0]["bit_generator"]), np.random.BitGenerator):
                return random_generator_from_state(state)
        case ["record", name, given]:
            return _own_class(name)(**_built(["dict", given]))
        case None | bool() | int() | float() | str():
            return plain
    raise ValueError("An unknown kind of value.")


@functools.cache
def _own_class(name: str) -> Any:
    """An enum or a frozen dataclass of this package. Nothing is imported to find it."""
    modules = [module for path, module in sys.modules.copy().items() if path.startswith("pmc_smc.")]
    for found in (vars(module).get(name) for module in modules):
        is_own = isinstance(found, type) and found.__module__.startswith("pmc_smc.")
        if is_own and (issubclass(found, Enum) or found.__dataclass_params__.frozen):  # type: ignore[arg-type,union-attr]
            return found
    raise LookupError(name)
