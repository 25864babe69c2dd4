"""What the benchmarks share: results, timing, memory, and the models that they measure."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import torch
from torch.distributed.tensor import DTensor

from fleet.heap import trim_heap as trim_heap  # so that reuse counts as growth
from fleet.models.model import Model, fetch

if TYPE_CHECKING:
    from fleet import Fleet

ROUNDS = 3
MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
CHANGED = 0.02


class Result(NamedTuple):
    name: str
    value: float
    unit: str
    baseline: float
    """In the same unit."""
    target: str | None
    met: bool | None
    profile: dict[str, float]
    """Where the value's time went, or what else explains it."""

    def __str__(self) -> str:
        name, value, unit, baseline, target, met, profile = self
        ratio = f" beside {baseline:.4g} ({value / baseline:.3g}x)" if baseline else ""
        parts = ", ".join(f"{part} {figure:.3g}" for part, figure in profile.items())
        verdict = f". Target {target}: {'met' if met else 'MISSED'}" if target else ""
        line = f"{name}: {value:.4g} {unit}{ratio}{verdict}"
        return line + f" [{parts}]" * bool(parts)


def compare(
    name: str,
    value: float,
    unit: str,
    baseline: float,
    *,
    at_least: float = 0,
    at_most: float = float("inf"),
    **profile: float,
) -> Result:
    """The bounds are on the value as a multiple of the baseline."""
    target = f"at least {at_least:.3g}x" if at_least else f"at most {at_most:.3g}x"
    met = at_least <= value / baseline <= at_most
    return Result(name, value, unit, baseline, target, met, profile)


def paired(measure: Callable[[], dict[str, float]], rounds: int = ROUNDS) -> dict[str, float]:
    """Medians, after a round to warm up. Each round measures every side, so noise falls on all."""
    _, *results = (measure() for _ in range(rounds + 1))
    return {name: median(result[name] for result in results) for name in results[0]}


def timed(work: Callable[[], object]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began


@contextmanager
def scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="fleet-bench-") as folder:
        yield Path(folder)


def stored_bytes(pid: int) -> int:
    """The room that a weight store's files take. They have no names, and may be sparse."""
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # it was closed meanwhile
            if (
                S_ISREG((file := link.stat()).st_mode)
                and not file.st_nlink
                and "plasma" not in str(link.readlink())
            ):
                files[file.st_dev, file.st_ino] = 512 * file.st_blocks
    return sum(files.values())


def folder_of(model: str) -> Path:
    return fetch(Model.find(MODELS[model]))


@torch.no_grad()
def step(model: torch.nn.Module) -> None:
    """Stands in for a trainer's step: it flips the last bit of one value in 50, at random."""
    for parameter in model.parameters():
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        words = local.view(-1).view(torch.int16)
        words[torch.randint(len(words), [int(CHANGED * len(words))], device=words.device)] ^= 1


def publish(fleet: "Fleet", model: torch.nn.Module, **options: Any) -> dict[str, float]:
    """The seconds of the whole and of each stage, and those that the trainer spent scoring."""
    starts, ends = list[float](), list[float]()
    with (
        model.register_forward_pre_hook(lambda *_: starts.append(perf_counter())),
        model.register_forward_hook(lambda *_: ends.append(perf_counter())),
    ):
        began = perf_counter()
        stages = fleet.publish(model, **options).seconds
        return {"fleet": perf_counter() - began, **stages, "scoring": sum(ends) - sum(starts)}


def watching_memory(pid: int | None = None) -> AbstractContextManager[list[int]]:
    """The most by which its private memory grew."""

    def private() -> int:
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    process = psutil.Process(pid)
    before = private()
    return watching(lambda: private() - before)


@contextmanager
def watching(sample: Callable[[], int]) -> Iterator[list[int]]:
    """The most that it gave, sampled every 2 ms."""

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], sample())

    done, peak = threading.Event(), [0]
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
