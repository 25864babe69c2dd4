"""AdamW over FP32 master weights, and its state on disk."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from fleet import ConfigError

FOLDER = "optimizer"
KINDS = ("masters", "exp_avg", "exp_avg_sq")
ADAM = partial(
    adamw,
    fused=True,
    amsgrad=False,
    beta1=0.9,
    beta2=0.999,
    weight_decay=0,
    eps=1e-8,
    maximize=False,
)
OTHER_LAYERS = "resume: the run began with another train.layers or lora"


class Optimizer:
    """Steps are far below BF16's resolution, so they add up in master weights.

    Each rank keeps the state of its own shards. With `offload`, that lies in host memory.
    """

    def __init__(self, parameters: Mapping[str, Tensor], *, offload: bool) -> None:
        self._parameters, self._offload, self.updates = parameters, offload, 0
        masters = {
            name: one.detach().to("cpu" if offload else one.device, torch.float32, copy=True)
            for name, one in parameters.items()
        }
        self.state = {"masters": masters} | {
            kind: {name: torch.zeros_like(one) for name, one in masters.items()}
            for kind in KINDS[1:]
        }

    @property
    def masters(self) -> list[Tensor]:
        return list(map(local, self.state["masters"].values()))

    def step(self, gradients: list[Tensor], learning_rate: float) -> None:
        """Offloaded state visits the device one tensor at a time, so that it needs little room."""
        masters, means, squares = (list(map(local, self.state[kind].values())) for kind in KINDS)
        if self._offload:
            for gradient, *on_host in zip(gradients, masters, means, squares, strict=True):
                master, mean, square = moved = [one.to(gradient.device) for one in on_host]
                self._adam([master], [gradient], [mean], [square], lr=learning_rate)
                for home, stepped in zip(on_host, moved, strict=True):
                    home.copy_(stepped)
        else:
            self._adam(masters, gradients, means, squares, lr=learning_rate)
        self.updates += 1

    def save(self, checkpoint: Path, steps: int) -> None:
        """Every rank writes its own shards."""
        counts = {"steps": torch.tensor(steps), "updates": torch.tensor(self.updates)}
        _on_all_ranks(dcp.save, self.state | counts, checkpoint / FOLDER)

    def restore(self, checkpoint: Path) -> int:
        """Returns its steps. Each rank reads what it needs, however many wrote it."""
        if (checkpoint / "trainer.pt").exists():
            return self._restore_format_1(checkpoint)
        saved = dcp.FileSystemReader(checkpoint / FOLDER).read_metadata().state_dict_metadata
        names = {key.removeprefix("masters.") for key in saved if key.startswith("masters.")}
        if names != self._parameters.keys():
            raise ConfigError(OTHER_LAYERS)
        counts = {"steps": torch.tensor(0), "updates": torch.tensor(0)}
        _on_all_ranks(dcp.load, self.state | counts, checkpoint / FOLDER)
        self.updates = int(counts["updates"])
        return int(counts["steps"])

    def _adam(self, masters: list[Tensor], *rest: list[Tensor], lr: float) -> None:
        counts = torch.full([len(masters)], float(self.updates), device=masters[0].device)
        tensors: Any = masters, *rest, [], [*counts]
        ADAM(*tensors, lr=lr)

    def _restore_format_1(self, checkpoint: Path) -> int:
        """Release 0.1.0 wrote a file for each worker, with its rows of each tensor in order."""
        first = torch.load(checkpoint / "trainer.pt", "cpu", mmap=True)
        others = (checkpoint / f"trainer-{rank}.pt" for rank in range(1, first["workers"]))
        files = [first, *(torch.load(file, "cpu", mmap=True) for file in others)]
        if len(first["masters"]) != len(self._parameters):
            raise ConfigError(OTHER_LAYERS)
        for kind in KINDS:
            for index, tensor in enumerate(self.state[kind].values()):
                rows = (f[kind][index] if kind in f else f["moments"][index][kind] for f in files)
                whole = torch.cat([*rows])
                if isinstance(tensor, DTensor):
                    each = -(-len(whole) // dist.get_world_size())
                    whole = whole[dist.get_rank() * each :][:each]
                local(tensor).copy_(whole)
        self.updates = int(first["updates"])
        return self.updates


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _on_all_ranks(action: Callable[..., Any], state: dict[str, Any], folder: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # with one worker
            action(state, checkpoint_id=folder)
    except dcp.CheckpointException as error:  # which is no Exception, and buries its cause
        raise next(iter(error.failures.values()))[0] from None
