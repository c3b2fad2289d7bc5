import pytest

from support.megatron_flags import tiny_flags
from support.ranks import Ranks


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_flags(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def one_rank():
    """Some patches change a whole process, so Megatron runs in one of its own."""
    with Ranks(1, "support.megatron_cases") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def two_ranks():
    with Ranks(2, "support.megatron_cases") as ranks:
        yield ranks
