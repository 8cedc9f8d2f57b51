"""SMC2: learning the parameters as the data arrive."""
