"""The trainer's Ray actor: a thin shell around a Policy."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import ray

from fleet import Fleet, PublishReport
from fleet.config import Train
from fleet.fetch import fetch
from fleet.model import Model
from fleet.plan.installed import threads_each
from fleet.train.grpo import Example

STATE = "trainer.pt"


class TrainerWorker:
    """torch is imported inside the methods, so that the driver never pays for it."""

    def __init__(self, model: Model, settings: Train, rank: int) -> None:
        self._model, self._settings, self._rank = model, settings, rank
        self._device = "cuda" if ray.get_gpu_ids() else "cpu"

    def load(self) -> None:
        import torch
        from transformers import AutoTokenizer

        from fleet.train.policy import Policy

        # Training and generation take turns, so the trainer may use every core.
        torch.set_num_threads(threads_each(self._settings.workers))
        self._policy = Policy(folder := fetch(self._model), self._settings, self._device)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)

    def listen(self) -> tuple[str, int]:
        """Open the workers' rendezvous, on a port that stays held."""
        host = ray.util.get_node_ip_address()
        self._listener = socket.create_server((host, 0))
        return host, self._listener.getsockname()[1]

    def join(self, host: str, port: int, seconds: float) -> None:
        import torch.distributed as dist

        if host == "127.0.0.1":
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        size, timeout, first = self._settings.workers, timedelta(seconds=seconds), self._rank == 0
        listener = self._listener.detach() if first else None
        store = dist.TCPStore(host, port, size, first, timeout, master_listen_fd=listener)
        backend = "nccl" if self._device == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=self._rank, world_size=size, timeout=timeout
        )

    def update(self, examples: Sequence[Example], tokens: int) -> dict[str, float]:
        return self._policy.update(examples, tokens)

    def attach(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def publish(self) -> PublishReport:
        return self._fleet.publish(self._policy.model)

    def save(self, folder: Path, updates: int) -> None:
        """In a form that transformers loads, with the optimizer's state beside it."""
        import torch

        self._policy.model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        with open(folder / STATE, "wb") as state:  # a path would hide why a write failed
            torch.save(self._policy.state() | {"updates": updates}, state)
        for file in folder.iterdir():
            with open(file, "rb") as written:
                os.fsync(written.fileno())

    def restore(self, folder: Path) -> int:
        """The number of updates that the checkpoint has had."""
        import torch

        state = torch.load(folder / STATE, map_location="cpu")
        self._policy.restore(state)
        return int(state["updates"])
