"""The models that are measured, and a stand-in for a trainer's step."""

from pathlib import Path
from time import perf_counter

import torch

from fleet import Fleet
from fleet.models.model import Model, fetch

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
CHANGED = 0.02


def folder_of(model: str) -> Path:
    return fetch(Model.find(MODELS[model]))


@torch.no_grad()
def step(model: torch.nn.Module) -> None:
    """Flip the last bit of one value in 50, at random."""
    for parameter in model.parameters():
        words = parameter.view(-1).view(torch.int16)
        words[torch.randint(len(words), [int(CHANGED * len(words))])] ^= 1


def publish(fleet: Fleet, model: torch.nn.Module) -> dict[str, float]:
    """The seconds of the whole and of each stage, and those that the trainer spent scoring."""
    starts, ends = list[float](), list[float]()
    with (
        model.register_forward_pre_hook(lambda *_: starts.append(perf_counter())),
        model.register_forward_hook(lambda *_: ends.append(perf_counter())),
    ):
        began = perf_counter()
        stages = fleet.publish(model).seconds
        return {"fleet": perf_counter() - began, **stages, "scoring": sum(ends) - sum(starts)}
