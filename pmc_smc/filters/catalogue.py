"""The filters, a row each. All that other code knows of a filter is in its row."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter
from typing import Any

from pmc_smc.filters.beliefs.belief import POINT, Belief, Integrates
from pmc_smc.filters.beliefs.counts import CountBelief
from pmc_smc.filters.beliefs.exact import exact_belief
from pmc_smc.filters.beliefs.partial import PartialBelief
from pmc_smc.filters.beliefs.partial_twist import PartialTwist
from pmc_smc.filters.beliefs.programs import exact_program
from pmc_smc.filters.programs import plain
from pmc_smc.filters.programs.defensive import Linearisation, defensive
from pmc_smc.filters.programs.laws import transition_law
from pmc_smc.filters.programs.surviving import surviving
from pmc_smc.filters.programs.tilting.conditioned import Conditioning
from pmc_smc.filters.programs.tilting.moments import MomentTilting
from pmc_smc.filters.programs.tilting.tilted import Tilting
from pmc_smc.filters.programs.twisted import Twist
from pmc_smc.machine.particles.job import Noise
from pmc_smc.machine.program import Program
from pmc_smc.model.description import Description


class Shape(Enum):
    """What a fit asks of the observation density, as a function of the state."""

    LOG_CONCAVE = "log-concave"
    ONE_PEAK_IN_DRAWS = "one peak, in the draws of a move too"
    ONE_PEAK_IN_A_MOVE = "the same, but only in the states that one move's draws reach"
    ONE_PEAK = "one peak"  # Asked of scalar states alone.
    ANY = "any"


@dataclass(frozen=True, eq=False)
class Filter:
    name: str
    code: int  # In seeds and in the sample stat `pmh_filter`, so it never changes.
    # Each is cheap, and raises `Unsuitable` with what it needs. The first that suits the model is used.
    analyses: tuple[Callable[[Description], Any], ...]
    write: Callable[[Any], Program] = field(default=lambda program: program)  # From that analysis.
    belief: Callable[[Any], Belief] = field(default=lambda _: POINT)  # What a particle holds, likewise.
    integrates: Integrates = Integrates.NONE

    # "auto" considers each suitable filter that is `wanted`, unless another of those `replaces` it.
    wanted: Callable[[Description], bool] = field(default=lambda model: True)
    is_affordable: Callable[[Any], bool] = field(default=lambda analysis: True)  # It must be this too.
    replaces: tuple[str, ...] = ()
    fits: Shape | None = None  # Set if it is fitted to all the rows in advance, and so cannot run online.
    is_steered: bool = False  # Its particles keep near the smoothed path, and may miss another.
    follows_anywhere: bool = False  # It keeps to the data far from the posterior, so warm-up starts on it.
    preference: float = 1.0  # How much faster an unfitted rival must be, to be chosen in its place.

    first_count: int = 64  # Where tuning starts.
    fewest: int = 0  # With fewer particles it could look quiet before it had found every mode.
    noises: tuple[Noise, ...] = (Noise.LATTICE,)  # For tuning to try. A lattice needs a scalar state.
    always_resamples: bool = False
    stretch: int = (
        1  # Steps between resamplings, if it is steered or has a scalar state and antithetic noise.
    )


_ROW_BY_ROW = ("adapted", "defensive", "surviving", "bootstrap", "linearised", "conditioned")
_ON_POINTS = (*_ROW_BY_ROW, "hedged", "tilted", "twisted")
_ALL = (*_ON_POINTS, "marginal", "marginal-hedged", "marginal-twisted", "counted")
_SMALL_COUNT = 128  # A table's first bound. Its work follows the mass, so spare room is cheap.
_LARGEST_EXACT_STEP = 30_000  # Operations, which take some seconds to compile.


# From the most robust to the fastest.
FILTERS = {
    row.name: row
    for row in (
        Filter(
            "auxiliary",
            4,
            (plain.auxiliary,),
            wanted=lambda model: model.lookahead is not None,
            replaces=("guided", "exact", *_ALL),
            always_resamples=True,
        ),
        Filter("guided", 3, (plain.guided,), replaces=("exact", *_ALL)),
        Filter(
            "adapted",
            1,
            (plain.adapted,),
            replaces=("defensive", "surviving", "bootstrap", "linearised", "conditioned"),
            first_count=16,
            noises=(Noise.ANTITHETIC, Noise.LATTICE),
            always_resamples=True,
            stretch=3,
        ),
        # The bootstrap filter fails in a tail of small observation noise, which warm-up may not have seen.
        Filter(
            "defensive",
            5,
            (defensive,),
            replaces=("surviving", "linearised"),
            preference=2.5,
            first_count=32,
        ),
        Filter(
            "marginal",
            11,
            (PartialBelief,),
            attrgetter("program"),
            belief=lambda belief: belief,
            integrates=Integrates.SOME,
            replaces=("bootstrap",),
            first_count=32,
        ),
        Filter("surviving", 9, (surviving,), preference=1.3),
        Filter("bootstrap", 0, (plain.bootstrap,)),
        Filter(
            "counted",
            14,
            (CountBelief,),
            attrgetter("program"),
            belief=lambda belief: belief,
            integrates=Integrates.ALL,
            first_count=_SMALL_COUNT,
            fewest=_SMALL_COUNT,
            noises=(),
        ),
        Filter(
            "linearised",
            7,
            (Linearisation,),
            attrgetter("program"),
            fits=Shape.ONE_PEAK,
            follows_anywhere=True,
            first_count=32,
        ),
        Filter(
            "conditioned",
            15,
            (Conditioning,),
            attrgetter("program"),
            wanted=lambda model: not transition_law(model),  # Filters that use that density do better.
            fits=Shape.ONE_PEAK_IN_A_MOVE,
            first_count=32,
        ),
        Filter(
            "hedged",
            8,
            (Twist, MomentTilting, Tilting),
            attrgetter("hedged"),
            fits=Shape.ONE_PEAK_IN_DRAWS,
            fewest=64,
        ),
        Filter(
            "tilted",
            6,
            (MomentTilting, Tilting),
            attrgetter("program"),
            fits=Shape.ONE_PEAK_IN_DRAWS,
            is_steered=True,
            first_count=32,
            noises=(Noise.LATTICE, Noise.ANTITHETIC),
        ),
        Filter(
            "twisted",
            2,
            (Twist,),
            attrgetter("program"),
            replaces=("surviving", "linearised", "tilted"),
            fits=Shape.LOG_CONCAVE,
            is_steered=True,
            follows_anywhere=True,
            first_count=16,
            noises=(Noise.ANTITHETIC,),
            stretch=12,  # Its weights drift slowly, and resampling costs as much as a step.
        ),
        Filter(
            "marginal-hedged",
            12,
            (PartialTwist,),
            attrgetter("hedged"),
            belief=attrgetter("belief"),
            integrates=Integrates.SOME,
            fits=Shape.ANY,
            fewest=64,
        ),
        Filter(
            "marginal-twisted",
            13,
            (PartialTwist,),
            attrgetter("program"),
            belief=attrgetter("belief"),
            integrates=Integrates.SOME,
            replaces=_ON_POINTS,
            fits=Shape.ANY,
            is_steered=True,
            follows_anywhere=True,
            first_count=16,
            noises=(Noise.ANTITHETIC,),
            stretch=8,
        ),
        Filter(
            "exact",
            10,
            (exact_belief,),
            lambda belief: exact_program(belief.model, belief.system),
            belief=lambda belief: belief,
            integrates=Integrates.ALL,
            is_affordable=lambda belief: belief.step_size <= _LARGEST_EXACT_STEP,
            replaces=_ALL,
            noises=(),
        ),
    )
}
BY_CODE = {row.code: row for row in FILTERS.values()}
