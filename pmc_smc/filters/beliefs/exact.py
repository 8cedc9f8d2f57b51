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
from pmc_smc.model.structure import FiniteSystem, LinearSystem, finite_system, linear_system
from pmc_smc.symbolic.expr import ZERO

_OPERATIONS_A_VALUE = 50  # For its observation density and an exponential.

type Arrays = dict[str, np.ndarray]
type Filtered = tuple[np.ndarray, dict[str, Normal | WeightedPoints]]


@dataclass(eq=False)
class ExactBelief(Belief, ABC):
    model: Description
    system: LinearSystem | FiniteSystem

    is_noisy = False
    loop_settings = LoopSettings(ess_threshold=0.0, check_every=MAX_STEPS)  # One particle never resamples.

    @property
    def size(self) -> int:
        return self.model.layout.size

    @property
    @abstractmethod
    def step_size(self) -> float:
        """Roughly how many operations a step takes, once it is written out for the filter loop."""

    def points(self, particles: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        flat = particles.reshape(-1, particles.shape[-1])
        alive, states = np.flatnonzero(np.isfinite(flat).all(axis=1)), np.full((len(flat), self.size), np.nan)
        if len(alive):
            states[alive] = self.draw(*as_filters(flat[alive]), np.arange(len(alive)), rng)[:, 0]
        return states.reshape(*particles.shape[:-1], self.size)

    @abstractmethod
    def kernel(self) -> Callable:
        """The compiled log-likelihood of a panel."""

    @abstractmethod
    def forward(self, arrays: Arrays, rows: slice) -> Filtered:
        """Each step's log-likelihood, and by name the distributions at the steps that are `rows`."""

    @abstractmethod
    def backward(self, arrays: Arrays, rng: np.random.Generator) -> np.ndarray:
        """A path given all the data, as (step, state)."""

    @abstractmethod
    def most_likely(self, arrays: Arrays, substeps: int, n_observed: int) -> np.ndarray | None:
        """The most likely path by row, if any can give the data. Those end at row `n_observed`."""


class GaussianBelief(ExactBelief):
    system: LinearSystem

    @property
    def step_size(self) -> float:
        return (
            np.inf
            if self.model.matrices
            else self.size * (3 * np.sum(self.system.A != ZERO) + 4 * self.system.C.size)
        )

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


@dataclass(eq=False)
class TableBelief(ExactBelief):
    system: FiniteSystem
    values: np.ndarray  # (value, state)

    @property
    def step_size(self) -> float:
        return 2 * np.sum(self.system.P != ZERO) + _OPERATIONS_A_VALUE * len(self.values)

    def atoms(self, states: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.broadcast_to(self.values.T, (*states.shape[:2], *self.values.T.shape)), states[..., 0]

    def kernel(self) -> Callable:
        return forward_kernel()

    def forward(self, arrays: Arrays, rows: slice) -> Filtered:
        result = forward_filter(**arrays)
        values = np.broadcast_to(self.values.T[:, None], (self.size, *result.filtered[rows].shape))
        names = "predicted", "filtered"
        return result.loglik, {name: WeightedPoints(values, getattr(result, name)[rows]) for name in names}

    def backward(self, arrays: Arrays, rng: np.random.Generator) -> np.ndarray:
        return self.values[forward_sample_path(**arrays, rng=rng)]

    def most_likely(self, arrays: Arrays, substeps: int, n_observed: int) -> np.ndarray | None:
        kind = int if self.model.layout.is_whole.all() else float
        path = viterbi_path(arrays["log_emission"], arrays["P"], arrays["p0"], substeps, n_observed)
        return None if path is None else self.values[path].astype(kind)


def as_filters(particles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (particle, number), the states and log weights of filters that have one of them each."""
    return particles[:, None, :, None], np.zeros((len(particles), 1, 1))


def exact_belief(model: Description) -> ExactBelief:
    if linear := linear_system(model):
        return GaussianBelief(model, linear)
    if finite := finite_system(model):
        return TableBelief(model, *finite)
    raise Unsuitable("needs a linear Gaussian model, or states that take few values")


def count_values(exact: ExactBelief | None) -> int:
    """K, if the state is one number from 0..K-1, and otherwise 0."""
    if (
        isinstance(exact, TableBelief)
        and exact.size == 1
        and np.isin(exact.values, range(len(exact.values))).all()
    ):
        return len(exact.values)
    return 0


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
    if what and name != "exact":
        raise ValueError(f'filter="{name}" cannot take {what}, or use filter="exact".')
