import pytest
import torch

from fleet.sync.manifest import whole, within
from fleet.sync.views import Tracer

SHAPE = (4, 1, 6, 8)


def traced(function):
    with Tracer() as tracer:
        result = function(tracer.stand_in("w", SHAPE, torch.bfloat16))
    return tracer.view_of(result), tracer.computed


@pytest.mark.parametrize(
    "function",
    [
        lambda w: w,
        lambda w: w[2, 0].chunk(2)[1],
        lambda w: w.narrow(3, 2, 4).data,
        lambda w: w.unbind()[3].squeeze().t()[1:3],
        lambda w: w.transpose(2, 3).contiguous()[1:, :, 4:].clone()[0].unsqueeze(0),
        lambda w: w.float()[1, 0, 2, 3],
        lambda w: w.view(24, 8)[6:12].view(1, 6, 8),
    ],
)
def test_a_view_is_the_box_whose_values_it_has(function):
    (_, box, dims), computed = traced(function)
    values = torch.arange(192.0).view(SHAPE)
    order = [*dims, *(dim for dim in range(4) if dim not in dims)]
    found = values[within(box, whole(SHAPE))].permute(order)
    assert found.flatten().equal(function(values).flatten()) and not computed


@pytest.mark.parametrize(
    "function",
    [
        lambda w: -w,
        lambda w: torch.cat([w, w]),
        lambda w: w[..., ::2],
        lambda w: w.view(-1)[4:12],
        lambda w: w.view(4, 6, 2, 4).transpose(2, 3).reshape(SHAPE),
        lambda w: w.expand(4, 2, 6, 8),
        lambda w: w.half(),
        lambda w: w.view(torch.int16),
        lambda w: w.clone().mul_(2),
        lambda w: torch.full([1], w[0, 0, 0, 0].item()),
    ],
)
def test_anything_else_counts_as_computing(function):
    assert traced(function)[1] == {"w"}
