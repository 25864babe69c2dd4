import torch

from fleet.engine.audit.ledger import Ledger
from fleet.engine.cpu.repairs import LARGE_BYTES, Recycler
from fleet.sync.digests import digest


def large():
    return torch.empty_strided((2, LARGE_BYTES // 4), (1, 2), dtype=torch.bfloat16)


def test_memory_is_reused_only_once_nothing_refers_to_it():
    with Recycler():
        view = large().fill_(1)[1]
        second = large().fill_(2)
        assert (second.stride(), view[0]) == ((1, 2), 1)
        del view
        assert torch.empty_like(second)[0, 0] == 1  # fresh memory would hold zeros


def test_one_tensor_loaded_into_two_layers_is_not_taken_for_a_repeat():
    ledger = Ledger({"w": digest(b"\1")})
    with ledger, Recycler():
        ((_, tensor),) = ledger.receive([("w", torch.ones(1, dtype=torch.uint8))])
        first, second = (large().copy_(tensor).data_ptr() for _ in range(2))
    assert first == second
    assert ledger.faults(optional=lambda _: False) == []
