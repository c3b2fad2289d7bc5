import pytest

from support.ranks import Ranks


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from support.fairseq_runs import write_data

    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def two_ranks():
    with Ranks(2, "support.fairseq_cases") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def ranks(two_ranks):
    """By their number. Each set starts when it is first used."""
    with Ranks(4, "support.fairseq_cases") as four:
        yield {2: two_ranks, 4: four}
