"""Each model's priors, shared by pmc_smc and by NUTS on explicit states."""

import pymc as pm
import pytensor.tensor as pt


def _persistence():
    return pm.Deterministic("phi", 2 * pm.Beta("phi_unit", 20, 1.5) - 1)


def lgss():
    return pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma_v", 2), pm.HalfNormal("sigma_e", 2)


def volatility():
    return pm.Normal("mu", 0, 2), _persistence(), pm.HalfNormal("sigma", 1)


def pound_dollar():
    sigma = pm.Deterministic("sigma", pt.sqrt(pm.InverseGamma("variance", 2.5, 0.025)))
    return pm.Normal("mu", 0, 10**0.5), _persistence(), sigma


def omxs30():
    phi = pm.TruncatedNormal("phi", 0.95, 0.05, lower=-1, upper=1)
    return pm.Normal("mu", 0, 1), phi, pm.Gamma("sigma", 2, 10)


def ricker():
    return pm.Normal("log_r", 4, 1), pm.HalfNormal("sigma", 1), pm.Normal("log_phi", 2, 1)


def influenza():
    return pm.LogNormal("beta", 1, 1), pm.LogNormal("mu_i", 0, 1), pm.Beta("rho", 2, 2)


def polio():
    return pm.Normal("beta", 0, 5, shape=6), pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma", 1)


def counts():
    return pm.Normal("mu", 0, 2), pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma", 1)


def regression(design, intercept=0.0):
    """The linear predictor."""
    count = design.shape[1]
    return design @ pm.Normal("beta", [intercept] + [0.0] * (count - 1), 0.5)


def autoregression():
    return pm.Uniform("phi", 0, 1), pm.HalfNormal("sigma", 0.2)
