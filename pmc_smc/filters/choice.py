"""Which filter to run, and how that choice travels inside the filter's seed.

The seed is a model variable, uniform on (0, 1). PMH writes what it has tuned into the seed's lowest
bits, so the model's log density stays a pure function of its variables: every other step method,
and every later replay of a stored draw, runs exactly the filter that PMH ran. Every choice gives an
unbiased estimate, so the parameters' posterior is the same whatever these bits hold.

Of the 53 bits of seed * 2^54, from the top: 25 random, 11 a fixed tag plus the filter's code, 2 the kind of
noise, 14 the particle count as a 10-bit number times a power of two, and a last bit that is always set.
A uniform generator gives multiples of 2^-53, which lack that bit, so its seeds never read as a choice.
Only floats below 1/2 have room for it, so a tuned seed lies there.
"""

import numbers
from dataclasses import dataclass

import numpy as np

from pmc_smc.filters.catalogue import BY_CODE, FILTERS, Filter
from pmc_smc.machine.limits import MAX_PARTICLES, require_memory
from pmc_smc.machine.particles.job import CHOICE_BITS, N_STREAMS, SEED_SCALE, Noise, Scheme

_FILTER_NAMES = ("auto", *sorted(FILTERS))
NOISES = ("auto", *(noise.name.lower() for noise in Noise))
SCHEMES = tuple(scheme.name.lower() for scheme in Scheme)
MAX_TUNED_PARTICLES = 2**20
_TAG = 0b10110100000  # So that a seed typed by hand seldom reads as a choice either.


@dataclass(frozen=True)
class FilterOptions:
    """What the user asked for. `None` and "auto" are left to tuning."""

    filter: str = "auto"
    n_particles: int | None = None
    resampling: str = "systematic"
    ess_threshold: float | None = None
    noise: str = "auto"

    def __post_init__(self) -> None:
        for name, allowed in (("filter", _FILTER_NAMES), ("resampling", SCHEMES), ("noise", NOISES)):
            if getattr(self, name) not in allowed:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} is not known. Choose one of {list(allowed)}."
                )
        if self.n_particles is not None:
            require_count(self.n_particles, "n_particles")
            request = f"n_particles={self.n_particles:,}"
            require_memory(80 * self.n_particles, request, self.n_particles, MAX_PARTICLES)
        threshold = self.ess_threshold
        if threshold is not None and not (isinstance(threshold, numbers.Real) and 0 <= threshold <= 1):
            raise ValueError(
                f"ess_threshold={threshold!r} is not a share of the particles. "
                "Give a number from 0 (never resample) to 1 (always)."
            )


def require_count(value: object, argument: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{argument}={value!r} is not a count. Give a whole number of at least 1.")


@dataclass(frozen=True)
class Method:
    """A particle filter, and the noise that drives it."""

    filter: str
    noise: Noise = Noise.INDEPENDENT

    @property
    def kind(self) -> Filter:
        return FILTERS[self.filter]

    def __str__(self) -> str:
        return f"{('', 'sorted ', 'antithetic ')[self.noise]}{self.filter}"


@dataclass(frozen=True)
class Choice:
    method: Method
    n_particles: int

    def bits(self) -> int:
        """The seed's low bits. A count above 1,023 is rounded up to ten significant bits."""
        count = min(self.n_particles, MAX_TUNED_PARTICLES)
        exponent = max(0, count.bit_length() - 10)
        mantissa = -(-count >> exponent)
        if mantissa == 1024:
            mantissa, exponent = 512, exponent + 1
        head = (_TAG + self.method.kind.code) << 2 | self.method.noise
        return ((head << 4 | exponent) << 10 | mantissa) << 1 | 1

    @classmethod
    def in_seed(cls, seed: float) -> Choice | None:
        """The choice that PMH wrote into a seed, if it did."""
        bits, is_marked = divmod(low_bits(seed), 2)
        count, noise, index = (bits & 1023) << (bits >> 10 & 15), bits >> 14 & 3, (bits >> 16) - _TAG
        known = index in BY_CODE and noise < len(Noise) and 0 < count <= MAX_TUNED_PARTICLES
        return cls(Method(BY_CODE[index].name, Noise(noise)), count) if is_marked and known else None

    def fresh_seeds(self, rng: np.random.Generator, size: int | tuple[int, ...]) -> np.ndarray:
        return fresh_seeds(self.bits(), rng, size)


def fresh_seeds(bits: int | np.ndarray, rng: np.random.Generator, size: int | tuple[int, ...]) -> np.ndarray:
    """Seeds that end in the `bits` of a choice, or of one each."""
    return (rng.integers(N_STREAMS, size=size) << CHOICE_BITS | bits) / SEED_SCALE


def low_bits(seed: float) -> int:
    return int(seed * SEED_SCALE) % 2**CHOICE_BITS if 0 <= seed <= 1 else 0
