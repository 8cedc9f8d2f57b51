"""Published epidemic and population models, on their papers' data and with priors about their estimates."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmc_smc as smc
from benchmarks.workloads import shared_column

DAY = 1 / 365.25


def _table(file: str, *columns: str) -> list[np.ndarray]:
    return [shared_column(f"workloads/epidemics/{file}.csv", column) for column in columns]


def _forcings(file: str, *columns: str) -> dict[str, smc.Forcing]:
    times, *tables = _table(file, "time", *columns)
    return {name: smc.Forcing(times, values) for name, values in zip(columns, tables, strict=True)}


def _about(estimates: dict, name: str, sd: float = 0.5) -> pt.TensorVariable:
    return pm.LogNormal(name, np.log(estimates[name]), sd)


# He, Ionides and King (2010), for London.
MEASLES = {"R0": 56.8, "amplitude": 0.554, "sigmaSE": 0.0878, "psi": 0.116, "sigma": 28.9, "gamma": 30.4}
MEASLES |= {"rho": 0.488, "alpha": 0.976, "iota": 2.9, "cohort": 0.557}
MEASLES |= {"S_0": 0.0297, "E_0": 5.17e-5, "I_0": 5.14e-5}
_SCHOOL_TERMS, _TERM_SHARE, _ENTRY_DAY = ((7, 100), (115, 199), (252, 300), (308, 356)), 0.7589, 251


def _rounded_normal(mean, sd):
    def logp(y, mean, sd):
        upper, lower = (pt.erfc((mean - edge) / (sd * np.sqrt(2))) / 2 for edge in (y + 0.5, y - 0.5))
        return pt.log(upper - pt.where(y > 0, lower, 0) + 1e-18)

    def draw(mean, sd, size):
        return pt.maximum(pt.round(pm.Normal.dist(mean, sd, size=size)), 0)

    return pm.CustomDist.dist(mean, sd, logp=logp, dist=draw)


def measles() -> pm.Model:
    (times, cases), death = _table("measles_london", "time", "cases"), 0.02
    with pm.Model() as model:
        amplitude, rho, cohort = (pm.Beta(name, 2, 2) for name in ("amplitude", "rho", "cohort"))
        names = "R0", "sigmaSE", "psi", "sigma", "gamma", "iota", "S_0", "E_0", "I_0"
        r0, noise, psi, sigma, gamma, iota, *shares = (_about(MEASLES, name) for name in names)
        alpha = _about(MEASLES, "alpha", 0.05)

        def start(pop):
            scale = pop / (sum(shares) + 0.97)
            counts = (pt.round(scale * share).astype("int64") for share in shares)
            return dict(zip("SEI", counts, strict=True), C=0)

        def move(x, time, dt, pop, birthrate):
            day = time % 1 / DAY
            in_term = sum((first <= day) & (day <= last) for first, last in _SCHOOL_TERMS) > 0
            season = pt.where(in_term, 1 + amplitude * (1 - _TERM_SHARE) / _TERM_SHARE, 1 - amplitude)
            is_entry = abs(time % 1 - _ENTRY_DAY / 365) < dt / 2
            born = pm.Poisson.dist(birthrate * ((1 - cohort) * dt + cohort * is_entry))
            contact = r0 * season * -pt.expm1(-(gamma + death) * dt) / dt
            force = contact * (x["I"] + iota) ** alpha / pop * pm.Gamma.dist(dt / noise**2, noise**-2) / dt
            infected, s_died = smc.euler_multinomial(x["S"], [force, death], dt)
            fell_ill, e_died = smc.euler_multinomial(x["E"], [sigma, death], dt)
            recovered, i_died = smc.euler_multinomial(x["I"], [gamma, death], dt)
            return {
                "S": x["S"] + born - infected - s_died,
                "E": x["E"] + infected - fell_ill - e_died,
                "I": x["I"] + fell_ill - recovered - i_died,
                "C": x["C"] + recovered,
            }

        def report(x):
            mean = rho * x["C"]
            return _rounded_normal(mean, pt.sqrt(mean * (1 - rho + psi**2 * mean)) + 1e-18)

        smc.StateSpace(
            "cases",
            initial=start,
            transition=move,
            observation=report,
            covariates=_forcings("measles_covar", "pop", "birthrate"),
            times=times,
            t0=2 * times[0] - times[1],
            substeps=7,
            accumulate=["C"],
            observed=cases,
        )
    return model


# King, Ionides, Pascual and Bouma (2008), for Dhaka.
CHOLERA = {"gamma": 20.8, "eps": 19.1, "deltaI": 0.06, "sd_beta": 3.13, "tau": 0.23, "beta_trend": -0.00498}
CHOLERA |= {"logbeta": np.array([0.747, 6.38, -3.44, 4.23, 3.33, 4.55])}
CHOLERA |= {"logomega": np.log([0.184, 0.0786, 0.0584, 0.00917, 0.000208, 0.0124])}
_FIRST_SHARES = {"S": 0.621, "I": 0.378, "R1": 0.000843, "R2": 0.000972, "R3": 1.16e-7}


def cholera() -> pm.Model:
    (times, deaths), death = _table("dacca", "time", "choleradeaths"), 0.02
    clock, *splines = _table("dacca_covar", "time", *(f"seas_{i}" for i in range(1, 7)))
    covariates = _forcings("dacca_covar", "pop", "dpopdt", "trend")
    with pm.Model() as model:
        gamma, eps, lethal, noise, tau = (
            _about(CHOLERA, name) for name in ("gamma", "eps", "deltaI", "sd_beta", "tau")
        )
        drift = pm.Normal("beta_trend", CHOLERA["beta_trend"], 0.01)
        log_beta, log_omega = (pm.Normal(name, CHOLERA[name], 1) for name in ("logbeta", "logomega"))

        def start(pop):
            scale = pop / sum(_FIRST_SHARES.values())
            return {name: pt.round(scale * share) for name, share in _FIRST_SHARES.items()} | {
                "D": 0.0,
                "failed": 0,
            }

        def move(x, dt, pop, dpopdt, trend, season):
            contact = pt.exp(season @ log_beta + drift * trend) + pm.Normal.dist(0, noise / pt.sqrt(dt))
            infections, waning = (pt.exp(season @ log_omega) + contact * x["I"] / pop) * x["S"], 3 * eps
            rates = {
                "S": dpopdt + death * (pop - x["S"]) - infections + waning * x["R3"],
                "I": infections - (lethal + death + gamma) * x["I"],
                "R1": gamma * x["I"] - (waning + death) * x["R1"],
                "R2": waning * x["R1"] - (waning + death) * x["R2"],
                "R3": waning * x["R2"] - (waning + death) * x["R3"],
                "D": lethal * x["I"],
            }
            new = {name: x[name] + rate * dt for name, rate in rates.items()}
            failed = (new["S"] < 0) | (new["I"] < 0) | (x["failed"] > 0)
            return {name: pt.maximum(value, 0) for name, value in new.items()} | {
                "failed": failed.astype("int64")
            }

        smc.StateSpace(
            "deaths",
            initial=start,
            transition=move,
            observation=lambda x: pm.Normal.dist(pt.where(x["failed"], -1e6, x["D"]), tau * x["D"] + 1e-18),
            covariates=covariates | {"season": smc.Forcing(clock, np.column_stack(splines))},
            times=times,
            t0=1891.0,
            substeps=20,
            accumulate=["D", "failed"],
            observed=deaths,
        )
    return model


# Wood (2010), on Nicholson's fourth cage, at pomp's estimates.
BLOWFLIES = {"P": 3.2838, "delta": 0.16073, "N0": 679.94, "sP": 1.3512, "sd": 0.74677, "sy": 0.026649}
_DELAY = 14  # Days.


def blowflies() -> pm.Model:
    days, counts = _table("blowflies", "day", "y")
    with pm.Model() as model:
        fecundity, mortality, crowding, *sds = (_about(BLOWFLIES, name, 1) for name in BLOWFLIES)
        birth_shape, death_shape, count_shape = (sd**-2 for sd in sds)

        def move(n):
            laid = fecundity * n[-1] * pt.exp(-n[-1] / crowding) * pm.Gamma.dist(birth_shape, birth_shape)
            survival = pt.exp(-mortality * pm.Gamma.dist(death_shape, death_shape))
            return pt.concatenate([[pm.Poisson.dist(laid) + pm.Binomial.dist(n[0], survival)], n[:-1]])

        smc.StateSpace(
            "flies",
            initial=np.interp(np.arange(_DELAY, -1, -1), days, counts).round().astype(int),
            transition=move,
            observation=lambda n: pm.NegativeBinomial.dist(mu=n[0], alpha=count_shape),
            substeps=2,
            observed=counts[days > _DELAY],
        )
    return model


AGE_GROUPS = {"R0": 1.3, "rho": 0.3}


def age_groups(groups: int = 20, size: int = 20_000) -> pm.Model:
    """A simulated SIR epidemic, in groups that mix mostly with their neighbours."""
    ages = np.arange(groups)
    contacts = np.exp(-np.abs(ages[:, None] - ages))
    contacts /= np.linalg.eigvalsh(contacts).max()
    with pm.Model() as model:
        r0, rho = pm.LogNormal("R0", 0.3, 0.3), pm.Beta("rho", 2, 2)

        def move(x, dt):
            infected = pm.Binomial.dist(x["S"], -pt.expm1(-2 * r0 * dt * (contacts @ x["I"]) / size))
            recovered = pm.Binomial.dist(x["I"], -pt.expm1(-2 * dt))
            return {"S": x["S"] - infected, "I": x["I"] + infected - recovered, "Z": x["Z"] + infected}

        smc.StateSpace(
            "cases",
            initial={"S": np.full(groups, size - 5), "I": np.full(groups, 5), "Z": np.zeros(groups, int)},
            transition=move,
            observation=lambda x: pm.NegativeBinomial.dist(mu=rho * x["Z"] + 0.1, alpha=20),
            substeps=7,
            accumulate=["Z"],
            steps=25,
        )
    return pm.observe(model, {"cases": pm.draw(pm.do(model, AGE_GROUPS)["cases"], random_seed=1)})


MODELS = {
    "measles": (measles, MEASLES),
    "cholera": (cholera, CHOLERA),
    "blowflies": (blowflies, BLOWFLIES),
    "age_groups": (age_groups, AGE_GROUPS),
}
