"""Two FSDP2 ranks, as threads cannot be. tests/jobs has them beside real engines."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils._pytree import tree_map

from fleet import PublishRejected, PublishReport, Rollout
from fleet.config import Train
from fleet.config.schema import Lora
from fleet.models.vision import Vision
from fleet.recipes.algorithm import Example
from fleet.recipes.trainer import logprobs
from fleet.recipes.trainer.adapter import with_adapter
from fleet.recipes.trainer.optimizer import local
from fleet.recipes.trainer.policy import Policy, load_model
from fleet.sync.modules import tensors_of
from fleet.sync.ranks import Ranks
from fleet.sync.reference import ask, of_weights
from fleet.sync.sharded import is_sharded
from tests.support.models import save, tiny_model
from tests.support.pictures import picture, rollout_with
from tests.support.weights import assert_same

pytestmark = pytest.mark.engine

SETTINGS = Train(micro_batch=1, learning_rate=1e-3, kl_weight=0.1)
OFTEN = replace(SETTINGS, updates=2, algorithm="cispo")
EXAMPLES = [  # an odd number, so that one rank has nothing in the last pass
    Example(Rollout(prompt_ids=[i, 6], token_ids=[9, i], logprobs=[-5.0] * 2), i - 1.5)
    for i in range(3)
]
REPORT = PublishReport(version=1, step=1, replicas=[], bytes=0, transport="", seconds={})


def whole_state(policy):
    return tree_map(lambda tensor: tensor.full_tensor(), policy.optimizer.state)


def with_adapters_and_images(folder):
    """The second rank's only pass has no image, so its tower has no gradient of its own."""
    vision = Vision(folder, {})
    rollouts = [rollout_with(vision, images, [9, 10]) for images in ([picture(0)], [])]
    for model in load_model(folder), with_adapter(load_model(folder), Lora(), None, 0):
        policy = Policy(model, SETTINGS, "cpu", offload=dist.is_initialized(), vision=vision)
        yield policy, [policy.update([Example(r, 1.0) for r in rollouts], 1) for _ in range(2)]


def rank_of_two(rank, folder, seeing, scratch):
    unsharded = [*with_adapters_and_images(seeing)]
    alone, often = (Policy(load_model(folder), one, "cpu") for one in (SETTINGS, OFTEN))
    expected, later = alone.update(EXAMPLES, 1), [often.update(EXAMPLES, 1) for _ in range(2)]
    alone.optimizer.save(scratch / f"alone-{rank}", 1)
    logprobs.KEPT_ACTIVATIONS, logprobs.LOGIT_ROWS = rank << 24, 1 + rank  # ranks may differ
    dist.init_process_group("gloo", f"file://{scratch}/rendezvous", rank=rank, world_size=2)
    policy = Policy(load_model(folder), SETTINGS, "cpu")
    assert is_sharded(tensors_of(policy.model)) and not is_sharded(tensors_of(alone.model))
    assert policy.update(EXAMPLES, 1) == pytest.approx(expected, rel=0.02)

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

    other = Policy(load_model(folder), OFTEN, "cpu", offload=True)
    for metrics in later:
        assert other.update(EXAMPLES, 1) == pytest.approx(metrics, rel=0.1)
    assert other.restore(scratch / "alone-0") == 1
    torch.testing.assert_close(whole_state(other), alone.optimizer.state, rtol=0, atol=0)

    for (ours, metrics), (_, wanted) in zip(
        with_adapters_and_images(seeing), unsharded, strict=True
    ):
        assert metrics[0] == pytest.approx(wanted[0], rel=0.02)
        assert metrics[1] == pytest.approx(wanted[1], rel=0.1)
        ours.save(scratch / f"adapter-{ours.has_adapter}", 1)
    adapter = whole_state(ours)["masters"]

    policy.optimizer.save(scratch / "two", 1)
    save_as_the_first_release(policy, scratch / "old", rank)
    assert other.restore(scratch / "old") == 1
    state = whole_state(policy)
    torch.testing.assert_close(whole_state(other), state, rtol=0, atol=0)
    dist.destroy_process_group()
    saved = load_file(scratch / "adapter-True/adapter_model.safetensors")
    assert_same(saved, {name.replace(".default", ""): t.bfloat16() for name, t in adapter.items()})
    for name in "two", "old":
        resumed = Policy(load_model(folder), SETTINGS, "cpu")
        assert (resumed.restore(scratch / name), resumed.optimizer.updates) == (1, 1)
        torch.testing.assert_close(resumed.optimizer.state, state, rtol=0, atol=0)


def save_as_the_first_release(policy, folder, rank):
    masters, *moments = ([*map(local, kind.values())] for kind in policy.optimizer.state.values())
    pairs = enumerate(zip(*moments, strict=True))
    moments = {index: {"exp_avg": mean, "exp_avg_sq": square} for index, (mean, square) in pairs}
    folder.mkdir(exist_ok=True)
    state = {"masters": masters, "moments": moments, "updates": 1, "workers": 2}
    torch.save(state, folder / ("trainer-1.pt" if rank else "trainer.pt"))
    dist.barrier()


@pytest.mark.timeout(200)
def test_two_ranks_train_as_one_score_together_and_trade_checkpoints(
    tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    seeing = save(tiny_model("qwen3_vl"), tmp_path / "model")
    torch.multiprocessing.spawn(rank_of_two, (tiny_llama, seeing, tmp_path), nprocs=2)
