"""Models whose states can be integrated out: data and priors, then each side's form."""
