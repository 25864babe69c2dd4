"""LoRA, and faults that all replicas share, on a small Mixtral that two real ranks serve."""

from unittest.mock import patch

import pytest
import torch

from fleet import Fleet, FleetError, PublishRejected, Sampling
from fleet.bench.tiny import language_model_of, save_as_released
from fleet.runs.records import read_events
from fleet.sync.adapter import factor_names
from jobs import faults
from tests.support.fsdp import publish_from_two_ranks
from tests.support.models import adapted, distance, logprobs_of, nudged, save, tiny_model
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


def assert_scores(fleet, model):
    assert distance(fleet.score([SEQUENCE])[0], logprobs_of(model, SEQUENCE)) < NOISE


def assert_serves(fleet, model):
    assert_scores(fleet, model)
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


def conversions(fleet):
    return fleet.status().replicas[0].kernel.conversions


def alone(seed, **options):
    """Another adapter for each seed, on the checkpoint's weights."""
    model, config = version(0), peft.LoraConfig(**{"target_modules": MODULES} | options)
    torch.manual_seed(seed)
    return adapted(model, config).eval()


def test_an_adapter_alone_loads_no_base_unless_a_publish_has_changed_that(fleet, events):
    whole = sum(tensor.nbytes for tensor in version(0).state_dict().values())
    steps = [
        (version(1), False, 1),
        (alone(1), True, 1),
        (alone(2), True, 0),
        (alone(3, r=12, target_modules=["k_proj"]), True, 0),
        (alone(4), False, 1),
        (alone(5), True, 0),
        (with_adapter(2), False, 1),
    ]
    for model, adapter_only, loads in steps:
        before = conversions(fleet)
        report = fleet.publish(model, adapter_only=adapter_only)
        assert conversions(fleet) - before == loads
        assert (max(report.bytes, *report.rank_bytes.values()) < whole / 20) == adapter_only
        assert_scores(fleet, model)
        if not loads:
            (rollout,) = fleet.generate([SEQUENCE], Sampling(max_tokens=1)).rollouts
            assert rollout.weight_versions == [report.version]
    assert not events("check_failed") and not events("store_failed")


def test_a_rollback_goes_between_an_adapter_alone_and_whole_weights(fleet):
    fleet.publish(good := alone(1), adapter_only=True)
    with pytest.raises(PublishRejected, match="failed the canary"):
        fleet.publish(faults.overflowing(version(1)))
    assert_scores(fleet, good)
    fleet.publish(good := version(1))
    with pytest.raises(PublishRejected, match="from the trainer's"):  # whose base is another
        fleet.publish(with_adapter(2), adapter_only=True)
    assert_scores(fleet, good)


def test_a_step_of_an_adapter_alone_that_the_canary_cannot_see_is_proven_and_passes(fleet):
    model = peft.get_peft_model(version(0), peft.LoraConfig(target_modules=["o_proj"]))
    fleet.publish(model, adapter_only=True)
    before = conversions(fleet)
    model.model.model.layers[0].self_attn.o_proj.lora_A.default.weight.data *= 2  # B is still 0
    fleet.publish(model, adapter_only=True, reference=False)
    assert conversions(fleet) == before
    assert_scores(fleet, model)


def keep_the_last(worker):
    """It takes the new factors, and vLLM passes over an id that it already has."""
    from fleet.engine import lora

    return patch.object(lora, "remove_adapter", lambda _: None)


def activate_none(worker):
    return patch.object(worker.get_model().lora_manager, "activate_adapter", lambda _: True)


def write_nothing(worker):
    layer = worker.get_model().model.layers[1].self_attn.o_proj
    return patch.object(layer, "set_lora", lambda index, *_: layer.reset_lora(index))


@pytest.mark.parametrize(
    "fault",
    [
        keep_the_last,
        *(pytest.param(f, marks=pytest.mark.long) for f in (activate_none, write_nothing)),
    ],
)
def test_a_stale_adapter_is_caught_though_one_bit_tells_it_from_the_new(fleet, events, fault):
    fleet.publish(model := alone(1), adapter_only=True)
    before = fleet.score([SEQUENCE])
    factor = model.model.model.layers[1].self_attn.o_proj.lora_B.default.weight
    factor.data = factor.data.bfloat16()
    faults.flip_lowest_bit(factor, 0)
    faults.on_last_rank(fleet, "r-0", lambda w: faults.until_the_next_load_ends(w, fault(w)))
    with pytest.raises(PublishRejected):
        fleet.publish(model, adapter_only=True, reference=False)
    (found,) = (event for event in events("check_failed") if event["check"] == "adapter")
    assert "does not hold this version's adapter" in found["detail"]
    assert fleet.score([SEQUENCE]) == before


@pytest.mark.parametrize("check", ["base", pytest.param("live", marks=pytest.mark.long)])
def test_a_base_that_was_damaged_is_found_and_read_again(fleet, events, check):
    def damage(worker):
        with torch.inference_mode():
            faults.flip_lowest_bit(worker.get_model().model.norm.weight, 0)

    fleet.publish(model := alone(1), adapter_only=True)
    before = fleet.score([SEQUENCE])
    faults.on_last_rank(fleet, "r-0", damage)
    if check == "base":
        with pytest.raises(PublishRejected, match=r"norm\.weight is no longer version 0's"):
            fleet.publish(alone(2), adapter_only=True)
    assert_scores(fleet, model)
    assert fleet.score([SEQUENCE]) == before
    assert [event["check"] for event in events("check_failed")] == [check]


@pytest.mark.long
def test_an_adapter_is_not_served_on_a_checkpoint_that_was_overwritten(fleet):
    fleet.publish(good := version(1))
    try:
        save(nudged(version(0)), fleet.model)
        with pytest.raises(PublishRejected, match="differs from the checkpoint at the fleet's"):
            fleet.publish(alone(1), adapter_only=True)
    finally:
        save(version(0), fleet.model)
    assert_scores(fleet, good)
    fleet.publish(model := alone(1), adapter_only=True)
    assert_scores(fleet, model)


def test_a_wrong_conversion_is_rejected_with_no_peer_and_no_trainer_to_tell(fleet):
    fleet.publish(good := version(6))
    faults.spoil_next_load(fleet, "r-0")
    with pytest.raises(PublishRejected, match=r"failed the reload: .* of its earlier load"):
        fleet.publish(good.state_dict())
    assert_serves(fleet, good)
    assert read_events(fleet.run_dir)[-1]["event"] == "publish_rejected"


def test_new_weights_that_the_canary_cannot_see_are_proven_and_pass(fleet):
    fleet.publish(model := version(7))
    before = conversions(fleet)
    model.model.embed_tokens.weight.data[0] += 1  # of a token that no canary reads
    fleet.publish(model.state_dict())
    assert conversions(fleet) == before + 3
    assert_serves(fleet, model)


@pytest.mark.long
def test_a_sharded_text_trainer_adapts_a_vision_model_and_a_joiner_gets_that(tmp_path):
    """The first publish restarts the replica, since it has no room for an adapter."""

    def trainer():
        text = language_model_of(tiny_model("gemma3"))
        return (
            adapted(text, peft.LoraConfig(target_modules=["q_proj", "down_proj"], lora_alpha=32))
            .bfloat16()
            .eval()
        )

    config = config_of(tmp_path, pools={"r": {}}, weights={"deltas": False}, train=None)
    config["model"] = save_as_released(tiny_model("gemma3"), tmp_path / "vision")
    with Fleet.start(config) as fleet:
        reports = publish_from_two_ranks(fleet, trainer, adapter_only=True)
        assert max(report.rank_bytes["read"] for report in reports) < 20_000
        assert_scores(fleet, trainer())
        assert (
            distance(logprobs_of(trainer(), SEQUENCE), logprobs_of(tiny_model("gemma3"), SEQUENCE))
            > 2 * NOISE
        )
        assert [(r.state, r.version) for r in fleet.scale(2).replicas] == [("serving", 2)] * 2
        publish_from_two_ranks(fleet, lambda: language_model_of(tiny_model("gemma3", 1)))
        assert_scores(fleet, tiny_model("gemma3", 1))
        assert not [e for e in read_events(fleet.run_dir) if e["event"] == "check_failed"]


def test_a_fleet_whose_reloads_are_wrong_does_not_start(tmp_path):
    config = config_of(tmp_path, pools={"r": {}})
    config["engine"]["worker_cls"] = "tests.support.stale_worker.LateExpertsWorker"
    with pytest.raises(
        FleetError, match=r"failed the reload: .*w2_weight differs from what the cold start"
    ):
        Fleet.start(config).close()
