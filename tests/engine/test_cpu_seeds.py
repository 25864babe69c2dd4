import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fleet.engine.cpu.repairs import spare_generators_in_prefill


def test_upstream_still_rewinds_generators_by_their_offset():
    """When this fails, upstream is mended, and cpu_seeds.py can go."""
    runner = pytest.importorskip("vllm.v1.worker.cpu_model_runner").CPUModelRunner  # 0.35 has none
    assert "set_offset" in inspect.getsource(runner._bookkeeping_sync)


def test_a_sample_that_is_thrown_away_takes_nothing_from_the_seed():
    generators = {row: torch.Generator().manual_seed(7) for row in (0, 1)}
    runner = SimpleNamespace(device=torch.device("cpu"))
    runner.input_batch = SimpleNamespace(generators=generators)
    runner.discard_request_mask = mask = SimpleNamespace(np=np.array([False, True]))
    runner.sample_tokens = lambda: [torch.rand(1, generator=g) for g in generators.values()]
    spare_generators_in_prefill(runner)

    of_a_whole_prompt, _ = runner.sample_tokens()
    mask.np[:] = False
    _, of_a_last_chunk = runner.sample_tokens()
    assert of_a_last_chunk == of_a_whole_prompt
