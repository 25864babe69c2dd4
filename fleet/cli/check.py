"""What `fleet check` prints."""

import os
import shutil
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from fleet.plan import Plan, PoolPlan, colocation, demand, memory, sharing
from fleet.plan.memory import gib
from fleet.profiles import PROFILES
from fleet.recipes.data.sources import Shuffled
from fleet.recipes.task import LoadedTask
from fleet.runs.records import STORED_BYTES_PER_TOKEN, run_folder


def print_plan(plan: Plan) -> None:
    shape, on_gpus = plan.model.shape, plan.device == "cuda"
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"Model: {plan.model.name}, about {shape.parameters / 1e9:,.4g} B parameters")
    console.print(f"Device: {plan.device}\n")

    table = Table("Placement", "Count", "Ranks", "GPUs", "Per GPU", "Host memory", box=None)
    total_gpus = total_memory = 0.0

    def add(name: str, count: int, ranks: int, resources: dict[str, float], held: int) -> None:
        nonlocal total_gpus, total_memory
        gpus = resources.get("GPU", 0)
        total_gpus += count * gpus
        total_memory += count * resources["memory"]
        per_gpu = gib(held / gpus) if gpus else "-"
        reserved = f"{gpus:g}"
        if plan.takes_turns and not gpus:
            reserved, per_gpu = "in turn", gib(held)
        table.add_row(name, str(count), str(ranks), reserved, per_gpu, gib(resources["memory"]))

    for pool in plan.pools:
        held = pool.weight_bytes + pool.kv_bytes
        add(f"{pool.name} ({pool.profile})", len(pool.replicas), pool.ranks, pool.resources, held)
    if trainer := plan.trainer:
        add("trainer", trainer.workers, 1, trainer.resources, trainer.state_bytes)
    console.print(table)

    console.print()
    for pool in plan.pools:
        console.print("\n".join(_about(plan, pool)))
    if plan.takes_turns:
        console.print("\n".join(_turns(plan, plan.ranks)))
    console.print("\nFigures are estimates for one of each row.")
    if on_gpus:
        console.print("Per GPU counts weights, optimizer state and KV: by default, one sequence's.")
    console.print(
        f"In all: {total_gpus:g} GPUs and {gib(total_memory)} of host memory, plus a weight store "
        f"of {gib(memory.weight_store(shape))} on each node that has a replica"
        + (", and on the one that publishes." if plan.config.weights.deltas else ".")
    )
    console.print(_growth(plan))
    if (smallest := sharing.smallest_gpu(plan)) and smallest <= max(memory.GPUS.values()):
        console.print(f"With fewer GPUs they share. One would need {gib(smallest)}.")


def _turns(plan: Plan, gpus: int) -> Iterator[str]:
    resting = colocation.resting_bytes(plan, gpus, guessed=not plan.trainer)
    awake = max(demand.of_replica(plan, pool).least for pool in plan.pools)
    asleep = colocation.sleeping_bytes(plan, gpus)
    training = f"needs {gib(demand.of_trainer(plan))}" if plan.trainer else "has the rest"
    yield "\nThe trainer and the replicas take turns. Of each GPU:"
    yield f"  Generating, a replica needs {gib(awake)}, and the trainer keeps {gib(resting)}."
    yield f"  Training, the replicas keep {gib(asleep)}, and the trainer {training}."


def _growth(plan: Plan) -> str:
    folder = next(filter(os.path.exists, (run_folder(plan.config.run_dir) / "it").parents))
    rate = f"Stored rollouts take about {STORED_BYTES_PER_TOKEN} bytes for each sampled token"
    if train := plan.config.train:
        step = train.prompts * train.samples * train.max_tokens * STORED_BYTES_PER_TOKEN
        rate += f": up to {step / 2**20:,.1f} MiB a step, and {gib(step * train.steps)} in all"
    return f"{rate}. The run directory's disk has {gib(shutil.disk_usage(folder).free)} free."


def print_task(task: LoadedTask) -> None:
    source = task.source
    size = f"{len(source.problems):,} to train on" if isinstance(source, Shuffled) else "generated"
    reward, tools = task.settings.reward or task.reward.name, ", ".join(task.tools) or "none"
    print(
        f"\nTask: {task.settings.dataset} ({size}, {len(task.held_out):,} held out). "
        f"Reward: {reward}. Tools: {tools}."
    )


def _about(plan: Plan, pool: PoolPlan) -> Iterator[str]:
    profile = PROFILES[pool.profile]
    yield f"Kernels of {pool.name}: {profile.kernels}."
    yield from profile.describe(plan.model.shape, pool.engine, plan.device)
    if plan.device == "cuda" and profile.gpus:
        yield from _fit(pool, profile.gpus)


def _fit(pool: PoolPlan, gpus: tuple[str, ...]) -> Iterator[str]:
    weights, kv = (nbytes / pool.ranks / 1e9 for nbytes in (pool.weight_bytes, pool.kv_bytes))
    yield f"Each GPU holds {weights:.0f} GB of weights, and {kv:.1f} GB of KV cache."
    share = pool.engine["gpu_memory_utilization"]
    for gpu in gpus:
        nbytes = memory.GPUS[gpu]
        spare = share * nbytes / 1e9 - weights - kv
        wording = "fits, {:.0f} GB to spare" if spare > 0 else "does not fit, {:.0f} GB short"
        verdict = wording.format(abs(spare))
        yield f"  {pool.ranks} x {gpu}, at {share:.0%} of {nbytes / 1e9:.0f} GB each: {verdict}"
