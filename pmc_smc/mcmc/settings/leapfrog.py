"""The tuning numbers of leapfrog proposals, a record for each file of `leapfrog/`."""


class Leaping:
    """For `proposal.py`."""

    fewest_coordinates = 10  # With fewer, a mixture fits well, and its proposals cost far less.
