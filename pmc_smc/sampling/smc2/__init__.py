"""Online learning: a weighted cloud of parameter values, each with a filter that is carried forward."""

from pmc_smc.sampling.smc2.learner import SMC2

__all__ = ["SMC2"]
