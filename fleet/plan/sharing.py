"""Fit a plan to fewer GPUs than it has processes, by giving each a budget on a shared one.

Ray's fraction of a GPU is the budget's fraction of its memory, so whatever Ray places, fits.
"""

import math
from dataclasses import dataclass, replace

from fleet.config import Train
from fleet.errors import FleetError
from fleet.plan import memory
from fleet.plan.memory import GIB, usable
from fleet.plan.planner import Plan, PoolPlan


@dataclass(frozen=True)
class Demand:
    """The bytes of a GPU that each replica of a pool needs."""

    pool: PoolPlan
    beside_kv: int
    least: int
    most: int
    """More would go unused. It equals `least` if the config fixes the size."""


def is_needed(plan: Plan, gpus: int, *, outside_trainer: bool) -> bool:
    """Whether processes must share GPUs.

    An outside trainer may run anywhere, so replicas make room for it only if there is one GPU.
    """
    if plan.device != "cuda" or _shared_gpus(plan, gpus) < 1:
        return False
    if outside_trainer and plan.ranks <= gpus:
        return gpus == 1 and plan.trainer_gpus > 0
    return plan.ranks + plan.trainer_gpus * plan.trainer_workers > gpus


def share(plan: Plan, gpus: int, gpu_bytes: int, *, outside_trainer: bool) -> Plan:
    """Raises FleetError if it does not fit."""
    demands = [_demand(plan, pool, gpu_bytes) for pool in plan.pools if pool.ranks == 1]
    shared = _shared_gpus(plan, gpus)
    if plan.trainer_gpus and plan.trainer_workers == 1 and (plan.trainer or gpus == 1):
        if shared == 1:
            return _share_with_trainer(plan, demands, gpu_bytes, outside_trainer)
        shared -= 1
    return _share_among_replicas(plan, demands, shared, gpu_bytes)


def smallest_gpu(plan: Plan) -> int | None:
    """The memory of the smallest GPU that replicas and the built-in trainer can share, if any."""
    if not is_needed(plan, 1, outside_trainer=False) or plan.trainer is None:
        return None
    needs = _least([_demand(plan, pool, None) for pool in plan.pools])
    return math.ceil((needs + _trainer_needs(plan)[0]) / memory.GPU_UTILIZATION)


def _shared_gpus(plan: Plan, gpus: int) -> int:
    """How many can be shared. NCCL needs a whole GPU for each rank of a group."""
    ranks = sum(len(pool.replicas) * pool.ranks for pool in plan.pools if pool.ranks > 1)
    workers = plan.trainer_workers
    return gpus - ranks - (workers if workers > 1 and plan.trainer_gpus else 0)


def _demand(plan: Plan, pool: PoolPlan, gpu_bytes: int | None) -> Demand:
    config, shape = plan.config, plan.model.shape
    asked = config.engine | config.pools[pool.name].engine
    beside_kv = memory.engine_on_gpu(shape, pool.engine, config.lora.rank if config.lora else 0)
    if asked.get("kv_cache_memory_bytes"):
        return Demand(pool, beside_kv, beside_kv + pool.kv_bytes, beside_kv + pool.kv_bytes)
    # A sequence's last block is partly empty, and vLLM keeps one more that no sequence uses.
    least = beside_kv + pool.kv_bytes + memory.kv_per_rank(shape, 1, 2 * memory.KV_BLOCK_TOKENS)
    if gpu_bytes and (fraction := asked.get("gpu_memory_utilization")):
        least = max(least, int(fraction * gpu_bytes))
        return Demand(pool, beside_kv, least, least)
    sequences = pool.engine.get("max_num_seqs") or memory.BATCH_SEQUENCES
    return Demand(pool, beside_kv, least, least + (sequences - 1) * pool.kv_bytes)


def _trainer_needs(plan: Plan) -> list[int]:
    """The bytes to train as the config says, and those to train an adapter on frozen weights."""
    if not plan.trainer_gpus:
        return [0]
    shape, train = plan.model.shape, plan.config.train or Train()
    length = max(pool.engine.get("max_model_len", shape.max_positions) for pool in plan.pools)
    working = memory.CUDA_CONTEXT + memory.trainer_activations(shape, train, length)
    return [working + memory.trainer_state(shape, train.layers), working + memory.weights(shape)]


def _share_with_trainer(plan: Plan, demands: list[Demand], gpu_bytes: int, outside: bool) -> Plan:
    """Of what is to spare, half goes to the trainer and half to KV caches."""
    spare = usable(gpu_bytes) - _least(demands)
    trainer = _trainer_needs(plan)[0]
    if outside:  # what it needs is a guess, and no reason to refuse
        if spare <= 0 and plan.ranks == 1:
            return plan
        trainer = next((need for need in _trainer_needs(plan) if need <= spare), 0)
    if (spare := spare - trainer) < 0:
        raise FleetError(_refusal(demands, trainer, 1, gpu_bytes))
    replicas = _count(demands)
    if spare >= 1.5 * (another := max((demand.least for demand in demands), default=spare + 1)):
        replicas, spare = replicas + 1, spare - another  # left free, for `scale`
    extra = spare // 2 // max(1, replicas)
    budgets = [min(demand.least + extra, demand.most) for demand in demands]
    trainer += spare - extra * replicas
    gpus = _fraction(trainer, gpu_bytes)
    plan = replace(_with_budgets(plan, demands, budgets, gpu_bytes), trainer_gpus=gpus)
    if plan.trainer is None:
        return plan
    resources = plan.trainer.resources | {"GPU": gpus}
    return replace(plan, trainer=replace(plan.trainer, resources=resources, budget=trainer))


def _share_among_replicas(plan: Plan, demands: list[Demand], gpus: int, gpu_bytes: int) -> Plan:
    """In equal parts, which Ray cannot place so as to leave gaps."""
    part = usable(gpu_bytes) // math.ceil(_count(demands) / gpus)
    if any(demand.least > part for demand in demands):
        raise FleetError(_refusal(demands, 0, gpus, gpu_bytes))
    budgets = [part if demand.most > demand.least else demand.least for demand in demands]
    return _with_budgets(plan, demands, budgets, gpu_bytes)


def _with_budgets(plan: Plan, demands: list[Demand], budgets: list[int], gpu_bytes: int) -> Plan:
    pools = {pool.name: pool for pool in plan.pools}
    for demand, budget in zip(demands, budgets, strict=True):
        pool, kv_bytes = demand.pool, budget - demand.beside_kv
        engine = pool.engine | {
            # Or vLLM would size it from the GPU's free memory, which its neighbours are changing.
            "kv_cache_memory_bytes": kv_bytes,
            # vLLM still checks that this much is free, once it has made its context.
            "gpu_memory_utilization": (budget - memory.CUDA_CONTEXT) / gpu_bytes,
        }
        resources = pool.resources | {"GPU": _fraction(budget, gpu_bytes)}
        pools[pool.name] = replace(
            pool, engine=engine, kv_bytes=kv_bytes, resources=resources, budget=budget
        )
    return replace(plan, pools=list(pools.values()))


def _fraction(budget: int, gpu_bytes: int) -> float:
    """Ray counts in ten-thousandths."""
    return 10_000 * budget // usable(gpu_bytes) / 10_000


def _count(demands: list[Demand]) -> int:
    return sum(len(demand.pool.replicas) for demand in demands)


def _least(demands: list[Demand]) -> int:
    return sum(len(demand.pool.replicas) * demand.least for demand in demands)


def _refusal(demands: list[Demand], trainer: int, gpus: int, gpu_bytes: int) -> str:
    needs = [
        f"{len(d.pool.replicas)} x {d.least / GIB:.1f} GiB for the replicas of {d.pool.name}, "
        f"of which {(d.least - d.beside_kv) / GIB:.1f} is KV cache"
        for d in demands
    ]
    keys = [f"pools.{demand.pool.name}.replicas" for demand in demands] + ["engine.max_model_len"]
    if trainer:
        needs.append(f"{trainer / GIB:.1f} GiB for the trainer")
        keys += ["train.layers", "train.micro_batch", "train.max_tokens"]
    return (
        f"there are too few GPUs for one each, and {gpus} x {usable(gpu_bytes) / GIB:.1f} GiB "
        f"is too little to share. It takes {'; and '.join(needs)}. "
        f"Use more GPUs or a smaller model, or lower one of {', '.join(keys)}"
    )
