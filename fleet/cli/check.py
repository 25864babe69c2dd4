"""What `fleet check` prints."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace

from rich.console import Console
from rich.table import Table

from fleet.cli import gpus
from fleet.config import Config
from fleet.config.data_files import shown
from fleet.errors import ConfigError
from fleet.models.model import Model
from fleet.plan import Plan, PoolPlan, colocation, demand, kernels, make_plan, memory, sharing
from fleet.plan.hardware import GPUS, Hardware
from fleet.plan.layout import Layout, lay_out
from fleet.plan.memory import gib
from fleet.profiles import PROFILES
from fleet.recipes.data.sources import Shuffled
from fleet.recipes.task import LoadedTask, prepare_task
from fleet.runs.records import STORED_BYTES_PER_TOKEN, run_folder


def check_here(config: Config) -> None:
    plan = make_plan(config, to_start=False)
    print_plan(plan)
    if train := plan.config.train:
        print_task(prepare_task(plan, train)[0])


def check_on(named: str, config: Config) -> None:
    """The task is left out: its data and its functions may exist only there."""
    hardware = Hardware.parse(named)
    if config.device == "cpu":
        raise ConfigError("device: is cpu, and --hardware plans for GPUs. Set device=cuda")
    print_layout(lay_out(make_plan(replace(config, device="cuda"), to_start=False), hardware))


def print_plan(plan: Plan) -> None:
    on_gpus = plan.device == "cuda"
    _print(_model(plan), f"Device: {plan.device}\n", _reservations(plan, per_gpu=True), "")
    for pool in plan.pools:
        _print(*_about(plan, pool))
        if on_gpus and (named := PROFILES[pool.profile].gpus):
            _print(*_fit(pool, named))
    if plan.takes_turns:
        _print(*_turns(plan))
    _print("\nFigures are estimates for one of each row.")
    if on_gpus:
        _print("Per GPU counts weights, optimizer state and KV: by default, one sequence's.")
    _print(_totals(plan, sum(count * each.get("GPU", 0) for _, count, _, each, _ in _rows(plan))))
    _print(_growth(plan))
    smallest = sharing.smallest_gpu(plan)
    if smallest and smallest <= max(gpu.nbytes for gpu in GPUS.values()):
        _print(f"With fewer GPUs they share. One would need {gib(smallest)}.")


def print_layout(layout: Layout) -> None:
    plan, gpu = layout.plan, layout.hardware.gpu
    _print(
        _model(plan),
        f"Hardware: {layout.hardware}, SM{gpu.capability}, each with {gib(gpu.nbytes)}, of which "
        f"{gib(memory.usable(gpu.nbytes))} is planned for\n",
    )
    tables = gpus.placement_table(layout), gpus.memory_table(layout)
    for table in _reservations(plan, per_gpu=False), *tables:
        _print(table, "")
    _print(*gpus.kv_caches(layout), *(line for pool in plan.pools for line in _about(plan, pool)))
    _print(
        "",
        _totals(plan, sum(bool(tenants) for node in layout.nodes for tenants in node)),
        f"It fits, by estimates that were never measured on a GPU. The kernels are those that "
        f"vLLM {kernels.vllm_version()} would choose.",
    )
    if plan.trainer:
        _print("The task was not checked. To check it, leave out --hardware.")


def _print(*parts: str | Table) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for part in parts:
        console.print(part)


def _model(plan: Plan) -> str:
    return f"Model: {_sized(plan.model)}"


def _sized(model: Model) -> str:
    return f"{model.name}, about {model.shape.parameters / 1e9:,.4g} B parameters"


def _rows(plan: Plan) -> Iterator[tuple[str, int, int, dict[str, float], int]]:
    """A name, how many there are, and the ranks, reservation and bytes held of each."""
    for pool in plan.pools:
        held = pool.weight_bytes + pool.kv_bytes
        yield f"{pool.name} ({pool.profile})", len(pool.replicas), pool.ranks, pool.resources, held
    if trainer := plan.trainer:
        yield "trainer", trainer.workers, 1, trainer.resources, demand.state_in_update(plan)


def _reservations(plan: Plan, *, per_gpu: bool) -> Table:
    heads = "Placement", "Count", "Ranks", "GPUs", *["Per GPU"] * per_gpu, "Host memory"
    table = Table(*heads, box=None)
    for name, count, ranks, each, held in _rows(plan):
        in_turn = plan.takes_turns and "GPU" not in each
        reserved = "in turn" if in_turn else f"{each.get('GPU', 0):.4g}"
        on_gpu = gib(held / ranks) if in_turn or "GPU" in each else "-"
        row = name, str(count), str(ranks), reserved, *[on_gpu] * per_gpu, gib(each["memory"])
        table.add_row(*row)
    return table


def _totals(plan: Plan, used_gpus: float) -> str:
    host = sum(count * each["memory"] for _, count, _, each, _ in _rows(plan))
    return (
        f"In all: {used_gpus:g} GPU{'s' * (used_gpus != 1)} and {gib(host)} of host memory, plus a "
        f"weight store of {gib(memory.weight_store(plan.model.shape))} on each node that has a "
        "replica" + (", and on the one that publishes." if plan.config.weights.deltas else ".")
    )


def _turns(plan: Plan) -> Iterator[str]:
    resting = colocation.resting_bytes(plan, plan.ranks, guessed=not plan.trainer)
    awake = max(demand.of_replica(plan, pool).least for pool in plan.pools)
    asleep = colocation.sleeping_bytes(plan, plan.ranks)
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
    named = task.settings.reward or [scorer.name for scorer in task.scorers] or "none"
    tools = ", ".join(task.tools) or "none"
    reward = named if isinstance(named, str) else ", ".join(named)
    counts = f"{size}, {len(task.held_out):,} held out"
    if task.settings.max_prompt_tokens:
        counts += f", {task.left_out:,} left out as too long"
    print(f"\nTask: {shown(task.settings.dataset)} ({counts}). Reward: {reward}. Tools: {tools}.")


def _about(plan: Plan, pool: PoolPlan) -> Iterator[str]:
    profile = PROFILES[pool.profile]
    kernels = pool.kernels or profile.kernels
    if pool.frozen:
        yield f"{pool.name} is frozen, on {_sized(pool.model)}."
        if (stored := pool.model.shape.quantization) and not profile.accepts(pool.model.shape):
            kernels = f"those that vLLM has for {stored}"
    yield f"Kernels of {pool.name}: {kernels}."
    yield from profile.describe(pool.model.shape, pool.engine, plan.device)


def _fit(pool: PoolPlan, named: tuple[str, ...]) -> Iterator[str]:
    weights, kv = (nbytes / pool.ranks / 1e9 for nbytes in (pool.weight_bytes, pool.kv_bytes))
    yield f"Each GPU holds {weights:.0f} GB of weights, and {kv:.1f} GB of KV cache."
    share = pool.engine["gpu_memory_utilization"]
    for gpu in named:
        nbytes = GPUS[gpu].nbytes
        spare = share * nbytes / 1e9 - weights - kv
        wording = "fits, {:.0f} GB to spare" if spare > 0 else "does not fit, {:.0f} GB short"
        verdict = wording.format(abs(spare))
        yield f"  {pool.ranks} x {gpu}, at {share:.0%} of {nbytes / 1e9:.0f} GB each: {verdict}"
