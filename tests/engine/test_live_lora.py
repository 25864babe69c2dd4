"""LoRA, and faults that all replicas share, on a small Mixtral that two real ranks serve."""

from unittest.mock import patch

import pytest
import torch

from fleet import Fleet, FleetError, PublishRejected, Sampling
from fleet.runs.records import read_events
from fleet.sync.adapter import factor_names
from jobs import faults
from tests.support.models import adapted, distance, logprobs_of, save, tiny_model
from tests.support.weights import through_shared_buffers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.engine

NOISE = 0.05
SEQUENCE = list(range(10, 300, 3))
MODULES = ["q_proj", "v_proj", "o_proj", "embed_tokens", "lm_head"]


def version(seed):
    """Unrelated weights for each seed, with routing that noise cannot flip."""
    return tiny_model("mixtral", seed, num_experts_per_tok=4)


def with_adapter(seed, **options):
    config = peft.LoraConfig(**{"target_modules": MODULES, "lora_alpha": 16} | options)
    return adapted(version(seed), config).eval()


def config_of(folder, **keys):
    return {
        "model": save(version(0), folder / "model"),
        "run_dir": folder / "run",
        "engine": {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 24},
        **keys,
    }


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    keys = {"pools": {"r": {"tensor_parallel": 2}}, "lora": {"rank": 12}}
    with Fleet.start(config_of(tmp_path_factory.mktemp("lora"), **keys)) as fleet:
        yield fleet


def assert_serves(fleet, model):
    assert distance(fleet.score([SEQUENCE])[0], logprobs_of(model, SEQUENCE)) < NOISE
    for rollout in fleet.generate(
        [SEQUENCE], Sampling(n=2, max_tokens=16, ignore_eos=True)
    ).rollouts:
        assert rollout.weight_versions == [fleet.status().version] * 16
        expected = logprobs_of(model, SEQUENCE + rollout.token_ids)[-16:]
        assert distance(rollout.logprobs, expected) < NOISE
    assert fleet.status().replicas[0].restarts == 0


def test_a_generator_that_refills_its_buffers_publishes_the_right_weights(fleet):
    fleet.publish(through_shared_buffers(model := version(1)))
    assert_serves(fleet, model)


def test_adapters_and_whole_weights_follow_each_other(fleet):
    other = with_adapter(2, r=12, target_modules=["k_proj"])
    for model in with_adapter(0), other, with_adapter(2), version(2):
        fleet.publish(model)
        assert_serves(fleet, model)


def test_a_new_adapter_on_the_same_base_travels_alone(fleet):
    whole = sum(tensor.nbytes for tensor in version(3).state_dict().values())
    fleet.publish(version(3))
    assert fleet.publish(with_adapter(3), reference=False).bytes < whole / 20


def test_a_step_that_merging_would_round_away_lies_in_the_engine(fleet):
    model = peft.get_peft_model(version(0), peft.LoraConfig(target_modules=["o_proj"]))
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=1e-5), torch.tensor([SEQUENCE])
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    fleet.publish(model)

    def update(worker):
        layer = worker.get_model().model.layers[0].self_attn.o_proj
        return (
            layer.lora_b_stacked[0][0, 0].float() @ layer.lora_a_stacked[0][0, 0].float()
        ).tolist()

    served = torch.cat([*map(torch.tensor, faults.on_workers(fleet, "r-0", update))], dim=1)
    trained = model.model.model.layers[0].self_attn.o_proj.get_delta_weight("default")
    assert (served - trained).norm() < 0.01 * trained.norm()


def lose(factor):
    from fleet.engine import lora

    install = lora.install_adapter
    without = lambda model, tensors: install(model, (t for t in tensors if t[0] != factor))  # noqa: E731
    return patch.object(lora, "install_adapter", without)


def change(factor):
    from fleet.sync.image import MappedImage

    read = MappedImage.tensor
    return patch.object(MappedImage, "tensor", lambda it, n: read(it, n) * (1 + (n == factor)))


@pytest.mark.parametrize(
    ("fault", "problem"), [(lose, "was never consumed"), (change, "differs from")]
)
def test_a_factor_that_is_lost_or_changed_rolls_back_to_the_last_adapter(fleet, fault, problem):
    fleet.publish(good := with_adapter(4))
    _, factor = factor_names("model.layers.1.self_attn.v_proj")
    faults.on_last_rank(fleet, "r-0", lambda w: faults.until_the_next_load_ends(w, fault(factor)))
    with pytest.raises(PublishRejected, match=f"v_proj.. {problem}"):
        fleet.publish(with_adapter(5))
    assert_serves(fleet, good)


def test_a_damaged_adapter_is_caught_by_a_live_check(fleet, events):
    def damage(worker):
        with torch.inference_mode():
            faults.flip_lowest_bit(
                worker.get_model().model.layers[0].self_attn.o_proj.lora_b_stacked[0], 0
            )

    fleet.publish(model := with_adapter(4))
    faults.on_last_rank(fleet, "r-0", damage)
    assert_serves(fleet, model)
    assert "o_proj.lora_b_stacked[0] has changed" in events("check_failed")[0]["detail"]


def test_a_wrong_conversion_is_rejected_with_no_peer_and_no_trainer_to_tell(fleet):
    fleet.publish(good := version(6))
    faults.spoil_next_load(fleet, "r-0")
    with pytest.raises(PublishRejected, match=r"failed the reload: .* of its earlier load"):
        fleet.publish(good.state_dict())
    assert_serves(fleet, good)
    assert read_events(fleet.run_dir)[-1]["event"] == "publish_rejected"


def test_new_weights_that_the_canary_cannot_see_are_proven_and_pass(fleet):
    def conversions():
        return fleet.status().replicas[0].kernel.conversions

    fleet.publish(model := version(7))
    before = conversions()
    model.model.embed_tokens.weight.data[0] += 1  # of a token that no canary reads
    fleet.publish(model.state_dict())
    assert conversions() == before + 3
    assert_serves(fleet, model)


def test_a_fleet_whose_reloads_are_wrong_does_not_start(tmp_path):
    config = config_of(tmp_path, pools={"r": {}})
    config["engine"]["worker_cls"] = "tests.support.stale_worker.LateExpertsWorker"
    with pytest.raises(
        FleetError, match=r"failed the reload: .*w2_weight differs from what the cold start"
    ):
        Fleet.start(config).close()
