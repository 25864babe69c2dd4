"""Loaders of every habit, traced and then replayed through vLLM's own layerwise reload."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.weight_utils import composed_weight_loader

from fleet.engine.transfer import StoreTransferEngine, StoreUpdateInfo
from fleet.sync.export import Exporter
from fleet.sync.manifest import whole
from tests.support.layers import CPU
from tests.support.weights import staged

pytestmark = pytest.mark.contract


def copy(param, tensor):
    param.data.copy_(tensor)


def padded(param, tensor):
    param.data[:6].copy_(tensor[:6])
    param.data[6:].fill_(0)


MAPPED = {
    "whole": ((8, 8), copy, 128),
    "rows": ((4, 8), lambda param, t: copy(param, t.narrow(0, 4, 4)), 64),
    "columns": ((8, 2), lambda param, t: copy(param, t[:, 2:4].contiguous()), 32),
    "transposed": ((4, 8), lambda param, t: copy(param, t.t()[4:]), 64),
    "padded": ((8, 8), padded, 96),
    "scattered": ((8, 16), lambda param, t: copy(param.data.zero_()[:, ::2], t), 128),
}
"""Each has a parameter's shape, its loader, and the bytes that it needs of a tensor of 8 by 8."""
UNMAPPED = {
    "computed": ((8, 8), lambda param, t: copy(param, -t), 128),
    "composed": ((8, 8), composed_weight_loader(copy, torch.exp), 128),
    "interleaved": ((4, 8), lambda param, t: copy(param, t[::2]), 128),
    "broadcast": ((8, 8), lambda param, t: param.data.copy_(t[0].expand(8, 8)), 128),
}
LOADERS = MAPPED | UNMAPPED


class Model(torch.nn.Module):
    def __init__(self, *kinds):
        super().__init__()
        for kind in kinds:
            parameter = torch.nn.Parameter(torch.ones(LOADERS[kind][0]).bfloat16(), False)
            parameter.weight_loader = LOADERS[kind][1]
            self.add_module(kind, torch.nn.ParameterDict({"weight": parameter}))
        record_metadata_for_reloading(self)

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name.split(".")[0] in LOADERS:
                (parameter := self.get_parameter(name)).weight_loader(parameter, tensor)


class Plain:
    """A profile whose trainer has the checkpoint's names."""

    tied, fp32 = {}, set()
    naming = lambda self, *_: self  # noqa: E731
    is_weight = staticmethod(lambda _: True)
    to_checkpoint = staticmethod(lambda tensors, borrowed: tensors)
    pack = staticmethod(lambda name, rows: [(name, rows)])


@pytest.fixture
def reload(tmp_path, monkeypatch, worker):
    def reload(model, *others, damaged=False, other_share=()):
        """Returns the transfer engine, once the model is seen to hold what its loaders give."""
        names = [*dict(model.named_parameters()), *others]
        tensors = {name: torch.randn(8, 8).bfloat16() for name in names}
        save_file(tensors, tmp_path / "model.safetensors")
        parallel = SimpleNamespace(rank=0, enable_expert_parallel=False)
        config = SimpleNamespace(
            parallel_config=parallel,
            model_config=SimpleNamespace(model=tmp_path, hf_text_config=None),
        )
        transfer = StoreTransferEngine(None, config, CPU, model)
        shares = transfer.recording.share(), list(other_share)
        with staged(Exporter(tmp_path, Plain()), tensors, shares) as image:
            sums = (image.sums + damaged).tobytes()
            transfer.start_weight_update()
            transfer.receive_weights(
                StoreUpdateInfo([image.paths["node"]], sums, pickle.dumps(image.layout))
            )
            transfer.finish_weight_update()
        (expected := Model(*dict(model.named_children()))).load_weights(
            item for item in tensors.items() if Plain.is_weight(item[0])
        )
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        return transfer

    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    return reload


@pytest.mark.parametrize("kind", LOADERS)
def test_a_rank_reads_what_its_loader_keeps_or_else_the_whole_tensor(reload, kind):
    address = (model := Model(kind)).get_parameter(name := f"{kind}.weight").data_ptr()
    transfer = reload(model)
    assert (transfer.faults(), transfer.received()) == ([], LOADERS[kind][2])
    assert list(transfer.recording.whole) == [name] * (kind in UNMAPPED)
    assert model.get_parameter(name).data_ptr() == address


@pytest.mark.parametrize("kind", LOADERS)
def test_other_bytes_than_the_trainer_summed_are_named(reload, kind):
    faults = reload(Model(kind), damaged=True).faults()
    assert faults == [("digests", f"{kind}.weight differs from what was sent")]


def test_layers_of_all_kinds_load_from_an_image_that_another_pool_has_cut(reload):
    cuts = [(f"{kind}.weight", ((1, 5), (3, 7))) for kind in LOADERS]
    transfer = reload(Model(*LOADERS), other_share=cuts)
    assert (transfer.faults(), len(transfer.recording.whole)) == ([], len(UNMAPPED))


@pytest.mark.parametrize("source", [lambda param, t: t, lambda param, t: param.data])
def test_a_loader_that_also_refreshes_a_copy_of_its_own_goes_on_doing_so(
    reload, monkeypatch, source
):
    def loader(param, tensor):
        copy(param, tensor)
        if not param.is_meta:  # as Kimi K3's do
            mirror.copy_(source(param, tensor))

    monkeypatch.setitem(LOADERS, "whole", ((8, 8), loader))
    mirror = torch.zeros(8, 8).bfloat16()
    assert list(reload(Model("whole")).recording.whole) == ["whole.weight"]


def test_a_layer_that_the_trainer_does_not_have_is_left_alone(reload, monkeypatch):
    monkeypatch.setattr(Plain, "is_weight", staticmethod(lambda name: "rows" not in name))
    model = Model("rows", "columns")
    transfer = reload(model)
    assert (transfer.left_alone(), transfer.faults()) == ({"rows"}, [])


def test_a_tensor_that_no_loader_reads_is_named(reload):
    faults = reload(Model("rows"), "unknown.weight").faults()
    assert faults == [("ledger", "unknown.weight was never consumed")]


def test_a_model_that_cannot_be_traced_takes_everything_whole(reload):
    model = Model("rows", "columns")
    load = model.load_weights
    model.load_weights = lambda tensors: load((n, t) for n, t in tensors if t.float().numpy().size)
    transfer = reload(model)
    assert transfer.recording.share() == [
        (n, whole((8, 8))) for n in ("columns.weight", "rows.weight")
    ]
    assert transfer.faults() == []
