"""Faults to plant in a live fleet, for chaos.py and the tests. No config can select them.

They send functions to vLLM's workers, which needs VLLM_ALLOW_INSECURE_SERIALIZATION=1.
"""

import os
from contextlib import contextmanager, suppress
from unittest.mock import patch

import numpy as np
import psutil
import ray
import torch

from fleet.bench.faults import until_the_next_load_ends
from fleet.cluster.hardware import actor_name
from fleet.sync import blocks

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


def edit_next_load(fleet, replica, edit, *, after_checksums=False):
    """edit(name, part) may change one rank's part of each tensor, where it lies in a parameter."""

    def plant(worker):
        from fleet.engine import private
        from fleet.engine.replay import Replay

        layers, fill, convert = (
            worker.weight_transfer_engine.recording.layers,
            Replay.fill,
            private.convert,
        )

        def edit_layer(layer, only=None):
            for name, copies in layers[layer].items():
                for copy in copies if only is None or only is getattr(layer, name) else ():
                    edit(copy.name, copy.place_in(getattr(layer, name)))

        def fill_and_edit(replay, parameter, image):
            fill(replay, parameter, image)
            for layer in layers:
                edit_layer(layer, parameter)

        if after_checksums:
            patching = patch.object(private, "convert", lambda it: edit_layer(it) or convert(it))
        else:
            patching = patch.object(Replay, "fill", fill_and_edit)
        until_the_next_load_ends(worker, patching)

    on_last_rank(fleet, replica, plant)


def drop_a_tensor(fleet, replica):
    edit_next_load(fleet, replica, lambda name, part: name == TENSOR and part.zero_())


def flip_a_bit(fleet, replica):
    """Between the store and a worker. It is a value's lowest, which no canary could see."""
    edit_next_load(fleet, replica, lambda name, part: name == TENSOR and flip_lowest_bit(part, 0))


def flip_lowest_bit(tensor, index):
    tensor.data.view(torch.int16)[np.unravel_index(index, tensor.shape)] ^= 1


@contextmanager
def a_bit_flipped_in_transit():
    """The first of a publish, between the trainer and the stores."""
    check, flips = blocks.check, iter([1])

    def check_and_flip(*arguments):
        checked = check(*arguments)
        checked.block.data[0] ^= next(flips, 0)
        return checked

    with patch.object(blocks, "check", check_and_flip):
        yield


def spoil_next_load(fleet, replica):
    """After the checksums are satisfied, as a wrong conversion would."""
    edit_next_load(
        fleet, replica, lambda name, part: "norm" in name and part.neg_(), after_checksums=True
    )


def plant_a_nan(fleet, replica):
    on_last_rank(fleet, replica, lambda w: w.get_model().model.norm.weight.data.fill_(torch.nan))


def compute_nans(fleet, replica):
    """From sound weights, as a faulty kernel would, until the next load."""

    def plant(worker):
        hook = worker.get_model().model.norm.register_forward_hook
        until_the_next_load_ends(worker, hook(lambda _, __, out: (out[0] * torch.nan, out[1])))

    on_last_rank(fleet, replica, plant)


def signal_a_rank_in_generation(fleet, replica, number):
    def plant(worker):
        layer = worker.get_model().model.layers[1]
        layer.register_forward_pre_hook(lambda *_: os.kill(os.getpid(), number))

    on_last_rank(fleet, replica, plant)


def signal_a_rank_in_a_reload(fleet, replica, number):
    edit_next_load(fleet, replica, lambda name, _: name == TENSOR and os.kill(os.getpid(), number))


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
