import pytest

from support.megatron_flags import tiny_flags
from support.megatron_versions import INSTALLED, NEWEST, VERSIONS, Megatron


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_flags(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def megatrons():
    """Some patches change a whole process, so Megatron runs in workers. They start on first use."""
    versions = {number: Megatron(number) for number in VERSIONS}
    yield versions
    for one in versions.values():
        one.close()


@pytest.fixture(scope="module")
def by_version(megatrons):
    yield megatrons
    for one in megatrons.values():
        one.keep_one_rank()


@pytest.fixture(params=VERSIONS)
def megatron(request, by_version):
    """Each supported version in turn."""
    return by_version[request.param]


@pytest.fixture(scope="module")
def newest(by_version):
    return by_version[NEWEST]


@pytest.fixture(scope="module")
def installed(by_version):
    return by_version[INSTALLED]


@pytest.fixture(scope="session")
def one_rank(megatrons):
    return megatrons[INSTALLED].ranks(1)


@pytest.fixture(scope="module")
def two_ranks(installed):
    return installed.ranks(2)
