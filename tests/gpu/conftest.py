"""These tests need neither Ray nor vLLM, so `make gpu-test` loads no other conftest."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(
    scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]
)
def device(request):
    """A test also runs on a CPU, so that it does not rot."""
    torch.manual_seed(0)
    return request.param
