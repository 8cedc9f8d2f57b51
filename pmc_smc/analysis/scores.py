"""`predictive_scores`: how well a model predicts each observation from those before it.

The score is log p(y_t | y_1..y_{t-1}), averaged over the posterior inside the logarithm. The states
have seen only the past, but the parameters have seen everything, which flatters the score. As in
WAIC, the posterior variance of each increment estimates by how much. This is not leave-one-out: that
would condition on the future too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy import ndimage, special

from pmc_smc.analysis.draws import Draws, select_terms
from pmc_smc.analysis.forward_pass import describing_filter, each_draw
from pmc_smc.machine.progress import Advance, progress
from pmc_smc.variables.labels import Labels, as_one_dataset
from pmc_smc.variables.terms import Term

_LEVEL = 0.975  # The quantile at which a normal interval is made to match Student's.
_FEWEST_DEGREES = 4  # That widens an error by two fifths. More would only follow the luck of one large term.


def predictive_scores(
    point_or_idata: Mapping[str, Any] | xr.DataTree,
    *,
    draws: int = 200,
    var_names: str | Sequence[str] | None = None,
    filter: str | None = None,
    n_particles: int | None = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """One-step-ahead log scores, at a point or over `draws` of a trace's draws. Higher is better.

    Returns
    -------
    log_score
        At each time, the log of the posterior mean of p(y_t | y_1..y_{t-1}, parameters).
    optimism
        At each time, how much of that comes from having fitted the parameters to y_t.
    total, total_se
        The sum of `log_score` - `optimism`, and its standard error, allowing for correlated rows.
    """
    terms, kept = select_terms(model, var_names), Draws(point_or_idata, draws)
    rng, options = np.random.default_rng(random_seed), {"filter": filter, "n_particles": n_particles}
    with progress("Scoring", kept.count * len(terms), progressbar) as advance:
        return as_one_dataset(
            {
                term.name: _score(term, kept, Labels.of(term, len(terms) > 1), options, rng, advance)
                for term in terms
            }
        )


def _score(
    term: Term,
    draws: Draws,
    labels: Labels,
    options: Mapping[str, Any],
    rng: np.random.Generator,
    advance: Advance,
) -> xr.Dataset:
    spec, choice = describing_filter(term, draws, rng, **options)
    shape = term.observed.shape[:2]
    log_sum, means, products = np.full(shape, -np.inf), np.zeros((2, *shape)), np.zeros(shape)
    # The covariance of two independent runs is the variance over the posterior, free of the filter's noise.
    n_runs = 2 if spec.belief.is_noisy and draws.count > 1 else 1
    for count, forward in enumerate(each_draw(term, spec, draws, rng), 1):
        runs = np.array(
            [[forward.run(series, choice).loglik for series in range(shape[0])] for _ in range(n_runs)]
        )
        with np.errstate(invalid="ignore"):
            log_sum, gaps = np.logaddexp(log_sum, np.logaddexp.reduce(runs)), runs - means
            means += gaps / count
            products += gaps[0] * (runs[-1] - means[-1])
        advance(1)
    seen = ~np.isnan(term.observed).all(axis=2)
    log_score = np.where(seen, log_sum - np.log(n_runs * draws.count), 0)
    optimism = np.where(seen, np.where(np.isfinite(products), products, np.inf) / max(1, draws.count - 1), 0)
    corrected = log_score - optimism
    error = np.sqrt(variance_of_total(np.where(seen, corrected, np.nan)))
    pointwise = {"log_score": labels.array(log_score), "optimism": labels.array(optimism)}
    return xr.Dataset(pointwise | {"total": corrected.sum(), "total_se": error})


def variance_of_total(scores: np.ndarray) -> float:
    """Of the sum of (series, row) terms, of which NaN are absent. It is NaN if any is infinite.

    Terms may be correlated over time, within a series or through the panel as a whole, and the larger
    estimate serves.
    """
    present = scores[~np.isnan(scores)]
    if not present.size or np.isinf(present).any():
        return np.nan
    centred = np.nan_to_num(scores - present.mean())
    return max(_long_run_variance(centred), _long_run_variance(centred.sum(axis=0, keepdims=True)))


def _long_run_variance(centred: np.ndarray) -> float:
    """Autocovariances are added while their pairs stay positive (Geyer 1992).

    An estimate from many lags, or from a few large terms, is itself uncertain. It is widened to Student's t,
    with the degrees of freedom that match its own variance (Satterthwaite 1946).
    """
    products, count = lagged_products(centred), np.count_nonzero(centred)
    pairs = np.minimum.accumulate(products[::2] + products[1::2]).clip(0)
    if not (variance := max(2 * pairs.sum() - products[0], products[0])):
        return 0.0
    lag_share = float(np.clip((4 * np.count_nonzero(pairs) - 1) / count, 1 / count, 0.5))
    width = round(2 * variance / products[0] - 1)  # Terms farther apart are nearly independent.
    sums = ndimage.uniform_filter1d(np.pad(centred, ((0, 0), (width, width))), width)
    excess_kurtosis = width * (np.sum(sums**4) / np.sum(sums**2) ** 2 - 3 / count)  # Of the total.
    degrees = max(1 / (lag_share + max(excess_kurtosis, 0) / 2), _FEWEST_DEGREES)
    # Centring takes a share of each autocovariance away.
    return variance / (1 - lag_share) * (special.stdtrit(degrees, _LEVEL) / special.ndtri(_LEVEL)) ** 2


def lagged_products(values: np.ndarray) -> np.ndarray:
    """The sum of x[s, t] x[s, t + lag] over series and rows, for lags up to twice the rows less one."""
    n_rows = values.shape[1]
    spectrum = np.sum(np.abs(np.fft.rfft(values, 2 * n_rows)) ** 2, axis=0)
    return np.pad(np.fft.irfft(spectrum, 2 * n_rows)[:n_rows], (0, n_rows))
