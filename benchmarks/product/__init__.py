"""pmc_smc, driven as a user would drive it."""
