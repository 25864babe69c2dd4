import os
from unittest.mock import patch

from fleet.config import load_config
from fleet.engine import environment
from fleet.plan import make_plan


def test_replicas_on_gpus_do_not_share_a_compile_cache(tiny_llama):
    config = {"model": tiny_llama, "device": "cuda", "pools": {"r": {"replicas": 2}}}
    plan, caches = make_plan(load_config(config)), set()
    for replica in plan.pools[0].replicas:
        with patch.dict(os.environ):
            environment.configure(plan, plan.pools[0], replica)
            caches.add(os.environ.get("VLLM_CACHE_ROOT"))
    assert len(caches) == 2
