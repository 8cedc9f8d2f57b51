"""The models for `particles`, whose first state is the one first observed. Needs `PARTICLES_PYTHON`."""

import numpy as np
from particles import distributions as dists
from particles.state_space_models import StateSpaceModel

from benchmarks import workloads


class LinearGaussian(StateSpaceModel):
    def PX0(self):
        return self.PX(0, 0.0)

    def PX(self, t, xp):
        return dists.Normal(self.phi * xp, self.sigma_v)

    def PY(self, t, xp, x):
        return dists.Normal(x, self.sigma_e)

    def proposal0(self, data):
        return self.proposal(0, 0.0, data)

    def proposal(self, t, xp, data):
        gain = self.sigma_v**2 / (self.sigma_v**2 + self.sigma_e**2)
        return dists.Normal((1 - gain) * self.phi * xp + gain * data[t], np.sqrt(gain) * self.sigma_e)


class _StudentNoise(dists.LocScaleDist):
    """The library's own class draws through scipy.stats, whose overhead would dominate."""

    def rvs(self, size=None):
        return self.loc + self.scale * np.random.standard_t(workloads.STUDENT_DEGREES, size)


class Student(LinearGaussian):
    def PX(self, t, xp):
        return _StudentNoise(self.phi * xp, self.sigma_v)


class Volatility(StateSpaceModel):
    def PX0(self):
        return dists.Normal(self.mu, self.sigma / np.sqrt(1 - self.phi**2))

    def PX(self, t, xp):
        return dists.Normal(self.mu + self.phi * (xp - self.mu), self.sigma)

    def PY(self, t, xp, x):
        return dists.Normal(0.0, np.exp(x / 2))


class Ricker(StateSpaceModel):
    def PX0(self):
        return self.PX(0, workloads.RICKER_START)

    def PX(self, t, xp):
        return dists.Normal(self.log_r + xp - np.exp(xp), self.sigma)

    def PY(self, t, xp, x):
        return dists.Poisson(np.exp(self.log_phi + x))


MODELS = {"w1": LinearGaussian, "w2": Volatility, "w3": Ricker, "student": Student}
