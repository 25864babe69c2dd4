"""What `fleet check --hardware` adds: who lies on each GPU, and with how much of its memory."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from rich.table import Table

from fleet.plan import colocation, demand, memory
from fleet.plan.layout import Layout, Tenant
from fleet.plan.memory import gib

Kinds = tuple[str | None, ...]
"""For each tenant of a GPU its pool, or None for the trainer."""


def placement_table(layout: Layout) -> Table:
    table = Table("Node", "GPUs", "Hold", box=None)
    for number, node in enumerate(layout.nodes):
        for _, run in groupby(enumerate(node), lambda gpu: _kinds(gpu[1])):
            indexes, alike = zip(*run, strict=True)
            names: dict[str | None, list[str]] = {}
            for tenant in (tenant for tenants in alike for tenant in tenants):
                names.setdefault(tenant.pool, []).append(tenant.name)
            held = ", ".join(_span(each[0], each[-1]) for each in names.values())
            table.add_row(str(number), _span(indexes[0], indexes[-1]), held or "nothing")
    return table


def memory_table(layout: Layout) -> Table:
    table = Table("Memory per GPU", "Process", "Needs", "Gets", box=None)
    alike = Counter(_kinds(tenants) for node in layout.nodes for tenants in node if tenants)
    for kinds, count in alike.items():
        turns = ["generating", "training"] if layout.plan.takes_turns else [""]
        for turn in turns:
            label = f"{count} GPU{'s' * (count > 1)} {turn}"
            for kind, processes in Counter(kinds).items():
                name, needs, gets = _use(layout, kind, turn)
                name = f"{processes} x {name}" if processes > 1 else name
                table.add_row(label, name, *(gib(size) if size else "-" for size in (needs, gets)))
                label = ""
    return table


def kv_caches(layout: Layout) -> Iterator[str]:
    for pool in layout.plan.pools:
        room = layout.replica_budget(pool) - layout.demands[pool.name].beside_kv
        kv = pool.engine.get("kv_cache_memory_bytes") or room
        tokens = kv // memory.kv_on_gpu(pool.model.shape, pool.engine, pool.ranks, 1)
        yield (
            f"Each rank of {pool.name} holds {gib(pool.weight_bytes / pool.ranks)} of weights, "
            f"and {gib(kv)} of KV cache for {tokens:,} tokens."
        )


def _use(layout: Layout, pool_name: str | None, turn: str) -> tuple[str, int, int]:
    """A process's name, what it needs, and its budget. 0 is unknown, or has no budget."""
    plan = layout.plan
    if pool := next((pool for pool in plan.pools if pool.name == pool_name), None):
        if turn == "training":
            return f"{pool.name}, asleep", memory.engine_asleep(pool.ranks), 0
        return pool.name, layout.demands[pool.name].least, layout.replica_budget(pool)
    name = "trainer" if plan.trainer else "your trainer"
    if turn == "generating" and plan.trainer:
        resting = colocation.resting_bytes(plan, layout.hardware.gpus, guessed=False)
        return f"{name}, resting", resting, 0
    if turn == "generating":
        return f"{name}, resting", 0, layout.left_by_replicas
    return name, demand.of_trainer(plan) if plan.trainer else 0, layout.trainer_budget


def _kinds(tenants: list[Tenant]) -> Kinds:
    return tuple(tenant.pool for tenant in tenants)


def _span(first: object, last: object) -> str:
    return str(first) if first == last else f"{first} to {last}"
