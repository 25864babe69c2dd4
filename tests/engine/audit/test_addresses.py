from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.forward_context import set_forward_context

from fleet.engine.audit.addresses import AddressWatch, reachable_tensors
from tests.support.layers import CPU


@pytest.fixture
def model():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model[0].kernel = SimpleNamespace(tables={"a": [torch.ones(2)]}, alias=model[0].bias.data)
    model[0].kernel.itself = model[0].kernel
    return model


@pytest.fixture
def load(model):
    watch = AddressWatch(model, torch.device("cpu"))

    def load(change):
        watch.before_load()
        change(model[0])
        return dict(watch.after_load())

    return load


def test_a_refresh_in_place_passes(load):
    assert load(lambda layer: layer.weight.data.add_(1)) == {}


def test_a_parameter_whose_data_is_repointed_fails(load):
    found = load(lambda layer: setattr(layer.weight, "data", layer.weight.data.clone()))
    assert found == {("0", "weight"): "moved to a new address"}


def test_a_tensor_deep_in_plain_objects_is_watched(load):
    found = load(lambda layer: layer.kernel.tables.update(a=[torch.ones(2)]))
    assert found == {("0", "kernel.tables['a'][0]"): "moved to a new address"}
    assert list(load(lambda layer: layer.kernel.tables.clear()).values()) == ["was released"]


def test_a_copy_passes_only_while_the_captured_original_has_its_values(load):
    def copy(offset):
        return lambda layer: setattr(layer.kernel, "alias", layer.bias.data + offset)

    assert [load(copy(0)), load(copy(0))] == [{}, {}]
    assert list(load(copy(1))) == [("0", "kernel.alias")]


def test_a_tensor_that_has_no_address_is_passed_over(model, load):
    with FakeTensorMode():
        model[0].kernel.example = torch.ones(2)
    model[0].kernel.mask = torch.ones(2).to_sparse()
    assert load(lambda layer: None) == {}


@pytest.mark.engine
@pytest.mark.contract
def test_the_audit_keeps_out_of_the_state_of_vllms_compiler(worker, monkeypatch, tmp_path):
    """It would find fake tensors there, and through them every global of the process."""

    @support_torch_compile
    class Compiled(torch.nn.Module):
        def __init__(self, *, vllm_config):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x: torch.Tensor):
            return self.linear(x)

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # for CUDA's kernels
    compilation = worker.compilation_config
    compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "inductor"
    compilation.splitting_ops, compilation.compile_sizes = [], []
    compiled = Compiled(vllm_config=worker)
    with set_forward_context(None, worker):
        compiled(torch.ones(3, 4))
    assert set(reachable_tensors(compiled, CPU)) == {("linear", "weight"), ("linear", "bias")}
