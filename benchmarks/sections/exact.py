"""Kalman and forward likelihoods against statsmodels and hmmlearn."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.harness.markdown import ABSENT, paragraphs, speedup, table
from benchmarks.harness.measurement import PRODUCT, Measurement, Results

TITLE = "Exact likelihoods"
TOLERANCE = 1e-6


class Case(NamedTuple):
    title: str
    function: str
    arguments: dict
    peer: str


def _kalman(title: str, workload: str, states: int) -> Case:
    return Case(title, "kalman", {"workload": workload, "states": states}, "statsmodels")


CASES = {
    "w1": _kalman("Scalar Kalman, W1", "w1", 1),
    "w1b": _kalman("Scalar Kalman, W1b", "w1b", 1),
    **{f"states_{size}": _kalman(f"Kalman, {size} states, T = 1,000", "w1b", size) for size in (2, 5, 13)},
    "forward": Case("Forward, 3 regimes, T = 5,000", "forward", {"length": 5000}, "hmmlearn"),
}


def measurements(quick: bool) -> Iterator[Measurement]:
    for name, case in CASES.items():
        arguments = case.arguments | {"budget": 0.01 if quick else 0.5}
        peer_target = f"benchmarks.peers.{case.peer}_{case.function}:{case.function}"
        yield Measurement(f"{name}/{PRODUCT}", f"benchmarks.product.exact:{case.function}", arguments)
        yield Measurement(f"{name}/{case.peer}", peer_target, arguments, expected_seconds=4)


def _agreement(own, peer) -> str:
    difference = np.linalg.norm(np.subtract(own, peer)) / np.linalg.norm(peer)
    return f"{difference:.0e}" if difference <= TOLERANCE else f"**{difference:.0e}, they disagree**"


def _rows(results: Results) -> Iterator[list]:
    for name, case in CASES.items():
        own, peer = (results["exact"].get(f"{name}/{side}", {}) for side in (PRODUCT, case.peer))
        for quantity, label in (("loglik", "logp"), ("gradient", "gradient")):
            if quantity not in own | peer:
                continue
            own_time, peer_time = (
                1e6 * side[f"{quantity}_seconds"] if side else None for side in (own, peer)
            )
            comparison = [ABSENT, ABSENT]
            if own and peer:
                comparison = [speedup(peer_time / own_time), _agreement(own[quantity], peer[quantity])]
            yield [case.title, label, own_time, case.peer, peer_time, *comparison]


_METHOD = """
Microseconds a call. pmc_smc is called through PyMC's compiled function, priors included, and its gradient
call also returns the logp. The Kalman models have three parameters and one observed series. The last column
compares the two log-likelihoods, or their gradients.
"""


def render(results: Results) -> str:
    header = ["Model", "Call", "pmc_smc, µs", "Peer", "Peer, µs", "Speed-up", "Relative difference"]
    return paragraphs(_METHOD, table(header, _rows(results)))
