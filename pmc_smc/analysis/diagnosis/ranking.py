"""`compare`: rank models of the same data by how well they predict each row from those before it.

The difference of two totals is a sum over rows. Under a wrong model its terms are correlated in time, and in
a panel across the series, so its standard error comes from their autocovariances, as in Diebold and
Mariano's (1995) test.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy import optimize, special

from pmc_smc.analysis.draws import Draws, select_terms
from pmc_smc.analysis.filtering import filter_states
from pmc_smc.analysis.scores import predictive_scores, variance_of_total
from pmc_smc.variables.terms import Term

# Vehtari, Gelman and Gabry (2017) find WAIC unreliable where a row's penalty is larger.
_LARGEST_SOUND_OPTIMISM = 0.4
# With p effective parameters and S draws from a normal posterior, the penalty has a Monte Carlo variance of
# 2p / S, and the total score one of p / 2S.
_VARIANCE_A_PARAMETER = 2.5
_FEW_ROWS, _SMALL_DIFFERENCE = 100, 4  # As in `az.compare`: below these, `dse` is itself uncertain.


def compare(
    fits: Mapping[Any, tuple[Any, pm.Model]],
    *,
    draws: int = 200,
    var_names: str | Sequence[str] | None = None,
    n_particles: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """A table like `az.compare`'s, best first, from `{"name": (trace, model), ...}` on the same data.

    It rests on `predictive_scores`, whose keywords it takes. A point may stand for a trace. Only state-space
    variables are scored, and rows that any model's diffuse start uses up are left out.

    Returns
    -------
    rank, elpd, se, p
        The place, from 0; the total one-step log score less its optimism; its standard error; that optimism.
    elpd_diff, dse, p_worse
        `elpd` less the best model's, its standard error, and the normal probability that it is negative.
    weight
        Of the mixture of the one-step forecasts that scores best.
    diag_diff, diag_elpd
        Empty, or why `dse` or `elpd` is to be taken as rough.
    """
    pairs = fits.values() if isinstance(fits, Mapping) else [None]
    if not all(isinstance(p, tuple | list) and len(p) == 2 and isinstance(p[1], pm.Model) for p in pairs):
        raise TypeError('A trace does not hold its model. Give {"name": (trace, model), ...}.')
    if len(fits) < 2:
        raise ValueError("There is nothing to compare. Give two fits or more, or use predictive_scores.")
    terms = _on_the_same_data({name: select_terms(model, var_names) for name, (_, model) in fits.items()})
    rng = np.random.default_rng(random_seed)
    options = {"draws": draws, "n_particles": n_particles, "random_seed": rng, "progressbar": progressbar}
    scored = [[_Scores.of(term, fits[name][0], options) for term in terms[name]] for name in fits]
    # For each variable, arrays as (model, series, row), with NaN in the rows that do not count.
    scores, optimisms = [], []
    for each in zip(*scored, strict=True):
        counts = np.all([one.counts for one in each], axis=0)
        scores.append(np.where(counts, [one.corrected for one in each], np.nan))
        optimisms.append(np.where(counts, [one.optimism for one in each], np.nan))
    flat, optimism = (np.hstack([x[:, ~np.isnan(x[0])] for x in arrays]) for arrays in (scores, optimisms))
    if not np.isfinite(elpd := flat.sum(axis=1)).any() or not flat.size:
        raise ValueError("No model gives these data a score. Check each with `diagnose`.")

    best, p = int(np.argmax(elpd)), optimism.sum(axis=1)
    noise = _VARIANCE_A_PARAMETER * np.abs(p) / [Draws(trace, draws).count for trace, _ in fits.values()]
    is_other, difference = np.arange(len(fits)) != best, elpd - elpd[best]
    with np.errstate(all="ignore"):
        se = np.sqrt(noise + sum(np.array([variance_of_total(one) for one in x]) for x in scores))
        spread = sum(np.array([variance_of_total(one - x[best]) for one in x]) for x in scores)
        dse = np.where(is_other, np.sqrt(spread + noise + noise[best]), 0)
        p_worse = np.where(difference == -np.inf, 1, special.ndtr(-difference / dse))
    close = np.where(difference > -_SMALL_DIFFERENCE, f"|elpd_diff| < {_SMALL_DIFFERENCE}", "")
    unsound = (optimism > _LARGEST_SOUND_OPTIMISM).sum(axis=1)
    columns = {
        "elpd_diff": difference,
        "dse": dse,
        "p_worse": p_worse,
        "diag_diff": np.where(is_other, f"N < {_FEW_ROWS}" if flat.shape[1] < _FEW_ROWS else close, ""),
        "diag_elpd": [f"{n} optimism > {_LARGEST_SOUND_OPTIMISM}" if n else "" for n in unsound],
        "p": p,
        "elpd": elpd,
        "se": se,
        "weight": _stacking_weights(flat),
    }
    table = pd.DataFrame(columns, list(fits)).sort_values("elpd", ascending=False, kind="stable")
    table.insert(0, "rank", range(len(table)))
    return table


@dataclass(frozen=True)
class _Scores:
    """One variable's, as (series, row)."""

    corrected: np.ndarray
    optimism: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, term: Term, source: Any, options: dict[str, Any]) -> _Scores:
        options, seen = options | {"var_names": term.name, "model": term.model}, ~np.isnan(term.observed)
        result = predictive_scores(source, **options)
        score, optimism = (result[name].values.reshape(seen.shape[:2]) for name in ("log_score", "optimism"))
        counts = seen.any(axis=2)
        if term.spec.description.diffuse:
            options.update(draws=1, quantiles=())
            forecasts = filter_states(source, **options)["forecast_mean"]
            counts &= ~(seen & np.isnan(forecasts.values.reshape(seen.shape))).any(axis=2)
        return cls(score - optimism, optimism, counts)


def _on_the_same_data(terms: Mapping[Any, list[Term]]) -> dict[Any, list[Term]]:
    """Each model's variables, in the order of the first model's. Their names need not agree."""
    first, wanted = next(iter(terms.items()))
    ordered: dict[Any, list[Term]] = {}
    for name, own in terms.items():
        left, ordered[name] = list(own), []
        for term in wanted:
            for match in [t for t in left if np.array_equal(t.observed, term.observed, equal_nan=True)][:1]:
                left.remove(match)
                ordered[name].append(match)
        if left or len(own) != len(wanted):
            shapes = [[term.observed.shape for term in each] for each in (wanted, own)]
            raise ValueError(
                f"{first!r} and {name!r} observe different data, of (series, rows, components) {shapes[0]} "
                f"and {shapes[1]}. Give each the same values in one layout; a `presample` is not scored."
            )
    return ordered


def _stacking_weights(scores: np.ndarray) -> np.ndarray:
    """They maximise the log score of the mixture (Yao, Vehtari, Simpson and Gelman 2018)."""
    densities, count = np.exp(scores - scores.max(axis=0)), len(scores)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        # The sum in place of a constraint: at the minimum, the weights add up to 1.
        mixture = weights @ densities
        return weights.sum() - np.log(mixture).mean(), 1 - (densities / mixture).mean(axis=1)

    bounds = [(np.finfo(float).eps, 1)] * count
    weights = optimize.minimize(loss, np.full(count, 1 / count), jac=True, bounds=bounds, tol=1e-12).x
    return np.round(weights / weights.sum(), 12)
