"""Choose each series' filter and particle count, at points that warm-up has visited."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from pmc_smc.filters.audit import HARMFUL_AT_A_POINT
from pmc_smc.filters.beliefs.belief import Integrates
from pmc_smc.filters.choice import Choice
from pmc_smc.filters.measure import Gauge
from pmc_smc.filters.tuning import Pilot, first_choice
from pmc_smc.mcmc.chain import Chain
from pmc_smc.mcmc.kernel.blocks import ALL_SEEDS, Kernel
from pmc_smc.mcmc.settings.fitting import Planning
from pmc_smc.mcmc.starting import find_start

_STICKY_POINTS = 8
_MOST_PROBED, _PAST_THE_EDGE = 12, 1.0  # Coordinates, and sds.
_CORRELATION_MUST_SAVE = 0.7


def first_choices(chain: Chain, rng: np.random.Generator) -> list[Choice]:
    """The fastest filter whose fit suits the model, which a final pilot will audit, or the most robust."""
    choices = []
    for likelihood in chain.likelihoods:
        estimator, inputs = likelihood.estimator, likelihood.inputs(chain.output)
        methods = Pilot(Gauge(estimator, [inputs], rng)).suitable(estimator.spec.methods())
        method = next((method for method in reversed(methods) if method.kind.follows_anywhere), methods[0])
        # Far from the posterior a table still finds the data, if most of the series' counts fit in it.
        for table in (each for each in methods if each.kind.integrates is Integrates.ALL and each != method):
            own = [first_choice(estimator, table)] * estimator.n_series
            method = table if np.median(estimator.replicate(inputs, own, 1, rng)) > -np.inf else method
        choices += [first_choice(estimator, method)] * estimator.n_series
    return choices


@dataclass
class FilterChooser:
    """Each choice restarts the chain on the chosen filters, and gives the kernel that suits them."""

    chain: Chain
    rng: np.random.Generator
    noise: float = 0.0  # The variance that the chosen filters should have in an acceptance ratio.
    was_misled: bool = False  # The last choice found that the filter before it missed much likelihood.

    def __post_init__(self) -> None:
        self._fewest: list[dict[str, float]] = [{} for _ in self.chain.likelihoods]  # See `Pilot.fewest`.

    def choose_roughly(self, kernel: Kernel, visited: np.ndarray) -> Kernel:
        """While the points may still be poor ones."""
        return self._choose(kernel, _spread(visited, 6), final=False)

    def choose(self, kernel: Kernel, visited: np.ndarray, sticky: np.ndarray) -> Kernel:
        """Across the posterior, and at `sticky` points where the chain might stay too long."""
        before, points = self.chain.choices, np.concatenate([_spread(visited, 16), sticky[:_STICKY_POINTS]])
        kernel = self._choose(kernel, points, True, _past_the_edges(visited))
        self.was_misled = self._missed >= HARMFUL_AT_A_POINT and any(
            fewest.get(own[0].method.filter, 0) > max(choice.n_particles for choice in own)
            for fewest, own in zip(self._fewest, self.chain.by_term(before), strict=True)
        )
        return kernel

    def _proposal_cost(self, kernel: Kernel) -> float:
        """Nanoseconds that a move takes whatever its particles. A move is then worth a quieter estimate."""
        chain = self.chain
        if kernel.blocks[0].has_proposer:
            return chain.proposer.cost if chain.proposer else 0.0
        if len(kernel.blocks) > 1:
            return 0.0
        return Planning.fixed_work + Planning.runs_spent * float(chain.run_costs.sum())

    def _choose(
        self, kernel: Kernel, points: np.ndarray, final: bool, beyond: Iterable[np.ndarray] = ()
    ) -> Kernel:
        chain, joint = self.chain, len(kernel.blocks) == 1
        context = chain.position[chain.target.size :]

        def outputs_at(points: Iterable[np.ndarray]) -> list[np.ndarray]:
            outputs = (chain.target.function(np.append(point, context)).copy() for point in points)
            return [output for output in outputs if np.isfinite(output[0])]

        outputs, outside = outputs_at(points) or [chain.output], outputs_at(beyond)
        prior = np.median([output[0] for output in outputs])
        load = len(chain.units) if joint or len(kernel.shared) else 1
        refreshed = None if joint or not len(kernel.shared) else 0
        # With several seeds to a series, a move can keep most of them: correlated PMH.
        correlated = joint and len(chain.likelihoods) == 1 and chain.likelihoods[0].estimator.n_blocks > 1
        pilots = [
            Pilot(
                Gauge(
                    own.estimator,
                    list(map(own.inputs, outputs)),
                    self.rng,
                    load,
                    1 if correlated else refreshed,
                ),
                final,
                [(own.inputs(output), output[0] - prior) for output in outside],
                fewest,
                proposal_cost=self._proposal_cost(kernel) * bool(final or kernel.blocks[0].has_proposer),
            )
            for own, fewest in zip(chain.likelihoods, self._fewest, strict=True)
        ]
        trials = [pilot.choose(own) for pilot, own in zip(pilots, chain.by_term(chain.choices), strict=True)]
        self._missed = max(trial.missed_before for trial in trials)
        if correlated:
            limit, gauge = trials[0].log_expense - np.log(_CORRELATION_MUST_SAVE), pilots[0].gauge
            fresh = replace(pilots[0], gauge=Gauge(gauge.estimator, gauge.points, self.rng, load))
            plain = fresh.tune(trials[0].choices, give_up_above=limit)
            trials, seeds_refreshed = ([plain], ALL_SEEDS) if plain.log_expense < limit else (trials, 1)
            kernel = kernel.with_block(seeds_refreshed=seeds_refreshed)
        self.noise = load * float(np.concatenate([trial.variances for trial in trials]).mean())
        find_start(chain, [choice for trial in trials for choice in trial.choices], self.rng)
        return kernel


def _some_columns(points: np.ndarray, most: int) -> np.ndarray:
    size = points.shape[1]
    return np.unique(np.linspace(0, size - 1, min(most, size)).astype(int))


def _spread(points: np.ndarray, count: int) -> np.ndarray:
    """Some typical points, and some from the tails: a chain sticks where the noise is largest."""
    columns = _some_columns(points, count // 5)
    tails = np.argsort(points[:, columns], axis=0)[[len(points) // 50, -1 - len(points) // 50]].ravel()
    return points[np.append(np.linspace(0, len(points) - 1, count - len(tails)).astype(int), tails)]


def _past_the_edges(points: np.ndarray) -> np.ndarray:
    """A point past each end of each coordinate's range, with the others moved along their regression."""
    mean = points.mean(axis=0)
    centred, size = points - mean, points.shape[1]
    columns = _some_columns(points, _MOST_PROBED)
    own = centred[:, columns]
    slopes = own.T @ centred / ((own**2).sum(axis=0)[:, None] + 1e-300)
    margin = _PAST_THE_EDGE * own.std(axis=0)
    ends = np.quantile(own, [0.02, 0.98], axis=0) + np.stack([-margin, margin])
    return (mean + ends[..., None] * slopes).reshape(2 * len(columns), size)
