import pymc as pm
import pytest

from tests.analysis.references import linear_model


@pytest.fixture(scope="session")
def linear_fit():
    """A fit with so few particles that only the seeds' own runs give the right paths."""
    model = linear_model("bootstrap", n_particles=8)
    return model, pm.sample(1500, chains=2, cores=1, model=model, random_seed=1, progressbar=False)
