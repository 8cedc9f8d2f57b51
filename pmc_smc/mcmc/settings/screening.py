"""The tuning numbers of screened proposals, a record for each job in `screening/`."""

import numpy as np


class Screening:
    """For the proposals."""

    # Nanoseconds for a run of so many particles. Below it the compiled chain is faster, warm-up and all.
    costly_run, usual_particles = 5e6, 256
    most_coordinates = 30  # With more, too few of a mixture's draws are accepted.
    python_cost = 1e5  # Nanoseconds that Python adds to a height.
    usual_sweeps = 300  # Of warm-up.
    steps = 5, 200  # The range of their number. The most bounds the cost of a proposal.
    optimism = 2.0  # A chain mixes this much slower than the points that its mixture was fitted to predict.
    longest_stay = 30.0  # Steps at one point, after which a walk has surely left it.
    walk_share, walk_scale = 0.2, 2.0  # Walks leave a place that the mixture seldom proposes.
    # Short walks that skip the surrogate, and so can enter a place where it fails.
    blind_share, blind_scale = 0.02, 0.5


class Scoring:
    """For the search."""

    budget, usual_steps, starts = 1e10, 15, (6, 24)  # Nanoseconds, and the range of the starts that they buy.
    drawn_for_a_start = 4  # The highest is taken, since the moment filter loses the data at some.
    vague = 1.5  # Times 1 + |coordinate|. A wider prior says nothing of the scale.
    # In spreads, in conditional sds and in spreads. Quadrature leaves steps of 0.001 nats to be spanned.
    first_nudge, nudge, widest_nudge = 1e-3, 0.2, 0.05
    longer, shorter, most_changes = 2.0, 0.3, 5  # Of a step, in its line search.
    most_steps, enough = 60, 0.05  # The second is a step's gain in nats, far less than the correction's.
    same_top = 1.0  # Sds past a Gaussian's shell.
    negligible = 25.0  # Nats below the highest top, which leaves room for the moment filter's error.
    usual_tops = 6  # Each takes draws and filter runs, so further ones are kept only if they have mass.


class Pooling:
    """For the mixture."""

    draws, draws_per_coordinate = 150, 25  # In a round.
    kept_rounds = 10  # Earlier ones came from poorer mixtures.
    # The ESS at which a fit may be made, suits a design for the correction, and suits the chain.
    least_ess_per_coordinate, rough_ess_per_coordinate, final_ess_per_coordinate = 4, 12, 60
    powers = 0.7 ** np.arange(30)  # That temper the weights.
    least_share = 0.01  # Beside the largest mode's. A mode is never dropped, as a correction may raise it.
    share_power = 0.4  # So such a mode gets one filter run in seven.


class Correcting:
    """For the filter runs."""

    runs, runs_per_coordinate = 25, 4  # In a round. Its slopes then err by a quarter of the noise's variance.
    reach = 4.0  # Of the correction, in sds past a Gaussian's shell.
    most_by_rows = 5.0  # Nats: several times their part's sd over a posterior.
    most_rounds, settled = 8, 1.5  # The second is the distance, in sds, by which a round may move the mean.
    most_growths, noisy = 3, 2.0  # Each is fourfold, while the estimate has this variance.
    least_finite = 0.8  # The share of a round's runs that must not fail.
    outlying = 4.0  # Median deviations.
    most_last_rounds, good_fit = 3, 0.5  # The second is a variance that the filter's noise does not explain.
    # With that much, a mixture that is fitted to thousands of runs does better. It gets harder to fit.
    poor_fit, poor_fit_per_coordinate = 1.0, 0.25
