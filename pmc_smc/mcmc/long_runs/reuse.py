"""What a PMH keeps from its warm-up for its next run, even if the warm-up was in a worker process."""

import hashlib
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import graph_inputs

from pmc_smc.mcmc.kernel.blocks import Kernel
from pmc_smc.mcmc.target import Target

_steps: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class KeptTuning:
    kernel: Kernel
    position: np.ndarray  # Where warm-up ended.
    seeds: np.ndarray  # They name the filters.
    data: str  # The digest of the data that it suits.
    spawn_key: tuple[int, ...]  # Of its chain. The last chain's tuning is kept, as in a run on one core.


def data_digest(target: Target) -> str:
    """Of all that `pm.set_data` can change."""
    digest, outputs = hashlib.sha256(), [target.log_density, *(node.outputs[0] for node in target.nodes)]
    for root in graph_inputs(outputs):
        if isinstance(root, SharedVariable) and isinstance(
            value := root.get_value(), np.ndarray | np.generic
        ):
            digest.update(np.ma.filled(value, np.nan).tobytes())
    return digest.hexdigest()


def register(step: Any) -> str:
    """A name by which a worker's copy of a step finds the original."""
    _steps[name := uuid.uuid4().hex] = step
    return name


class Homing(str):
    """A stat that also carries a tuning, since stats are all that a worker sends to its parent."""

    step_name: str
    tuning: KeptTuning

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (str(self), self.step_name, self.tuning)


def homing(text: str, step_name: str, tuning: KeptTuning) -> str:
    result = Homing(text)
    result.step_name, result.tuning = step_name, tuning
    return result


def _arrive(text: str, step_name: str, tuning: KeptTuning) -> str:
    if step := _steps.get(step_name):
        kept = step.tuning
        if kept is None or kept.data != tuning.data or kept.spawn_key < tuning.spawn_key:
            step.tuning = tuning
    return text
