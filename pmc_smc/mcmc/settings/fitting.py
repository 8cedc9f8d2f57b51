"""The tuning numbers with which warm-up fits the proposals, a record for each stage of `adaptation/`."""


class Planning:
    """For `warmup.py`."""

    draw_overhead = 1.4e5  # Nanoseconds that PyMC spends on a draw, its set-up included.
    # Effective draws for each draw. With fewer, two chains of PyMC's default length would often fail R-hat.
    least_share, least_share_if_costly, costly_sweep = 0.6, 0.42, 5e6
    least_share_of_squares = 0.27
    overrelaxed_correlations = (-0.5, 0.18)  # Of a parameter and of its square, across an accepted move.
    # In a draw. Under hopeless noise, more would only delay the warning.
    most_sweeps, most_sweeps_in_vain = 1_000, 30
    most_climbs, hides_a_slope = 6, 2.5  # The second is a mean gap between two log-likelihood estimates.
    hopeless_gap = 20.0  # Such a gap, after all those climbs with more and more particles.
    most_restarts = 2  # Each repeats the whole search.
    sweeps_per_coordinate = 400  # What warm-up usually takes. It only spreads the work over the tuning draws.
    # For each draw, what no particle count changes: nanoseconds of Python, and earlier runs.
    fixed_work, runs_spent = 3e5, 0.3
    usual_draws = 1_000  # Among which warm-up's cost is shared.
    noisier = 2  # A filter that needs this many times the particles has misled the last round.


class Weighing:
    """For `mode_fitting.py`."""

    first_rounds = 4  # Later ones grow, and drop the modes that have no mass.
    fewest_rounds, most_rounds, round_growth = 6, 11, 1.5  # The last is some 17 times as long as the first.
    most_trials = 4_000  # No further round follows one of this length.
    # The importance weights' ESS, as a share of the trials, at which a fit is good. Less under noise.
    even = 0.45
    # A curved mode reaches that before its arms are covered, so rounds under these nanoseconds aim higher.
    even_if_cheap, cheap_round = 0.7, 2e7
    trials, trials_per_coefficient = 40, 4  # For each mode in a round.
    # Effective trials for each coefficient. With fewer, a quadratic is regressed on their heights.
    enough = 2
    exploring = 0.25  # The weight of the defensive components while the fit is poor.
    negligible = 9.0  # Nats below the largest mass: one draw in 8,000.
    minor = 3.0  # Nats below the largest mass. No round is run for the sake of such a mode.
    noise_margin = 3.0  # Times a filter's noise, added to that.
    # Small modes are proposed more often than their mass asks, lest a chain stick in one that was underrated.
    share_power = 0.7
    states_per_coefficient = 6  # Effective states that a mode needs before they replace its fit.


class Refining:
    """For `trial_fitting.py`."""

    most_regressions = 7  # Each can move the mean by three sds, and the climb ended near the mode.
    escaped = 0.08  # A chain has left its mixture if it stays where under this share of the proposals fall.
    noisy = 1.0  # Past this variance, a regression may lose the chain.
    good_weights = 0.15  # Their effective size, as a share of their number.
    exploring, refining = 0.4, 0.25  # The defensive components' weight: large while the fit may lack a tail.
    surprising = 0.03  # A share of the importance weight that no one point should have.
    optimism = 1.9  # A chain mixes this much slower than the points that it was fitted to predict.
    # Autocorrelation times. The last round must have seen the tails.
    times_in_round, times_in_last_round = 25, 60
    locating_round, trials_per_coefficient = 35, 3  # A regression's trials: a fixed number, and these.
    round_growth = 1.4  # Each round should add about as many trials as the fit can use.
    early_share, late_share = 0.7, 0.2  # The least share of independent proposals, from which the fits learn.
    ess_per_coefficient = 4  # The ESS that importance weights need before a mixture is fitted to them.
    early_rounds = 2  # Refinements in which the fit is still rough, and most moves are spent on it.
    short_rounds, early_stretch, late_stretch = 3, 1.5, 4  # Slow mixing lengthens a round, more so once late.
    walk_time = 3  # Plus one a coordinate. A chain that mixes faster than this owes it to the mixture.
    most_slowing = 3  # A predicted autocorrelation time is believed up to this many times the measured one.


class Regressing:
    """For `surrogate.py`."""

    highest_degree, most_terms = 5, 230  # More terms would cost as much to evaluate as a small filter.
    # Rates per sd. A stronger warp overflows, and a zero one divides by zero.
    warp_passes, longest_warp_step, strongest_warp, weakest_warp = 5, 0.8, 4.0, 1e-4
    reach = 3.0  # How far the trusted ball extends past a Gaussian's shell, in sds.
    scoring_passes, terms_per_point = 4, 0.5  # With more terms a point, leaving one out would tell nothing.
    settled_warp = 0.9  # A pass that leaves this share of the misfit is the last.
    decay = 0.3  # The prior sd of a term's coefficient, over that of the degree below: densities are smooth.
    first_guess = 0.1  # Of the noise's variance and the higher terms' size, which the passes then estimate.
    # In sds and nats: they keep one lucky estimate from deciding the fit.
    sharpest, highest_excess = 0.8, 1.5
    least_freedom, most_leverage = 0.1, 0.95  # Shares that keep a fit to very few points finite.
    deepest = 3  # Times the depth that holds a Gaussian's mass. Lower points would dominate least squares.
    edge_power = 12  # The weights fall this steeply at the edge of the trusted ball.


class Delaying:
    """For `surrogate_fitting.py`."""

    draws, draws_per_coefficient = 1_000, 30  # From the surrogate. They run no filter, so they can be many.
    wider, wide_guard = 1.3, 0.25  # They come from a stretched mixture, to reach the tails that it lacks.
    # Bounds on log s - log q for them, which let the surrogate disagree with the mixture.
    loosest = -20.0, 3.5
    guard, most_guarded_axes = 0.15, 6  # Each guard makes a step on the surrogate dearer.
    # A chain mixes this much slower than the points that it was fitted to predict.
    optimism, optimism_per_coordinate, most_coordinates = 1.1, 0.07, 10
    unexplored, hardly_tried = 0.03, 2.5  # A share of the surrogate's mass, and a log ratio of densities.
    farthest = 8.0  # Past a Gaussian's shell, in sds.


class Adapting:
    """For `fitting.py`."""

    most_jumps = 0.75  # The same with several modes, where the long jumps would hide the need to walk.
    least_independent, first_independent = 0.05, 0.2  # Enough to learn whether they would pay.
    times_in_last_round = 25  # Autocorrelation times.
    walk_acceptance = 0.3  # Without noise.
    prior_walks = 3  # Imaginary walks at the goal's rate, which steady the step after a round with few.
    some_noise, much_noise = 0.5, 1.5  # Variances of the log-likelihood estimate.
    locating_rounds = 3  # Short ones, before the posterior is taken to be located.
    # Sweeps for each coordinate. A tuned random walk has a third of this autocorrelation time.
    walk_time = 10
    missed_mode = 15.0  # Nats, and one a coordinate. A likelihood that rises more has left the known modes.
    most_fitted = 4_000  # States.
    many_blocks, panel_ess = 4, 11  # Past so many, each is fitted as if with this ESS for each coefficient.
    most_shrinkage = 0.2  # A slope that explains more of a variance than this is never put down to chance.
    refining_round, refining_per_coordinate = 150, 50  # Sweeps. A larger fit needs more states.
    locating_round, locating_per_coordinate = 60, 40  # Shorter, as the proposals are still poor.
    # Under hopeless noise, some, and little: noise limits what a better fit gains.
    most_refinements = 2, 3, 5
    most_stretch = 4  # Slow mixing lengthens a round at most so many times, since the next fit may cure it.
    time_on_a_quieter_filter = 4  # Sweeps a coordinate: a little over a tuned random walk's.
