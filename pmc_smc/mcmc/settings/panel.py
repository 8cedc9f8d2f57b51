"""The tuning numbers of large panels, a record for each file of `panel/`."""

import numpy as np


class Grouping:
    """For `partition.py`."""

    fewest_groups = 8  # With fewer, their parameters mix as well among the shared ones.
    changes = (2.0, -2.0)  # Times 1 + |value|: far enough each way to cross a kink, such as max(a, 0).


class Carrying:
    """For `conditionals.py`."""

    # In sds: the three-point Gauss-Hermite rule, which fits the bulk and not just the peak.
    reach = np.sqrt(3)
    widest = 4.0  # A new sd over the old one, where the log density is flat.


class GroupSteps:
    """For `proposals.py`."""

    # The first leaves squares nearly independent.
    correlations = np.array([-0.4, 0.2, 0.6, 0.85, 0.95, 0.99])
    # A few degrees would miss a Gaussian's shell in many dimensions.
    least_degrees, degrees_per_parameter = 4, 2
    # A share of the moves, to leave a tail; and the range of their sds.
    walks, walk_lengths = 0.05, (0.3, 2.4)
    # A share of the moves that take the Gaussian to be so much wider, for a tail that warm-up has not seen.
    stretched, stretch = 0.15, 2.0
    # Shares of a group's moves, if it has one mode and if it has several.
    leaps, leaps_among_modes = 0.03, 0.5
    # Seeds of a group that a move renews. Among thousands some are lucky, and must not hold the parameters.
    renewed = 0.7
    acceptance_bounds = (0.08, 0.25, 0.55)  # Steps get two rungs shorter, one, stay, or get one longer.
    worth = 20  # Draws for each coordinate that a fit counts as, if all its proposals are accepted.


class OwnClimb:
    """For `own_fitting.py`."""

    settled_move, settled_scale = 1.0, 0.7  # Newton's method ends: in sds, and in the log of an sd.
    settled_share = 0.995  # Of the groups. Noise keeps a few from ever settling.
    most_steps = 30  # Enough for a trust region to cross any scale.
    first_sd = 0.3  # Newton's steps soon correct it.
    narrowest = 0.3  # Of an sd, after one step. A far point on a steep wall overstates the curvature.
    first_radius, radius_growth = 3.0, 3.0  # Of a trust region, in sds.
    # For interpolating along theta: in sds, and on a transformed scale.
    axis_step, largest_log_step = 1.5, 1.5
    moves_to_settle = 2  # After a fit. Each is nearly an independent draw.
    drawn_starts, start_spread = 3, 2.0  # Besides mirror images; and their sd over that of the groups.
    apart = 3.0  # Sds between two modes. A heavy tail reaches a nearer one.
    negligible, share_power = 9.0, 0.7  # Nats below the largest mass; small modes are proposed more often.
    probes, thrown = 3, 4.0  # Pairs of steps in theta, and the ratio of squared changes that tells.
    wide_share = 0.1  # Of the leaps of a group that has several modes.


class SharedClimb:
    """For `shared_fitting.py`."""

    points_per_coefficient, spare_points = 1.7, 12  # A little over the fewest that fix a quadratic.
    most_steps, own_steps = 40, 3  # The second is after each of the first.
    after_failure = 0.7  # The largest share of its width that the next quadratic keeps.
    no_move = 0.5  # In sds.
    heating = (1 / 16, 9.0)  # The most that the temperature changes by in a step.


class Tiers:
    """For `filter_choice.py`."""

    piloted, tier_growth = 8, 12  # Series of a tier, and the ratio of one tier's end to the last one's.
    first_load = 3.0  # See `Gauge`. It keeps each series' own noise well below what would reject its moves.
    load_growth, most_choices = (2, 6), 5  # The first is squared, since a count grows as about its root.
    noise_points = 3  # Each sums over all the series, so a few are enough.
    ranking_runs, referee_particles = 4, 64  # They only rank, and the pilots look closer.
    largest_gap = 10.0  # Between two estimates of one series. A larger one says no more.
    tolerable = 1.0  # A variance in an acceptance ratio, which then accepts 6 in 10 of a perfect proposal.


class PanelPlan:
    """For `warmup.py`."""

    most_shared = 64  # A quadratic in so many coordinates takes 3,600 passes to fit.
    most_searches, same_mode = 3, 10.0  # The second is a distance from a peak, in radii of its bulk.
    windows_at_the_top = 2  # The fewest that give a mode its shape.
    # A scanned group's mode may go unknown if it lies so many nats below another.
    groups_scanned, minor = 8, 3.0
    pilot_points, rough_points = 16, 6  # As in the general warm-up.
    rounds, times_in_last_round = (64, 160, 320, 640, 1280), 25  # Sweeps, and autocorrelation times.
    groups_watched, most_columns = 16, 0.9  # The second is a quantile: the largest time is mostly chance.
    moves_per_coordinate = 30  # In the last round. A shorter one may not have met its slowest direction.
    most_fitted = 200  # States of each group.
    most_repeats, most_sweeps = 4, 30  # Of shared moves in a sweep, and in a draw. More would hardly help.
    # In autocorrelation times of the tails. With less, some of thousands of R-hats would be high.
    thinning = 0.5
    shared_tails = 0.55  # The shared parameters have few R-hats, so their tails may be as thin as in any fit.
