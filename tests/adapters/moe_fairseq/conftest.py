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
