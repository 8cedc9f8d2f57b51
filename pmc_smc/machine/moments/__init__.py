"""The moment filter: a Gaussian approximation on the log scale, and the twist that follows from it."""
