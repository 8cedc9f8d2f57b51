"""The tuning numbers of the mixture proposals, and of their fits."""


class Proposing:
    """For `proposals.py`."""

    # Guards have very heavy tails. Past so many axes, one for each would make every move dear.
    guard_degrees, wide_stretch, axis_stretch, most_guarded_axes = 2, 1.5, 3.0, 30
    most_components, em_passes = 5, 7  # Each component makes a move dearer, and the next round refits anyway.
    lean = 0.6  # 1 would minimise the variance of the importance weights, but noisily.
    to_the_edge, widest = 0.7, 0.3  # Shares of the way to the edge of a bounded range, and of that range.
    # Of the guards' weight, for the one that reaches the small modes between the known ones.
    spanning_share = 0.5
    largest_change = 3.0  # Of a standard deviation, in one regression.
    degrees = 3  # Plus one a coordinate. Fixed, few degrees of freedom would miss a Gaussian's shell.
    fewest_points = 1.5  # For each coefficient of a quadratic. With fewer, the proposal is narrowed instead.
    top = 0.95  # The quantile of the heights that stands for the peak, since the highest is lucky.
    far = 6  # Plus two a coordinate: the squared distance, in sds, at which a point's weight is halved.
    negligible = 1e-3  # Of the mean weight, or of a point's membership: too little to move a fit.
    ess_per_coefficient = 4  # That each component needs, lest it fit noise.
    farthest_seed = 4  # Squared sds a coordinate. No component starts at an outlier for being farther still.
    shrink_to = 0.1  # Of the overall covariance, so that no component collapses on a point.
    plain_passes = 3  # Of EM, which settle the components before they lean.
    # How a pair of components loses weight with the squared distance of one from the other's mirror image.
    opposition, least_pair, sinkhorn_passes = 2.0, 30.0, 20
    opposed_share = 0.7  # Of the pairs. With all, every second draw would lie in the same mode.
