

def choose_at_point(estimator, inputs, rng):
    return [estimator.spec.choice()] * estimator.n_series
