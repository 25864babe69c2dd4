"""What a rehearsal does with the fleet's `Engine`. Each scene returns what it saw."""

from tests.support.rehearsal import device  # isort: skip  (before vLLM)

import asyncio
import faulthandler
import gc
import os
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import MagicMock

import torch
import xxhash
from vllm.distributed.device_communicators import shm_broadcast
from vllm.model_executor.models import registry
from vllm.models.kimi_k3.common import mm_preprocess

from fleet.config import load_config
from fleet.engine import canary, engine, environment
from fleet.models.model import fetch
from fleet.plan import make_plan
from fleet.sync.export import Exporter
from tests.support.rehearsal import kernels, memory  # noqa: F401
from tests.support.rehearsal.llm import SteppedLLM
from tests.support.weights import staged

LATE_IMPORTS = (
    "distributed.elastic_ep.elastic_execute",
    "model_executor.models.transformers",
    "renderers.hf",
    "v1.worker.gpu.model_runner",
)
NORMS_AND_ROTARY = "rms_norm fused_add_rms_norm rotary_embedding rotary_embedding_query_only"
ENGINE = {
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 256,
    "gpu_memory_utilization": 0.001,
    "enforce_eager": True,
    # Their plain torch forms, which are also what a GPU's compiler is given.
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"ir_op_priority": {name: ["native"] for name in NORMS_AND_ROTARY.split()}},
}

engine.AsyncLLM.from_engine_args = SteppedLLM
registry._run_in_subprocess = lambda inspect: inspect()  # a new process would have no GPU
mm_preprocess.cached_get_image_processor = MagicMock()  # K3's is code in Moonshot's repository

# These only save time.
canary.PROMPTS = canary.PROMPTS[:1]
shm_broadcast.SpinCondition.__init__.__defaults__ = (0,)  # an idle rank would spin for a second
shm_broadcast.SHM_READER_RECHECK_INTERVAL_MS = 50  # one that does not spin can miss its signal
for name in LATE_IMPORTS:
    import_module(f"vllm.{name}")
gc.freeze()  # or every rank would scan all that has been imported, several times
gc.unfreeze = device.answer()


def play(scene, gpu, config, variables, *arguments):
    faulthandler.enable()
    torch.set_num_threads(1)
    device.gpu.name = gpu
    os.environ.update(variables, VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # a test on the CPU platform changes it
    config = config | {"device": "cuda", "colocate": True, "train": None}
    plan = make_plan(load_config(config | {"engine": ENGINE | config["engine"]}))
    (pool,) = plan.pools
    environment.configure(plan, pool, "a-0", node_ip="", ray_address="")

    async def run():
        ours = await engine.Engine.create(pool, lora_rank=0)
        try:
            return await scene(Replica(ours, plan), *arguments)
        finally:
            ours.stop()

    return asyncio.run(run())


class Replica:
    def __init__(self, ours, plan):
        self.engine, self._plan = ours, plan
        self.in_workers = ours.llm.collective_rpc

    async def check_start(self, prove):
        (pool,) = self._plan.config.pools.values()
        findings = await self.engine.check_start(pool, "node", prove, sleeps=True)
        self._shares = list((await self.engine.shares()).values())
        return findings

    @contextmanager
    def published(self, weights):
        exporter = Exporter(fetch(self._plan.model), self._plan.export_profile)
        with staged(exporter, weights, self._shares, size=1 << 24) as image:
            yield image

    async def load(self, version, weights):
        with self.published(weights) as image:
            findings = await self.engine.loader.reload(version, image)
        return {"findings": findings, "probe": await self.engine.probe(), **await self.tensors()}

    async def tensors(self):
        """By rank and name. Read without any code of the fleet's."""
        ranks = await self.in_workers(_tensors)
        rows = {(rank, name): own[name] for rank, own in enumerate(ranks) for name in own}
        return {key: {at: rows[at][key] for at in rows} for key in next(iter(rows.values()))}


def _tensors(worker):
    model, found = worker.get_model(), {}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
        found[name] = {
            "parameter": isinstance(tensor, torch.nn.Parameter),
            "address": tensor.data_ptr(),
            "digest": xxhash.xxh3_64_intdigest(data),
            "lost": bool((data == memory.GARBAGE).all()),
        }
    return found


def _fill_the_gpu(worker):
    device.gpu.free = 0


def _leave_out_the_last_layer(worker):
    """Without a word, as vLLM does for a layer of which it is sent nothing."""
    worker.weight_transfer_engine.recording.layers.popitem()


def _rebuild_a_kernel(worker):
    """As vLLM's online NVFP4 once did at every reload."""
    worker.get_model().model.layers[0].mlp.experts.routed_experts.quant_method.moe_kernel = None


def _drop_what_travels_whole(worker):
    worker.get_model().load_weights = list


FAULTS = {
    "layer": _leave_out_the_last_layer,
    "kernel": _rebuild_a_kernel,
    "loader": _drop_what_travels_whole,
}


async def life(replica, first, second, fault):
    """Of an engine that has started on `first`. It ends with two reloads that must be refused."""
    ours = replica.engine
    seen = {"cold": {"probe": await ours.probe(), **await replica.tensors()}}
    seen["cold"]["findings"] = await replica.check_start(prove=True)
    seen["model"] = await replica.in_workers(lambda worker: type(worker.get_model()).__name__)
    seen["changed"] = await replica.load(1, second)
    await replica.in_workers(_fill_the_gpu)  # so that vLLM unmaps the KV cache for each reload
    seen["back"] = await replica.load(2, first)
    await ours.loader.sleep()
    seen["asleep"] = await replica.tensors()
    seen["woken"] = await replica.load(3, second)

    with replica.published(first) as image:
        sums = image.sums.copy()
        image.sums[0] += 1
        seen["misread"] = await ours.loader.reload(4, image)
        image.sums = sums
        await ours.loader.sleep()
        await replica.in_workers(FAULTS[fault])
        seen["planted"] = await ours.loader.reload(5, image)
    return seen


def _blocks_in_use(worker):
    runner = worker.model_runner
    return [cache[: runner.kv_cache_config.num_blocks] for cache in runner.kv_caches]


async def wipe(replica):
    """Reload over a KV cache that is full of NaN."""
    await replica.check_start(prove=False)
    (caches,) = await replica.in_workers(_blocks_in_use)  # the one worker is in this process
    with torch.inference_mode():
        for cache in caches:
            cache.fill_(torch.nan)
    await replica.engine.loader.reload(1, None)
    (runner,) = await replica.in_workers(lambda worker: worker.model_runner)
    extensible = runner.extensible_kv_cache
    return {
        "layout": runner.cache_config.kv_cache_layout,
        "unmapped": extensible.size - extensible.physical_bytes if extensible else 0,
        "left": [int(cache.count_nonzero()) for cache in caches],
    }
