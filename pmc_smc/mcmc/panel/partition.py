"""Split a panel's posterior into groups that are independent given the shared parameters.

    log density = common(theta) + sum over groups g of f_g(a_g, seeds_g, theta)

A group is usually one series with its own parameters a_g, but may be several that share them. A variable
is taken to hold one entry for each group if no term of the prior, and no series, reads two of its entries.
That is tested by changing half of the entries at a time, a half for each bit of the group's number, so the
outputs that change spell out whose they are.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pmc_smc.mcmc.settings.panel import Grouping
from pmc_smc.mcmc.target import Target

_NOBODY = -1


@dataclass(frozen=True)
class Partition:
    """Groups with own parameters come first, then one for each series without. `count` stands for none."""

    own: np.ndarray  # (group, parameter): coordinates.
    shared: np.ndarray  # The other coordinates.
    units: np.ndarray  # The group of each series.
    outputs: np.ndarray  # That of each of the target's outputs.
    count: int

    def totals(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values, self.count + 1)[:-1]


def find_partition(target: Target, position: np.ndarray) -> Partition:
    """The split with the most own parameters."""
    base = position.copy()
    base[: target.size] += 1e-3 * np.cos(np.arange(target.size))  # At zero a product hides its factors.
    places = [target.places[variable.name] for variable in target.moved]
    lengths = {length for place in places for length in place.shape if length >= Grouping.fewest_groups}
    n_outputs, before = (
        len(target.function(base)),
        _reached(target, np.zeros(len(target.function(base)), bool)),
    )
    best = np.empty((0, 0), int), np.full(len(before), _NOBODY)
    for length in sorted(lengths, reverse=True):
        own, owners = np.empty((length, 0), int), np.full(len(before), _NOBODY)
        for candidate in _by_group(places, length):
            if (found := _owners(target, base, wider := np.hstack([own, candidate]))) is not None:
                own, owners = wider, found
        best = (own, owners) if own.size > best[0].size else best
    own, (outputs, units) = best[0], np.split(best[1], [n_outputs])
    count = len(own) + np.count_nonzero(units == _NOBODY)
    units[units == _NOBODY] = np.arange(len(own), count)
    outputs[outputs == _NOBODY] = count
    return Partition(own, np.setdiff1d(np.arange(target.size), own), units, outputs, int(count))


def _by_group(places: list[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """Each variable's coordinates as (group, parameter), for each axis of this length."""
    for place in places:
        for axis in np.flatnonzero(np.equal(place.shape, length)):
            yield np.moveaxis(place, axis, 0).reshape(length, -1)


def _reached(target: Target, changed: np.ndarray) -> np.ndarray:
    """The changed outputs but their total, then the series that read one."""
    series = (likelihood.series_in(changed) for likelihood in target.likelihoods)
    return np.concatenate([[False], changed[1:], *series])


def _owners(target: Target, base: np.ndarray, own: np.ndarray) -> np.ndarray | None:
    """The group that reaches each output and each series. None if two groups reach one."""
    before, numbers = target.function(base).copy(), np.arange(len(own))

    def reached(coordinates: np.ndarray) -> np.ndarray:
        changed = np.zeros(len(before), bool)
        for change in Grouping.changes:
            point, unequal = base.copy(), 1 + np.cos(coordinates) / 4  # Equal changes could cancel.
            point[coordinates] += change * unequal * (1 + np.abs(base[coordinates]))
            changed |= target.function(point) != before
        return _reached(target, changed)

    owners = np.where(reached(own), 0, _NOBODY)
    for bit in 1 << np.arange((len(own) - 1).bit_length()):
        is_set, is_clear = (reached(own[numbers & bit == value]) for value in (bit, 0))
        if np.any(is_set & is_clear):
            return None
        owners |= bit * is_set
    return owners if owners.max() < len(own) else None
