import pytest

from tests.support.layers import cpu_backend, single_rank, worker_context


@pytest.fixture(scope="module")
def _process_groups():
    with cpu_backend(), single_rank():
        yield


@pytest.fixture
def worker(_process_groups):
    """The test's process as a vLLM worker of one rank. Gives its VllmConfig."""
    with worker_context() as config:
        yield config
