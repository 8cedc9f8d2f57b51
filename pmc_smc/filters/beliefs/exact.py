"""The beliefs that leave nothing to sample: the Kalman filter's Gaussian, the forward recursion's table.

Over a whole series they run the kernels of `exact/`, on the `arrays` that `Systems.arguments` gives.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmc_smc.exact.diffuse import diffuse_kernel
from pmc_smc.exact.diffuse_span import CANCELLED
from pmc_smc.exact.forward import forward_filter, forward_kernel, forward_sample_path
from pmc_smc.exact.kalman import kalman_kernel
from pmc_smc.exact.kalman_states import draw_noise, kalman_filter, kalman_sample_path
from pmc_smc.exact.viterbi import viterbi_path
from pmc_smc.filters.beliefs.belief import Belief
from pmc_smc.filters.beliefs.marginals import Normal, WeightedPoints
from pmc_smc.filters.beliefs.programs import unpack_gaussian, unpack_regression
from pmc_smc.filters.programs.plain import Unsuitable
from pmc_smc.machine.limits import MAX_STEPS
from pmc_smc.machine.particles.particle_filter import LoopSettings
from pmc_smc.model.description import Description
from pmc_smc.model.structure import FiniteSystem, LinearSystem, exact_system, gaussian_form
from pmc_smc.symbolic.expr import ZERO

type Arrays = dict[str, np.ndarray]
type Filtered = tuple[np.ndarray, dict[str, Normal | WeightedPoints]]


@dataclass(eq=False)
class ExactBelief(Belief, ABC):
    model: Description
    system: LinearSystem | FiniteSystem

    is_noisy = False
    loop_settings = LoopSettings(ess_threshold=0.0, check_every=MAX_STEPS)  # One particle never resamples.

    @abstractmethod
    def kernel(self) -> Callable:
        """The compiled log-likelihood of a panel."""

    @abstractmethod
    def forward(self, arrays: Arrays, rows: slice) -> Filtered:
        """Each step's log-likelihood, and by name the distributions at the steps that are `rows`."""

    @abstractmethod
    def backward(self, arrays: Arrays, rng: np.random.Generator) -> np.ndarray:
        """A path given all the data, by step."""

    @abstractmethod
    def most_likely(self, arrays: Arrays, substeps: int, n_observed: int) -> np.ndarray | None:
        """The most likely path by row, if any can give the data. Those end at row `n_observed`."""


class GaussianBelief(ExactBelief):
    def _gaussians(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Means and covariances. A mean is NaN while a diffuse start leaves its state unknown."""
        means, covariances = unpack_gaussian(flat := states[..., 0], self.model.layout.size)
        if not (n_flat := len(self.model.diffuse)):
            return means, covariances
        responses, triangle = unpack_regression(flat, self.model.layout.size, n_flat)
        is_open = (np.diagonal(triangle, axis1=-2, axis2=-1) == 0)[..., None]
        inverse = np.linalg.inv(triangle[..., :-1] + is_open * np.eye(n_flat)).mT
        effects = inverse @ responses
        is_unknown = (is_open & (np.abs(effects) > CANCELLED * (np.abs(inverse) @ np.abs(responses)))).any(
            axis=-2
        )
        means = np.where(is_unknown, np.nan, means - np.vecmat(triangle[..., -1], effects))
        return means, covariances + effects.mT @ effects

    def moments(self, states: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, covariances = self._gaussians(states)
        return means, np.diagonal(covariances, axis1=2, axis2=3)

    def draw(
        self, states: np.ndarray, log_weights: np.ndarray, owners: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        means, covariances = (part[owners] for part in self._gaussians(states))
        covariances = covariances.reshape(-1, *covariances.shape[2:])
        return means + draw_noise(covariances, len(covariances), rng).reshape(means.shape)

    def kernel(self) -> Callable:
        is_scalar = self.model.layout.size == self.model.n_observed == 1
        return diffuse_kernel() if self.model.diffuse else kalman_kernel(scalar=is_scalar)

    def forward(self, arrays: Arrays, rows: slice) -> Filtered:
        result = kalman_filter(**arrays)
        return result.loglik, {
            name: Normal(*(moment[rows].T for moment in getattr(result, name)))
            for name in ("predicted", "filtered", "forecast")
        }

    def backward(self, arrays: Arrays, rng: np.random.Generator) -> np.ndarray:
        return kalman_sample_path(**arrays, rng=rng)

    def most_likely(self, arrays: Arrays, substeps: int, n_observed: int) -> np.ndarray:
        return kalman_sample_path(**arrays, rng=None)[substeps - 1 :: substeps]


class TableBelief(ExactBelief):
    def atoms(self, states: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.broadcast_to(np.arange(float(states.shape[2])), states.mT.shape), states[..., 0]

    def kernel(self) -> Callable:
        return forward_kernel()

    def forward(self, arrays: Arrays, rows: slice) -> Filtered:
        result = forward_filter(**arrays)
        shape = (1, *result.filtered[rows].shape)
        values = np.broadcast_to(np.arange(float(shape[2])), shape)
        names = "predicted", "filtered"
        return result.loglik, {name: WeightedPoints(values, getattr(result, name)[rows]) for name in names}

    def backward(self, arrays: Arrays, rng: np.random.Generator) -> np.ndarray:
        return forward_sample_path(**arrays, rng=rng)

    def most_likely(self, arrays: Arrays, substeps: int, n_observed: int) -> np.ndarray | None:
        return viterbi_path(arrays["log_emission"], arrays["P"], arrays["p0"], substeps, n_observed)


def exact_belief(model: Description) -> ExactBelief:
    if not (system := exact_system(model)):
        raise Unsuitable("needs a linear Gaussian model, or a state that is one Categorical draw")
    return (TableBelief if isinstance(system, FiniteSystem) else GaussianBelief)(model, system)


def count_values(exact: ExactBelief | None) -> int:
    """How many values the state takes, or 0 if it is not one finite draw."""
    return len(exact.system.p0) if exact and isinstance(exact.system, FiniteSystem) else 0


def takes_matrices(name: str) -> bool:
    """Whether a large linear model may be kept as whole matrices under `filter=name`."""
    return name in ("auto", "exact")


def filter_for(model: Description, name: str) -> str:
    """What `filter=name` comes to: "auto" means particles, unless they cannot take the model."""
    return "exact" if name == "auto" and model.exact_only else name


def require_representable(model: Description, exact: ExactBelief | None, name: str) -> None:
    """Refuse what only a Gaussian can hold, unless the named filter holds one."""
    if (what := model.exact_only) and not exact:
        raise ValueError(f"Only a linear Gaussian model can have {what}.")
    if name == "exact":
        return
    if what:
        raise ValueError(f'filter="{name}" cannot take {what}, or use filter="exact".')
    sensor = isinstance(exact, GaussianBelief) and gaussian_form(model.observation)
    if sensor and ZERO in list(sensor.covariance.diagonal()):
        raise ValueError('`observation` has no noise, so no particle can match it. Use filter="exact".')
