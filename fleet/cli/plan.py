"""What `fleet check` prints."""

from rich.console import Console
from rich.table import Table

from fleet.plan import Plan, memory
from fleet.profiles import PROFILES


def print_plan(plan: Plan) -> None:
    shape, on_gpus = plan.model.shape, plan.device == "cuda"
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"Model: {plan.model.name}, about {shape.parameters / 1e9:.2f} B parameters")
    console.print(f"Device: {plan.device}\n")

    table = Table("Placement", "Count", "Ranks", "GPUs", "Per GPU", "Host memory", box=None)
    total_gpus = total_memory = 0.0

    def add(name: str, count: int, ranks: int, resources: dict[str, float], held: int) -> None:
        nonlocal total_gpus, total_memory
        gpus = resources.get("GPU", 0)
        total_gpus += count * gpus
        total_memory += count * resources["memory"]
        per_gpu = _gib(held / gpus) if gpus else "-"
        table.add_row(name, str(count), str(ranks), f"{gpus:g}", per_gpu, _gib(resources["memory"]))

    for pool in plan.pools:
        held = pool.weight_bytes + pool.kv_bytes
        add(f"{pool.name} ({pool.profile})", len(pool.replicas), pool.ranks, pool.resources, held)
    if trainer := plan.trainer:
        add("trainer", trainer.workers, 1, trainer.resources, trainer.state_bytes)
    console.print(table)

    console.print()
    for pool in plan.pools:
        console.print(f"Kernels of {pool.name}: {PROFILES[pool.profile].kernels}.")
    console.print("\nFigures are estimates for one of each row. A replica lies on one node.")
    if on_gpus:
        console.print("Per GPU counts weights, optimizer state and one full sequence's KV cache.")
    console.print(
        f"In all: {total_gpus:g} GPUs and {_gib(total_memory)} of host memory, plus a weight store "
        f"of {_gib(memory.weight_store(shape))} on each node that has a replica."
    )


def _gib(nbytes: float) -> str:
    return f"{nbytes / memory.GIB:,.1f} GiB"
