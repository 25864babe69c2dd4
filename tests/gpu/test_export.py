"""A trainer's tensors on a GPU, as far as the node's weight store."""

import pytest
import torch

from fleet.sync.export import Exporter
from tests.support.models import adapted, save, tiny_model
from tests.support.weights import assert_same, received, through_shared_buffers

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def test_refilled_buffers_give_the_bytes_of_a_cpu(tmp_path):
    exporter = Exporter(save(model := tiny_model("mixtral"), tmp_path))
    expected = received(exporter, model)
    assert_same(received(exporter, through_shared_buffers(model.cuda())), expected)


def test_an_adapter_gives_the_bytes_of_a_cpu(tmp_path):
    peft = pytest.importorskip("peft")
    exporter = Exporter(save(model := tiny_model(), tmp_path))
    model = adapted(model, peft.LoraConfig(target_modules="all-linear", lora_alpha=24))
    expected = received(exporter, model)
    assert_same(received(exporter, model.cuda()), expected)
