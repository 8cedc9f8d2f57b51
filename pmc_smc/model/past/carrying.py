"""Integrate over missing lags, by carrying the past observations in the state.

While every lag is known, `y_past` is a block of `DATA` columns, and a filter sees a covariate. Otherwise the
state at row t gains the hidden entries h = (y_t, y_{t-1}, ..., y_{t-k}). The last step of a row shifts them,
and puts in front the observation or, where that is missing, a draw from p(y_t | x_t, h, its seen part).
This is an ordinary state-space model with the same likelihood. It is linear Gaussian if the first one is so
in the state and the lags together. With nothing seen, it is the model's simulator.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from pmc_smc.model.description import Description, RandomMap, leaves, observed_leaves
from pmc_smc.model.lowering.draws import noise_of
from pmc_smc.model.structure import gaussian_form
from pmc_smc.symbolic.calculus import depends_on, is_affine
from pmc_smc.symbolic.expr import NOISE, ZERO, Expr, Source, equal, every, leaf, where
from pmc_smc.symbolic.matrices import as_array, elementwise, inverse, product, substituted, without_missing


def carrying(model: Description) -> Description:
    """The same model, with its lags as hidden states after the others."""
    if model.observation is None:
        raise NotImplementedError(
            "A missing value that serves as a lag must be drawn, but `observation` has no compiled sampler. "
            "Write it as an expression of common distributions, or fill in the missing rows."
        )
    register = _Register(model)
    initial, before = model.initial.given(register.at_the_start), register.before
    return replace(
        model.given(register.after),
        layout=replace(model.layout, hidden=len(register.hidden)),
        initial=replace(initial, values=np.append(initial.values, register.start), probabilities=None),
        transition=register.moved(model.transition),
        proposal=model.proposal and register.moved(model.proposal),
        log_proposal=register.log_move(model.log_proposal),
        lookahead=None if model.lookahead is None else substituted(model.lookahead, before).item(),
        derive_log_transition=partial(_log_transition, model),
    )


def _log_transition(model: Description) -> Expr | None:
    return _Register(model).log_move(model.log_transition)


class _Register:
    """The hidden states, and what stands for `y_past` at the start, `before` a move and `after` it."""

    def __init__(self, model: Description) -> None:
        assert model.lags is not None
        self.model, self.lags = model, model.lags
        self.kept, size = model.lags.kept, model.layout.size
        self.hidden = leaves(Source.STATE, int(self.kept.sum()), size)
        self.table = as_array(np.zeros(self.kept.shape))
        self.table[self.kept] = self.hidden
        lags, presample = model.lags.leaves, model.lags.presample
        first = leaves(Source.PARAMETER, lags.shape, presample.column)[::-1]
        self.start = np.vstack([first, first[-1:]])[self.kept]
        self.at_the_start, self.before, self.after = (
            dict(zip(lags.flat, values.flat, strict=True))
            for values in (first, self.table[:-1], self.table[1:])
        )

    def _shifted(self, newest: np.ndarray) -> np.ndarray:
        shifted = np.vstack([newest, self.table[:-1]])[self.kept]
        return elementwise(where, self.lags.ends_row, shifted, self.hidden)

    def moved(self, move: RandomMap) -> RandomMap:
        """A move of the model's own states, and then of the hidden ones."""
        assert self.model.observation is not None
        move, sensor = move.given(self.before), self.model.observation
        own_noise = {
            z: leaf(source, z.value[1] + len(noise_of(move.values, source)))
            for source in NOISE
            for z in noise_of(sensor.values, source)
        }
        drawn = replace(sensor, values=_completed(sensor)).given(
            self.before | own_noise | dict(zip(self.model.states, move.values, strict=True))
        )
        values = np.append(move.values, self._shifted(drawn.values))
        return RandomMap(values, move.correlated + drawn.correlated)

    def log_move(self, density: Expr | None) -> Expr | None:
        """From the log `density` of a move of the model's own states. The shift is a point mass."""
        if density is None:
            return None
        model, (observed, seen) = self.model, observed_leaves(self.model.n_observed)
        new = leaves(Source.OTHER, len(self.hidden), model.layout.size)
        newest = new[: model.n_observed]
        of_seen = model.at(model.log_observation, leaves(Source.OTHER, model.layout.size))
        of_all = substituted(of_seen, dict(zip(observed, newest, strict=True)) | dict.fromkeys(seen, 1))
        of_missing = where(self.lags.ends_row & ~every(seen), of_all.item() - of_seen.item(), 0)
        follows = every(map(equal, new, self._shifted(newest), strict=True))
        return substituted(where(follows, density + of_missing, -np.inf), self.before).item()


def _completed(sensor: RandomMap) -> np.ndarray:
    """The observation, with each missing component drawn given those that are seen.

    Only normal components can be dependent and yet be missing alone. For them, a draw y* of the whole becomes
    a conditional draw as y* + R[:, seen] R[seen, seen]^-1 (y - y*)[seen], where R is their covariance.
    """
    (observed, seen), drawn = observed_leaves(len(sensor.values)), sensor.values.copy()
    normal = [is_affine([value], NOISE) and not depends_on([value], {Source.UNIFORM}) for value in drawn]
    if sum(normal) > 1 and (gaussian := gaussian_form(replace(sensor, values=drawn[normal]))):
        covariance = gaussian.covariance
        if any(entry is not ZERO for entry in covariance[np.tril_indices(sum(normal), -1)]):
            surprise = elementwise(where, seen[normal], (observed - drawn)[normal], 0)
            pull = product(inverse(without_missing(covariance, seen[normal])), surprise)
            drawn[normal] += product(covariance, pull)
    return elementwise(where, seen, observed, drawn)
