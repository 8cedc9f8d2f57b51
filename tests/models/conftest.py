import pytensor
import pytest

from tests.building import INTERPRETED


@pytest.fixture
def interpreted():
    """For graphs that are compiled out of a test's reach, where PyTensor's Numba backend takes seconds."""
    with pytensor.config.change_flags(mode=INTERPRETED):
        yield
