"""What each process of a plan needs of a GPU, in bytes."""

from dataclasses import dataclass, replace

from fleet.config import Train
from fleet.plan import memory
from fleet.plan.planner import Plan, PoolPlan


@dataclass(frozen=True)
class Demand:
    """What each replica of a pool needs of each of its GPUs."""

    pool: PoolPlan
    beside_kv: int
    least: int
    most: int
    """More would go unused. It equals `least` if the config fixes the size."""
    utilization: float | None
    """The config's own `gpu_memory_utilization`."""

    def on_shared_gpu(self, budget: int, fraction: float, gpu_bytes: int) -> PoolPlan:
        """The pool, with replicas of one rank that keep to `budget` and reserve `fraction`."""
        pool, kv_bytes = self.pool, budget - self.beside_kv
        engine = pool.engine | {
            # Or vLLM would size it from the GPU's free memory, which its neighbours are changing.
            "kv_cache_memory_bytes": kv_bytes,
            # vLLM still checks that this much is free, once it has made its context.
            "gpu_memory_utilization": (budget - memory.CUDA_CONTEXT) / gpu_bytes,
        }
        resources = pool.resources | {"GPU": fraction}
        return replace(pool, engine=engine, kv_bytes=kv_bytes, resources=resources, budget=budget)


def of_replica(plan: Plan, pool: PoolPlan, gpu_bytes: int | None = None) -> Demand:
    """Given `gpu_bytes`, the config's own share of a GPU counts as needed."""
    config, shape = plan.config, pool.model.shape
    asked = config.engine | config.pools[pool.name].engine
    fraction, kv = asked.get("gpu_memory_utilization"), pool.kv_bytes // pool.ranks
    rank = config.lora.rank if config.lora and not pool.frozen else 0
    held = pool.weight_bytes + memory.adapter(shape, rank)
    beside_kv = memory.engine_on_gpu(shape, pool.engine, held, pool.ranks)
    if asked.get("kv_cache_memory_bytes"):
        return Demand(pool, beside_kv, beside_kv + kv, beside_kv + kv, fraction)
    # A sequence's last block is partly empty, and vLLM keeps one more that no sequence uses.
    least = beside_kv + kv + memory.kv_per_rank(shape, pool.ranks, 2 * memory.KV_BLOCK_TOKENS)
    if gpu_bytes and fraction:
        least = max(least, int(fraction * gpu_bytes))
        return Demand(pool, beside_kv, least, least, fraction)
    sequences = pool.engine.get("max_num_seqs") or memory.BATCH_SEQUENCES
    return Demand(pool, beside_kv, least, least + (sequences - 1) * kv, fraction)


def of_trainer(plan: Plan, *, frozen: bool = False) -> int:
    """Of each worker in an update. With `frozen` weights, it trains only an adapter."""
    if not plan.trainer_gpus:
        return 0
    shape, train = plan.model.shape, plan.config.train or Train()
    length = max(pool.max_model_len for pool in plan.policy_pools)
    state = memory.weights(shape) // train.workers if frozen else state_in_update(plan)
    return state + memory.trainer_beside_state(shape, train, length, plan.config.lora)


def state_in_update(plan: Plan) -> int:
    """Each worker's weights, gradients and optimizer state, as far as they are on its device."""
    train = plan.config.train or Train()
    state = memory.offloaded_state if plan.takes_turns else memory.trainer_state
    return state(plan.model.shape, train.layers, plan.config.lora) // train.workers
