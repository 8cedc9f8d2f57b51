import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from hmmlearn.hmm import PoissonHMM
from scipy import stats

import pmc_smc as smc
from tests.analysis import references as ref
from tests.building import model_of

CYCLE = np.array([[0.7, 0.3, 0.0], [0.0, 0.7, 0.3], [0.3, 0.0, 0.7]])
RATES, START = np.array([2.0, 4.0, 7.0]), np.array([0.6, 0.3, 0.1])


def decoded(y, P=CYCLE, initial=START, rates=RATES, **options):
    observation = lambda k: pm.Poisson.dist(pt.as_tensor(rates)[k])  # noqa: E731
    model = model_of(smc.HiddenMarkov, P, observation, initial, observed=y, **options)
    return smc.most_likely_states({}, model=model)["y_state"]


def test_the_path_is_hmmlearns_and_not_each_rows_likeliest_state():
    y, peer = np.random.default_rng(0).poisson(4, 300), PoissonHMM(3)
    peer.startprob_, peer.transmat_, peer.lambdas_ = START @ CYCLE, CYCLE, RATES[:, None]
    path = decoded(pd.Series(y, pd.date_range("2024-01-01", periods=300)))
    assert path.dtype == np.int64 and path["y_time"][0] == np.datetime64("2024-01-01")
    np.testing.assert_array_equal(path, peer.decode(y[:, None])[1])
    assert (path != peer.predict_proba(y[:, None]).argmax(axis=1)).any()


def test_gaps_sub_steps_and_changing_moves_match_enumeration():
    y, moves = np.array([1, np.nan, 8, 3, 6]), np.random.default_rng(1).dirichlet(np.ones(3) / 2, (5, 3))
    twice, heights = moves @ moves, np.nan_to_num(stats.poisson.pmf(y[:, None], RATES), nan=1)

    def probability(path):
        return (
            (START @ twice[0])[path[0]]
            * twice[range(1, 5), path[:-1], path[1:]].prod()
            * heights[range(5), path].prod()
        )

    best = max(itertools.product(range(3), repeat=5), key=probability)
    np.testing.assert_array_equal(decoded(y, moves, substeps=2), best)


def test_the_padding_of_a_short_series_does_not_move_its_path():
    sticky = np.array([[0.99, 0.01, 0.0], [0.1, 0.6, 0.3], [0.0, 0.4, 0.6]])
    paths = decoded([[6, 5], [1] * 40], sticky)
    np.testing.assert_array_equal(paths[0, :2], decoded([6, 5], sticky))


def test_a_linear_model_gives_its_smoothed_mean():
    path = smc.most_likely_states({"phi": ref.PHI}, model=ref.linear_model())["y_state"]
    np.testing.assert_allclose(path, ref.linear_reference().smoothed_state[0])


def test_refusals():
    with pytest.raises(ValueError, match="No path of 'y'"):
        decoded([0, 3], np.eye(3), [1.0, 0, 0], rates=np.array([0.0, 1.0, 2.0]))
    with pytest.raises(ValueError, match="Use sample_states"):
        smc.most_likely_states({"phi": 0.5}, model=ref.count_model())
    with pytest.raises(TypeError, match="not a trace"):
        smc.most_likely_states(ref.trace_of(3), model=ref.markov_model())
