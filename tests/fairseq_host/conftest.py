import pytest


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from support.fairseq_runs import write_data

    return write_data(tmp_path_factory.mktemp("data"))
