"""Two FSDP2 ranks, as threads cannot be. tests/jobs has them beside real engines."""

import pytest
import torch
import torch.distributed as dist

from fleet import PublishRejected, PublishReport, Rollout
from fleet.config import Train
from fleet.recipes.algorithm import Example
from fleet.recipes.trainer.policy import Policy, load_model
from fleet.sync.modules import tensors_of
from fleet.sync.ranks import Ranks
from fleet.sync.reference import ask, of_weights
from fleet.sync.sharded import is_sharded

pytestmark = pytest.mark.engine

SETTINGS = Train(micro_batch=1, learning_rate=1e-3)
EXAMPLES = [  # an odd number, so that one rank has nothing in the last pass
    Example(Rollout(prompt_ids=[i, 6], token_ids=[9, i], logprobs=[-5.0] * 2), i - 1.5)
    for i in range(3)
]
REPORT = PublishReport(version=1, step=1, replicas=[], bytes=0, transport="", seconds={})


def rank_of_two(rank, folder, rendezvous):
    alone = Policy(load_model(folder), SETTINGS, "cpu")
    expected = alone.update(EXAMPLES)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    policy = Policy(load_model(folder), SETTINGS, "cpu")
    assert is_sharded(tensors_of(policy.model)) and not is_sharded(tensors_of(alone.model))
    assert policy.update(EXAMPLES) == pytest.approx(expected, rel=0.02)

    whole = alone.model.state_dict()
    for name, tensor in policy.model.state_dict().items():
        assert (tensor.full_tensor() == whole.pop(name)).float().mean() > 0.97
    assert not whole

    def commit(score):
        (ours,), (theirs,) = score([[5, 6, 7]], False), of_weights(alone.model)([[5, 6, 7]])
        assert ours == pytest.approx(theirs, abs=0.1)
        return REPORT

    def reject(_):
        raise PublishRejected("planted")

    def score(*question):
        return ask(of_weights(policy.model), *question)

    with pytest.raises(PublishRejected, match="planted"):
        Ranks(sharded=True).first(reject, score)
    assert Ranks(sharded=True).first(commit, score) == REPORT
    dist.destroy_process_group()


@pytest.mark.timeout(200)
def test_two_ranks_train_as_one_and_score_together(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_of_two, (tiny_llama, tmp_path / "rendezvous"), nprocs=2)
