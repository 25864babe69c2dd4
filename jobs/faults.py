"""Faults to plant in a live fleet, for chaos.py and the tests. No config can select them.

They send functions to vLLM's workers, which needs VLLM_ALLOW_INSECURE_SERIALIZATION=1.
"""

import os
from contextlib import contextmanager, suppress
from itertools import starmap
from unittest.mock import patch

import numpy as np
import psutil
import ray
import torch

from fleet.cluster.hardware import actor_name
from fleet.sync.sender import Sender

TENSOR = "model.layers.1.self_attn.o_proj.weight"


def status_of(fleet, replica):
    return next(status for status in fleet.status().replicas if status.name == replica)


def actor_of(fleet, replica):
    name = actor_name(fleet.run_dir, replica, status_of(fleet, replica).restarts)
    actors = ray.util.list_named_actors(all_namespaces=True)  # another job may have started it
    return ray.get_actor(**next(actor for actor in actors if actor["name"] == name))


def on_workers(fleet, replica, function):
    """Call function(worker) in each of a replica's vLLM workers."""
    calling = actor_of(fleet, replica).bypass.remote(lambda llm: llm.collective_rpc(function))
    return ray.get(calling, timeout=120)


def on_last_rank(fleet, replica, function):
    def call(worker):
        if worker.rank == worker.parallel_config.world_size - 1:
            function(worker)

    on_workers(fleet, replica, call)


def edit_next_load(fleet, replica, edit, *, before_digests=False):
    """edit(name, tensor) gives the tensors that one rank gets in place of that one."""

    def plant(worker):
        from fleet.engine import worker as ours

        def edited(tensors):
            return ((name, new) for name, tensor in tensors for new in edit(name, tensor))

        model, read = worker.get_model(), ours.read_image

        def read_once(*arguments):
            ours.read_image = read
            return edited(read(*arguments))

        def load_once(tensors):
            del model.load_weights
            return model.load_weights(edited(tensors))

        if before_digests:
            ours.read_image = read_once
        else:
            model.load_weights = load_once

    on_last_rank(fleet, replica, plant)


def drop_a_tensor(fleet, replica):
    edit_next_load(fleet, replica, lambda name, tensor: [tensor] * (name != TENSOR))


def double_a_tensor(fleet, replica):
    """In place of another of its size, so that vLLM takes the fused layer for whole."""
    copies = {TENSOR.replace("o_proj", "k_proj"): 2, TENSOR.replace("o_proj", "v_proj"): 0}
    edit_next_load(fleet, replica, lambda name, tensor: [tensor] * copies.get(name, 1))


def flip_a_bit(fleet, replica):
    """Between the store and a worker. It is a value's lowest, which no canary could see."""

    def flip(name, tensor):
        if name == TENSOR:
            tensor.view(torch.uint8)[0, 0] ^= 1
        return [tensor]

    edit_next_load(fleet, replica, flip, before_digests=True)


@contextmanager
def a_bit_flipped_in_transit():
    """The image's first, between the trainer and the stores."""
    send = Sender.send

    def flip(offset, data):
        return offset, data ^ (offset + np.arange(len(data)) == 0)

    def flipping(sender, staging, pieces, deliver):
        return send(sender, staging, starmap(flip, pieces), deliver)

    with patch.object(Sender, "send", flipping):
        yield


def spoil_next_load(fleet, replica):
    """After the digests and the ledger are satisfied, as a wrong conversion would."""
    edit_next_load(fleet, replica, lambda name, tensor: [-tensor if "norm" in name else tensor])


def plant_a_nan(fleet, replica):
    on_last_rank(fleet, replica, lambda w: w.get_model().model.norm.weight.data.fill_(torch.nan))


def signal_a_rank_in_generation(fleet, replica, number):
    def plant(worker):
        layer = worker.get_model().model.layers[1]
        layer.register_forward_pre_hook(lambda *_: os.kill(os.getpid(), number))

    on_last_rank(fleet, replica, plant)


def signal_a_rank_in_a_reload(fleet, replica, number):
    def halfway(name, tensor):
        if name == TENSOR:
            os.kill(os.getpid(), number)
        return [tensor]

    edit_next_load(fleet, replica, halfway)


def kill_the_actor(fleet, replica):
    psutil.Process(status_of(fleet, replica).pid).kill()


def named(prefix, processes):
    """Those that still exist: Ray's helpers come and go."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith(prefix):
                found.append(process)
    return found


def store_among(processes):
    (store,) = named("ray::WeightStor", processes)
    return store


def kill_the_store():
    """Of a local cluster that this process started."""
    store_among(psutil.Process().children(recursive=True)).kill()


def overflowing(model):
    """Finite weights that give NaN."""
    weights = model.state_dict()
    return weights | {n: torch.full_like(weights[n], 1e38) for n in weights if "norm" in n}
