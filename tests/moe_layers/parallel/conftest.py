import pytest

from support.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    """Jobs by their number of ranks."""
    with Ranks(2, "support.parallel_cases") as two, Ranks(4, "support.parallel_cases") as four:
        yield {2: two, 4: four}
