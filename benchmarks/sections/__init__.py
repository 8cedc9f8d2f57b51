"""One file a section of the report. Every module here is found by itself and provides:

    TITLE                     its heading
    measurements(quick)       the `Measurement`s to take; tiny budgets when `quick`
    render(results)           Markdown from `results[section][measurement name]`

A section is imported by the runner and perhaps by a peer's environment, so it imports PyMC, pmc_smc
and peers only inside the functions that are measured.
"""

import importlib
import pkgutil
from types import ModuleType

_LEADING = ("sampling", "filter", "exact", "scaling", "startup")


def discover() -> dict[str, ModuleType]:
    found = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: importlib.import_module(f"{__name__}.{name}") for name in (*_LEADING, *found)}
