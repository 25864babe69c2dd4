"""Four real ranks export their shards. tests/profiles has such ranks beside real engines."""

import copy
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from fleet import PublishRejected
from fleet.profiles import PROFILES
from fleet.profiles.kimi_k3 import miniature
from fleet.sync.adapter import is_factor, manifest_of
from fleet.sync.blocks import Tally
from fleet.sync.export import Exporter
from fleet.sync.layout import Layout
from fleet.sync.modules import tensors_of
from fleet.sync.ranks import Ranks
from fleet.sync.sharded import ShardedExporter
from tests.support.models import adapted, save, tiny_model
from tests.support.weights import checked_blocks

pytestmark = pytest.mark.engine

RANKS = 4
NORM, HEAD = "model.norm.weight", "lm_head.weight"


def sums_together(exporter, tensors, layout):
    """Also the share of the model that this rank read, and what was gathered."""

    def export():
        with sharded.export(tensors) as parts:
            return sum(len(block.data) for block in checked_blocks(parts, layout, tally, 1 << 20))

    ranks, sharded = Ranks(sharded=True), ShardedExporter(exporter)
    tally = Tally(layout, exporter.tied if layout.has_base else {})
    ranks.each(lambda: sharded.prepare(tensors, layout.manifest))
    read = ranks.each(export)
    ranks.add_up(tally.table)
    return tally.finish().tolist(), read / layout.nbytes, sharded.gathered


def compare(exporter, model, shard, most=1.2 / RANKS, gathers=()):
    whole = tensors_of(model)
    factors = manifest_of({name: tuple(whole[name].shape) for name in filter(is_factor, whole)})
    layout = Layout.of(exporter.manifest).extended(factors)
    alone = Tally(layout, exporter.tied)
    list(checked_blocks(exporter.export(whole, layout.manifest), layout, alone, 1 << 20))
    sums, read, gathered = sums_together(exporter, dict(tensors_of(shard(model))), layout)
    assert (sums, gathered) == (alone.finish().tolist(), list(gathers))
    assert read <= most


def assert_adapter_alone(exporter, whole, sharded):
    layout = Layout.of({}).extended(exporter.adapter_of(whole, alone=True), alone=True)
    assert exporter.adapter_of(sharded, alone=True) == layout.manifest
    alone = Tally(layout, {})
    list(checked_blocks(exporter.export(whole, layout.manifest), layout, alone))
    assert sums_together(exporter, dict(sharded), layout)[0] == alone.finish().tolist()


def by_columns(model):
    mesh = init_device_mesh("cpu", [RANKS])
    return {
        n: distribute_tensor(t, mesh, [Shard(t.ndim - 1)]) for n, t in model.state_dict().items()
    }


def one_of_the_ranks(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    square = init_device_mesh("cpu", [2, 2], mesh_dim_names=("copies", "shards"))
    for kind in "llama", "granitemoe", "qwen3_moe":
        compare(exporter := Exporter(folder / kind), tiny_model(kind, 1), fully_shard)
        compare(exporter, tiny_model(kind, 2), by_columns)
    compare(exporter, tiny_model(kind, 3), lambda model: fully_shard(model, mesh=square))
    compare(exporter, tiny_model(kind, 4), lambda m: fully_shard(m, mesh=square["shards"]), 0.6)
    compare(
        Exporter(miniature.cached(), PROFILES["kimi_k3"]), miniature.random_twin(1), fully_shard
    )
    if find_spec("peft"):
        from peft import LoraConfig

        model = adapted(tiny_model(seed=5).float(), LoraConfig(target_modules=["q_proj"]))
        whole = tensors_of(copy.deepcopy(model))
        compare(llama := Exporter(folder / "llama"), model, fully_shard)
        assert_adapter_alone(llama, whole, tensors_of(model))

    def without_a_layer(model):
        return {n: t for n, t in by_columns(model).items() if ".layers.1." not in n}

    lenient, model = Exporter(folder / kind, frozen=["*.layers.1.*"]), tiny_model(kind, 8)
    model.model.layers[1] = tiny_model(kind).model.layers[1]
    compare(lenient, model, without_a_layer, 0.4)

    def with_a_partial_sum(model):
        tensors, mesh = by_columns(model), init_device_mesh("cpu", [RANKS])
        tensors[NORM] = DTensor.from_local(model.model.norm.weight * (rank == 2), mesh, [Partial()])
        return tensors

    compare(exporter, tiny_model(kind, 6), with_a_partial_sum, gathers=[NORM])

    def strided(mesh, *placements):
        def shard(model):
            return by_columns(model) | {
                HEAD: distribute_tensor(model.lm_head.weight, mesh, placements)
            }

        return shard

    line = init_device_mesh("cpu", [RANKS])
    compare(
        exporter, tiny_model(kind), strided(line, _StridedShard(0, split_factor=2)), 0.35, [HEAD]
    )
    compare(exporter, tiny_model(kind), strided(square, _StridedShard(0, split_factor=2), Shard(0)))

    convert = exporter._naming.to_checkpoint
    exporter._naming.to_checkpoint = lambda tensors, **options: convert(
        ((name, -t if "o_proj" in name else t) for name, t in tensors), **options
    )
    computed = [f"model.layers.{index}.self_attn.o_proj.weight" for index in (0, 1)]
    compare(exporter, tiny_model(kind, 7), fully_shard, 0.3, computed)

    tensors = by_columns(tiny_model(kind))
    tensors[computed[0]].to_local()[0, 0] = torch.nan if rank == 3 else 0
    with pytest.raises(PublishRejected, match=f"{computed[0]} holds non-finite"):
        sums_together(exporter, tensors, Layout.of(exporter.manifest))
    dist.destroy_process_group()


@pytest.mark.timeout(400)
def test_the_ranks_shards_add_up_to_what_one_process_exports(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for kind in "llama", "granitemoe", "qwen3_moe":
        save(tiny_model(kind), tmp_path / kind)
    torch.multiprocessing.spawn(one_of_the_ranks, (tmp_path,), nprocs=RANKS)
