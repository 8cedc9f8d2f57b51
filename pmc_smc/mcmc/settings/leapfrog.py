"""The tuning numbers of leapfrog proposals, a record for each file of `leapfrog/`."""

import numpy as np


class Leaping:
    """For `proposal.py`."""

    fewest_coordinates = 10  # With fewer, a mixture fits well, and its proposals cost far less.
    longest_round = 1_600  # Moves that are remembered, for warm-up.
    # Nats. A tuned trajectory swings by about one, and with this many it is rarely accepted.
    widest_swing = 4.0
    refinements = (1, 3, 9)  # Steps in place of one. A wall makes every level fail, so there are few.
    length_jitter = 0.4  # Either way, so that no trajectory keeps returning to its start.
    stretch = 0.3  # Of a step. So small a remainder of the length is shared among the others.
    walk_share = 0.02  # Moves that ignore the gradient, and so can leave a place where it misleads.
    walk_scale = 1.0  # Over the root of the dimension. It is short of the best, to suit a narrow place.
    jump_share = 0.35  # With several modes. The rest are needed within each.


class Skewing:
    """For `skew.py`."""

    skews = np.linspace(-0.7, 0.7, 15)  # The log of a half-normal takes 0.65.
    least_gain = 0.1  # In the log of the fit's measure. Noise adds one over the root of the states.
    most_entangled = 8.0  # That measure. A coordinate above it lies along a ridge, which would be bent.


class Wandering:
    """For `climbing.py`."""

    # A climb takes under ten. On level ground, a metric that still grows is followed only so far.
    most_windows, most_widening = 40, 8
    moves, most_moves = 6, 30  # In a window: enough accepted for a mean, and a bound on all.
    steps, first_step = 4, 0.4  # A quarter turn, if the metric is right.
    grow, shrink = 1.3, 0.4  # They balance when three quarters of the moves are accepted.
    forgiven = 0.5  # The share of a move's gain that may be an error in its energy.
    widest_change = 5.0  # Of an sd, that one probe is trusted to show.
    most_probes = 6  # Along one axis, which covers a change of scale by 15,000.


class Trusting:
    """For `search.py`."""

    first_sd = 0.03  # No scale is known yet, and a probe that is too short is the safer error.
    # Nats over which a gradient is tested: well above the solver's error, yet nearly linear.
    tested_rise = 4.0
    slope_error = 0.5  # The share of that rise, plus one nat, by which the gradient may miss.
    # A gradient may mend as the climb nears the data. It gets a window for each so many coordinates:
    # the more there are, the dearer it is to do without.
    coordinates_per_chance = 20
    # Plus half the root of the dimension: an sd over the posterior that no correction mends.
    largest_bias = 3.0
    faithful = 3.0  # Nats. An approximation so near the filter's estimate judges the starts itself.


class Refitting:
    """For `fitting.py`."""

    # Of a trajectory on a standard normal. At pi / 2 its end would be independent of its start.
    # A little more makes up for the rejections, and much more would slow the mixing of the tails.
    usual_length = 1.9
    moves_per_direction = 8  # With fewer, a covariance is mostly noise.
    steepest = 1e3  # A whitened gradient, usually near 1. A larger one would drown the others in rounding.
    prior_moves = 3.0  # Imaginary ones that agree with the old metric.
    longest = 4.0  # Times the usual length. A direction that is wider still waits for the next metric.
    step_changes = np.geomspace(0.4, 2.0, 25)  # After one round, whose errors speak only of like steps.
    longest_step = 1.5  # Past this, the error in the energy grows much faster than its square.
    most_steps = 128  # In a trajectory, which bounds the cost of a move.
    # An error that the swing does not show comes from kinks, which shorter steps mend, or from a rough
    # gradient, which they do not. So it counts up to this many swings, enough to cut the step to a third.
    most_unexplained = 6.0
    typical_error = 0.8, 1.28  # A quantile of the errors' sizes, and its value for a standard normal.
    ridges = np.geomspace(1e-3, 1e2, 11)  # Times the number of moves: from none to nearly all shrinkage.
    outlying = 5.0  # Median deviations, at which the estimate's gap from the approximation is clipped.


class Scheduling:
    """For `warmup.py`."""

    usual_sweeps = 400  # Of all the rounds in one mode.
    rounds = 40, 80, 160, 400, 800, Leaping.longest_round  # They start short: the climb's metric is close.
    fewest_rounds = 3  # The skew shows in the second, and the third tunes the step for it.
    hopeless = 4.0  # Times the rival's expense. More rounds would not make that up.
    times_in_last_round = 30  # Autocorrelation times. Fewer could not be measured.
    first_step = 1.1  # Over the fourth root of the dimension. On a Gaussian, nine moves in ten then pass.
    negligible = 15.0  # Nats below the largest mass, which leaves room for the approximation's error.
    share_power = 0.5  # Small modes are aimed at more often than their rough mass asks.
    # Times the squared dimension: sweeps for an effective draw, warm-up included, on regressions.
    sweeps_without_gradients = 0.1
    move_cost = 2e4  # Nanoseconds for such a sweep, besides its filter.
    jumps_per_mode = 100  # Sweeps in the last round.
