"""Take one measurement with several seeds, in one process. Needs only the standard library."""

import importlib


def with_seeds(target: str, arguments: dict, seeds: int) -> dict:
    module, name = target.split(":")
    function = getattr(importlib.import_module(module), name)
    return {"runs": [function(**arguments, seed=seed) for seed in range(1, seeds + 1)]}
