import pytest
import torch

from fleet.engine.audit.ledger import Ledger
from fleet.engine.protocol import Findings


def faults_after(load):
    ledger = Ledger()
    target = torch.zeros(8, dtype=torch.uint8)
    with ledger:
        ((_, tensor),) = ledger.receive([("w", torch.tensor([1, 2, 3, 4], dtype=torch.uint8))])
        load(target, tensor)
    return ledger.faults()


@pytest.mark.parametrize(
    "load",
    [
        lambda target, w: target[:2].copy_(w.narrow(0, 2, 2)),  # one rank's shard
        lambda target, w: (target[:2].copy_(w[:2]), target[2:4].copy_(w[2:])),  # a fused tensor
        lambda target, w: (target[:4].copy_(w), target[4:].copy_(w)),  # into two parameters
        lambda target, w: target.copy_(torch.cat([w, w])),
        lambda target, w: target.fill_(w[0].item()),
        lambda target, w: target.__setitem__(slice(4), w),
    ],
)
def test_the_ways_in_which_loaders_read_all_count(load):
    assert faults_after(load) == []


@pytest.mark.parametrize(
    ("load", "problem"),
    [
        (lambda target, w: w.view(2, 2).t()[0].shape, "was never consumed"),
        (lambda target, w: target[:4].to("meta").copy_(w), "was never consumed"),
        (lambda target, w: (target[:4].copy_(w), target[:4].copy_(w)), "was consumed twice"),
    ],
)
def test_a_tensor_must_be_read_exactly_once(load, problem):
    assert faults_after(load) == [("ledger", f"w {problem}")]


@pytest.mark.parametrize(("second_rank", "failed"), [(["a"], False), (["a", "b"], True)])
def test_under_expert_parallel_some_rank_must_read_each_expert(second_rank, failed):
    report = {"violations": [], "kernels": [], "weights": [], "hardware": ""}
    reports = [report | {"elsewhere": skipped} for skipped in (["b"], second_rank)]
    assert Findings.of_ranks(reports).faults == (
        {"ledger": "b was consumed by no rank"} if failed else {}
    )
