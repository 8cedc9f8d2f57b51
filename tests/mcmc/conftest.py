import pytensor
import pytest

from tests.building import INTERPRETED


@pytest.fixture(autouse=True)
def interpreted():
    """PyMC's own graphs run a few thousand times here, which would not repay compiling them."""
    with pytensor.config.change_flags(mode=INTERPRETED):
        yield
