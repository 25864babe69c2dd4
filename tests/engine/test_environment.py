import os
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from vllm import EngineArgs
from vllm.config import CacheConfig, SchedulerConfig
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.utils import request_memory

from fleet.config import load_config
from fleet.engine import environment
from fleet.plan import make_plan, memory

ADDRESSES = {"node_ip": "127.0.0.1", "ray_address": "127.0.0.1:0"}


def test_replicas_on_gpus_do_not_share_a_compile_cache(tiny_llama):
    config = {"model": tiny_llama, "device": "cuda", "pools": {"r": {"replicas": 2}}}
    plan, caches = make_plan(load_config(config)), set()
    for replica in plan.pools[0].replicas:
        with patch.dict(os.environ):
            environment.configure(plan, plan.pools[0], replica, **ADDRESSES)
            caches.add(os.environ.get("VLLM_CACHE_ROOT"))
    assert len(caches) == 2


@pytest.mark.contract
def test_flashinfer_finds_ninja_though_the_environment_is_not_activated(tiny_llama):
    plan = make_plan(load_config({"model": tiny_llama, "device": "cuda", "pools": {"r": {}}}))
    with patch.dict(os.environ, PATH="/nowhere"):
        environment.configure(plan, plan.pools[0], "r-0", **ADDRESSES)
        assert shutil.which("ninja")


@pytest.mark.contract
def test_vllm_takes_the_share_of_a_gpu_that_was_planned(tiny_llama):
    """With the extensible KV cache, its default on GPUs, 0.36 would otherwise take all of it."""
    plan = make_plan(load_config({"model": tiny_llama, "device": "cuda", "pools": {"r": {}}}))
    cache = CacheConfig(**{k: v for k, v in plan.pools[0].engine.items() if "memory" in k})
    cache.enable_extensible_kv_cache = True
    gpu = SimpleNamespace(total_memory=1000, free_memory=1000)
    assert request_memory(gpu, cache) == 920


@pytest.mark.contract
def test_vllms_batch_limits_are_those_that_the_budgets_assume():
    limits = SchedulerConfig.DEFAULT_MAX_NUM_BATCHED_TOKENS, SchedulerConfig.DEFAULT_MAX_NUM_SEQS
    assert limits == (memory.BATCH_TOKENS, memory.BATCH_SEQUENCES)
    for defaults in EngineArgs.get_batch_defaults(1):
        assert UsageContext.ENGINE_CONTEXT not in defaults
