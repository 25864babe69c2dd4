"""One of the trainer's processes: a thin shell around a Policy."""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import ray

from fleet import Fleet, FleetError, PublishReport
from fleet.models.model import fetch
from fleet.models.vision import Vision, has_processor
from fleet.plan import Plan
from fleet.plan.installed import threads_each
from fleet.plan.memory import CUDA_CONTEXT, GIB
from fleet.recipes.algorithm import Example


class TrainerWorker:
    """torch is imported inside the methods, so that the driver never pays for it."""

    def __init__(self, plan: Plan, rank: int) -> None:
        assert plan.config.train and plan.trainer
        self._model, self._settings, self._rank = plan.model, plan.config.train, rank
        self._budget, self._colocated = plan.trainer.budget, plan.config.colocate
        self._lora, self._seed = plan.config.lora, plan.config.seed
        self._processing = plan.processor_options, plan.trusts_remote_code
        self._device = "cuda" if plan.trainer_gpus else "cpu"

    @ray.method
    def run(self, call: Callable[["TrainerWorker"], object]) -> object:
        """The one remote method, so that an actor takes the same calls as a Ray Train worker."""
        import torch

        try:
            return call(self)
        except torch.OutOfMemoryError as error:
            if not self._budget:
                raise
            raise FleetError(
                f"the trainer has outgrown its {self._budget / GIB:.1f} GiB of the shared GPU. "
                "Lower train.pass_tokens, train.max_tokens or train.layers"
            ) from error

    def load(self) -> None:
        import torch
        from transformers import AutoTokenizer

        from fleet.recipes.trainer.policy import load_model

        torch.set_num_threads(threads_each(self._settings.workers))
        self._loaded = load_model(folder := fetch(self._model))
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        sees = self._model.shape.takes_images and has_processor(folder)
        self._vision = Vision(folder, *self._processing) if sees else None
        if self._lora:
            from fleet.recipes.trainer.adapter import name_base, with_adapter

            self._loaded = with_adapter(self._loaded, self._lora, self._settings.layers, self._seed)
            if not self._model.loader:  # only a profile knows the name of a model that it brings
                name_base(self._loaded, self._model.name, self._model.revision)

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

    def attach(self, fleet: Fleet) -> None:
        import torch

        from fleet.recipes.trainer.policy import Policy

        if self._budget:  # or torch's cache would grow into the room of a replica that restarts
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction((self._budget - CUDA_CONTEXT) / total)
        self._fleet = fleet
        self._policy = Policy(
            self._loaded, self._settings, self._device, offload=self._colocated, vision=self._vision
        )

    def update(self, examples: Sequence[Example], step: int) -> dict[str, float]:
        import torch

        metrics = self._policy.update(examples, step)
        if self._colocated:
            torch.cuda.empty_cache()  # or the replicas would find no room to wake in
        return metrics

    def publish(self) -> PublishReport:
        return self._fleet.publish(self._policy.model, adapter_only=self._policy.has_adapter)

    def save(self, folder: Path, steps: int) -> None:
        """Saves what transformers or PEFT loads, and beside it the optimizer's state."""
        self._policy.save(folder, steps)
        if not self._rank:
            (self._vision.processor if self._vision else self._tokenizer).save_pretrained(folder)
            for file in filter(Path.is_file, folder.iterdir()):
                with open(file, "rb") as written:
                    os.fsync(written.fileno())

    def restore(self, folder: Path) -> int:
        return self._policy.restore(folder)
