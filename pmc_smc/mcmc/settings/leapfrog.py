"""The tuning numbers of leapfrog proposals, a record for each file of `leapfrog/`."""

import numpy as np


class Leaping:
    """For `proposal.py`."""

    fewest_coordinates = 10  # With fewer a mixture is tried first: it mostly fits, and compiles nothing.
    longest_round = 1_600  # Moves that are remembered, for warm-up.
    # Nats. A tuned trajectory swings by about one, and with this many it is rarely accepted.
    widest_swing = 4.0
    refinements = (1, 3, 9)  # Steps in place of one. A wall makes every level fail, so there are few.
    length_jitter = 0.35  # Either way, so that no trajectory keeps returning to its start.
    stretch = 0.3  # Of a step. So small a remainder of the length is shared among the others.
    # The longest steps of a walk, over the root of its dimension, and how much shorter the shortest are.
    walk_scale, walk_range = 2.8, 4.0
    jump_share = 0.35  # With several modes. The rest are needed within each.


class Skewing:
    """For `skew.py`."""

    skews = np.linspace(-0.7, 0.7, 15)  # The log of a half-normal takes 0.65.
    least_gain = 0.1  # In the log of the fit's measure. Noise adds one over the root of the states.
    knee = 1.0  # In sds of the scale. A lower one would be a wall, and a higher one leave a longer arm.
    most_entangled = 8.0  # That measure. A coordinate above it lies along a ridge, which would be bent.


class Walking:
    """For `walking.py`."""

    # Shares of the moves. As a rule, a few walks leave a place where the gradient misleads. Where they must
    # do the work, some thirty give an effective draw.
    usual_share, share_if_misled = 0.02, 0.85
    most_coordinates = 5  # A walk slows in proportion to their number.
    if_unbounded = 3  # Such a variable ranks with a bounded one of this many times its size.
    least_spread = 0.05  # Of the metric, for a chain that has hardly moved.
    leg, most_legs = 60, 8  # Walks in a stretch of the search for missed mass. They go two or three sds.
    unlikely = 5.0  # Nats below a usual state. The few coordinates seldom take the density lower.
    suspects, repeats = 3, 4  # Trials with the largest errors, and fresh estimates at each.
    # Nats more than the usual error: enough to look further, and to visit a place fifty times too seldom.
    least_gap, largest_gap = 1.0, 4.0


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
    # More makes up for the rejections and for a slow tail. Much more would slow the mixing of the squares.
    usual_length = 2.1
    correlation = -0.45  # Of the ends of such trajectories.
    moves_per_direction = 8  # With fewer, a covariance is mostly noise.
    steepest = 1e3  # A whitened gradient, usually near 1. A larger one would drown the others in rounding.
    prior_moves = 3.0  # Imaginary ones that agree with the old metric.
    least_pull = 0.7  # Of its mean. A lower one is noise, from a few steep gradients.
    # The least that is not noise, and the most that leaves a step about right. Length makes up the rest.
    stretches = 1.05, 1.4
    longest = 3.0  # Times the usual length. A direction that is wider still waits for the next metric.
    step_changes = np.geomspace(0.4, 2.5, 25)  # After one round, whose errors speak only of like steps.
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

    usual_sweeps = 450  # Of all the rounds in one mode.
    rounds = 40, 80, 240, 600, Leaping.longest_round  # They start short: the climb's metric is close.
    fewest_rounds = 3  # The skew shows in the second, and the third tunes the step for it.
    hopeless = 4.0  # Times the rival's expense. More rounds would not make that up.
    times_in_last_round = 60  # Autocorrelation times. Fewer could not be measured.
    first_step = 1.1  # Over the fourth root of the dimension. On a Gaussian, nine moves in ten then pass.
    negligible = 15.0  # Nats below the largest mass, which leaves room for the approximation's error.
    share_power = 0.5  # Small modes are aimed at more often than their rough mass asks.
    # Times the squared dimension: sweeps for an effective draw, warm-up included, on regressions.
    sweeps_without_gradients = 0.1
    move_cost = 2e4  # Nanoseconds for such a sweep, besides its filter.
    # A mixture's autocorrelation time, and its nanoseconds for an effective draw, past which gradients are
    # tried. Their own time is a few sweeps, each as dear as three, and they take seconds to compile.
    slow_time, worth_compiling = 12.0, 2e6
    must_save = 2.0  # Their time is the more likely to be underrated, for a tail that they have not seen.
    quickest_time = 0.45  # Of a Gaussian coordinate's mean.
    jumps_per_mode = 100  # Sweeps in the last round.
