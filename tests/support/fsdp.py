"""A trainer of two FSDP2 ranks, as Ray tasks beside a real fleet."""

import os
import tempfile

import ray
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests.support.models import nudged


def _rank(fleet, make_model, rendezvous, rank, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    try:
        models = nudged(make_model()), make_model()
        return [fleet.publish(fully_shard(model), **options) for model in models]
    finally:
        dist.destroy_process_group()


def publish_from_two_ranks(fleet, make_model, **options):
    """A model that is a step away, and then the model. Returns both reports."""
    task = ray.remote(num_cpus=0, max_calls=1)(_rank)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [task.remote(fleet, make_model, f"{folder}/file", rank, options) for rank in (0, 1)]
        first, second = ray.get(ranks, timeout=600)
    assert first == second
    return first
