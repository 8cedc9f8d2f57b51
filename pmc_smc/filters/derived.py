"""The filters that suit a model, and their programs, each worked out when it is first asked for."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from pmc_smc.filters.beliefs.belief import Integrates
from pmc_smc.filters.beliefs.exact import ExactBelief
from pmc_smc.filters.beliefs.partial import lacks_observation_noise
from pmc_smc.filters.catalogue import FILTERS
from pmc_smc.filters.programs import plain
from pmc_smc.machine.program import Program
from pmc_smc.model.description import Description
from pmc_smc.model.past.carrying import carrying


class Derived:
    """What is worked out from a description on demand, shared by every copy of a model."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self._programs: dict[str, Program] = {}
        self._automatic: dict[Integrates, list[str]] = {}
        self._analyses: dict[Callable, Any] = {}  # Each filter's, or the `Unsuitable` that it raised.

    def __reduce__(self) -> tuple:
        return Derived, (self.description,)

    @property
    def exact(self) -> ExactBelief | None:
        """The belief that integrates the whole state out, whatever filter was asked for."""
        return None if self.objection("exact") else self.analysis("exact")

    def automatic(self, most: Integrates) -> list[str]:
        """The filters that "auto" considers, from the most robust, if they may integrate out so much."""

        @cache
        def is_considered(name: str) -> bool:
            kind = FILTERS[name]
            if kind.integrates > most or not kind.wanted(self.description):
                return False
            is_replaced = any(
                name in other.replaces and is_considered(other.name) for other in FILTERS.values()
            )
            return not (is_replaced or self.objection(name)) and kind.is_affordable(self.analysis(name))

        if most not in self._automatic:
            names = list(filter(is_considered, FILTERS))
            if self.needs_belief:
                names = [name for name in names if FILTERS[name].integrates]
            self._automatic[most] = names
        return self._automatic[most]

    @cached_property
    def needs_belief(self) -> bool:
        """Whether the observation has no noise, and some filter can integrate out what it fixes."""
        integrating = (name for name, kind in FILTERS.items() if kind.integrates)
        return lacks_observation_noise(self.description) and not all(map(self.objection, integrating))

    def analysis(self, name: str) -> Any:
        """What the named filter makes of the model, before its routines are written."""
        for analyse in FILTERS[name].analyses:
            if analyse not in self._analyses:
                try:
                    self._analyses[analyse] = analyse(self.description)
                except plain.Unsuitable as reason:
                    self._analyses[analyse] = reason.with_traceback(None)
            if not isinstance(self._analyses[analyse], plain.Unsuitable):
                break
        return self._analyses[analyse]

    def program(self, name: str) -> Program:
        """The routines of a filter that suits the model."""
        if name not in self._programs:
            self._programs[name] = FILTERS[name].write(self.analysis(name))
        return self._programs[name]

    @cached_property
    def simulator(self) -> Program:
        feeds_back = self.description.lags and self.description.observation
        return plain.simulator((self.carrying if feeds_back else self).description)

    @cached_property
    def carrying(self) -> Derived:
        """That of the model which carries its lags in the state."""
        return self if self.description.layout.hidden else Derived(carrying(self.description))

    def objection(self, name: str) -> str | None:
        """Why the named filter does not suit the model, if it does not."""
        found = self.analysis(name) if name in FILTERS else None
        return str(found) if isinstance(found, plain.Unsuitable) else None
