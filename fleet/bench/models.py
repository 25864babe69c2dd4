"""The models that are measured, and a stand-in for an optimizer step."""

from pathlib import Path

import torch

from fleet.fetch import fetch
from fleet.model import Model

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
