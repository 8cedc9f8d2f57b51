"""The tuning numbers of the search for modes, a record for each stage of `adaptation/`."""

import numpy as np


class Starting:
    """For `starting.py`."""

    # Many cheap tries find a start sooner than a few costly ones.
    attempts, particles_in_attempts = 400, 1_024
    # More particles are tried first, unless a run takes these nanoseconds.
    particle_growth, most_particles, costliest_run = 4, 16_384, 5e7
    log_steps = (-2.0, 1.5)  # No scale is known yet, so steps run from a seventh of a unit to over four.
    relative_share = 0.3  # Of the steps, which are in units of the coordinate's own size.


class Searching:
    """For `search.py`."""

    fewest_rows, row_growth = 40, 5  # From one stage to the next, a mode narrows by half or a little more.
    # On few rows the posterior may be improper, so that a climb would never end, and most modes will fade.
    most_early_windows, most_early_modes = 15, 6
    most_modes = 48  # Four labels make 24 modes, and five signs 32.
    leap = 5.0  # Nats that a leap must gain, beyond the density's own spread.
    narrower = 0.1  # The steps after a leap, which are soon lengthened if they can be.
    most_passes = 6  # Over a panel's blocks, whose modes depend on one another.


class Climbing:
    """For `climbing.py`."""

    visits_per_axis = 10  # In a window: enough to tell a step that is accepted from one that is not.
    settled_step = 3.0  # The log of a step's change in a window. A step that is right changes less by chance.
    stuck, running = 0.1, 100.0  # Changes of a step in a window, after one move at most, or eight at least.
    turned_steps = (0.7, 10.0)  # Limits on the stretch of an axis, since a window's path is short.
    settled_share = 0.9  # Of the axes. Among many, a few steps always change by chance.


class Exploring:
    """For `exploring.py`."""

    # Nanoseconds, by the cost model, for draws and again for scans. Cheap filters get more than the fewest.
    effort = 1.5e6
    draws, scanned = (24, 256), (14, 64)  # The fewest and the most: in all, and along each axis.
    refined_per_row = 25  # Points that scans may add. A periodogram takes about five for each row.
    scan_effort, least_refined = 5e9, 2_000  # Nanoseconds that they may take, unless that buys fewer points.
    # Nats that no peak of mere noise gains; points to check its side lobes.
    decisive, refined_again = 15.0, 300
    most_peaks = 48  # Of one scan, the highest first, that serve as starts.
    variations = 8  # Of each coordinate at an extreme of a scan: enough to come near the best phase.
    clear_sign = 2.0  # Sds from zero. Nearer, the mirror image lies in the same mode.
    # Times a signed coordinate: where its scan looks for a rough twin.
    through_zero = np.linspace(-1.5, 0.5, 6)
    neighbours = 3  # Known modes with which a new one is compared.
    tested_share = 0.35  # Of the draws' number: how many starts, the highest first, get a hill-valley test.
    on_the_way = np.array([0.5, 0.8])  # From a mode to a start. The second finds a narrow mode by a wide one.
    between_modes = np.linspace(0.1, 0.9, 5)  # Where a valley is looked for. Each costs a filter run.
    valley = 2.0  # Nats. A random walk crosses a shallower one unaided.
    # Nats below the largest mass, and one more a coordinate, as a climb's measure is rough.
    negligible = 10.0
    noise_margin = 2.0  # Times a filter's noise, added to both.
    repeats = 4  # Estimates that measure a peak's height and noise.
    patience = 2  # Climbs in vain that are allowed for each mode.
    # What a climb from a high start counts as. Those on a curved ridge must not crowd out another mode.
    high_start = 0.2
    own_radius = (
        3.0  # Times the radius that holds most of a Gaussian. A mode's own states lie well within it.
    )
    steep = 6.0  # Nats. A fall of so much on both sides, over one sd, shows that sd to be far too large.
    # Of the way from the nearest mode: the farther a start, the farther its own mode may be.
    first_step = 0.03
    hope = 15.0  # A climb is given up if this many times its latest rise would still leave it negligible.


class Scanning:
    """For `scanning.py`."""

    least_turn = 0.5  # Nats. The likelihood must turn back by this much, beyond its noise, to make a peak.
    noise_margin = 3.0  # Times the mean gap between two estimates. Noise alone seldom turns by so much.
    noise_window = 5  # Neighbouring points whose gaps are averaged.
    # A filter with such gaps has collapsed. Its noise has heavy tails, and would pass for peaks.
    hopeless = 10.0
    noiseless = 0.05  # If no gap is larger, one estimate serves for two.
    resolved = 3  # Points from a peak to the next valley.
    # Points on each side of an unresolved peak, so that chance does not end the refinement.
    refined_around = 6
    sharp = 10.0  # Nats from a peak down to a neighbouring point.
    rugged = 4  # Valleys. Signs and labels make fewer.
    baseline_window = 41  # Points: several peaks' width, so that one peak does not move their median.
    extremes = 2  # Peaks, and as many troughs.
    # Nats. A cycle that costs this much makes peaks of about 8, which stand out of a filter's noise.
    push = 30.0
    flat_share = 0.9  # An axis is flat if so many of its points lie less far down than that.
    points_if_flat = 50  # Under a wide prior on a period, only some fall where its peaks crowd.
    most_halvings = 30  # Of the spacing. So many resolve a billionth of the axis.


class Scattering:
    """For `starts.py`."""

    knots, fine_knots = 33, 513  # Where the prior is evaluated along an axis, and where it is interpolated.
    prior_power = 0.5  # Flattens the prior, so that a mode in its tail is tried too.
    # How far an axis is followed under a flat prior: on a log scale, and on a plain one.
    log_reach, plain_reach = 12.0, 100.0
    most_images = 600  # Enough for every exchange among 30 coordinates.
    most_signs = 7  # With more signs than this, only runs of them are flipped, such as a whole vector's.
    deepest_prior = -1e3  # Nats. Below this a density is zero anyway.
