"""One real fleet, whose policy takes images, beside a frozen pool with a quantized checkpoint."""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from fleet import Fleet, FleetError, PublishRejected, Sampling
from fleet.models.images import decode
from fleet.models.matmul import fast_products
from jobs import faults
from tests.support.live import in_workers
from tests.support.models import distance, logprobs_of, save, tiny_model

pytestmark = pytest.mark.engine

NOISE = 0.05
SEQUENCE = list(range(10, 300, 3))
RED, BLUE = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
GREEDY = Sampling(max_tokens=6, temperature=0, ignore_eos=True)


def save_in_int8(model, folder):
    """As compressed-tensors stores W8A8."""
    tensors = load_file(file := save(model, folder) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True).float() / 127
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
    save_file(tensors, file)
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    weights, inputs = int8 | {"strategy": "channel"}, int8 | {"strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    stored = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    stored |= {"config_groups": {"all": group}, "ignore": ["lm_head"]}
    config = model.config.to_dict() | {"quantization_config": stored}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def add_mistrals_format(folder):
    """Its releases have both, and vLLM would choose this one."""
    names = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    save_file({"output.weight": torch.zeros(1)}, folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    judge = {"model": str(save_in_int8(tiny_model(seed=7), folder / "judge"))}
    config = {"model": save(tiny_model("idefics3"), folder / "model"), "run_dir": folder / "run"}
    add_mistrals_format(folder / "judge")
    config |= {"pools": {"r": {}, "judge": judge}, "colocate": True, "train": None}
    config["engine"] = {"max_model_len": 256, "kv_cache_memory_bytes": 1 << 24}
    with Fleet.start(config) as fleet:
        yield fleet


def asking(*images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


@torch.no_grad()
def gap(fleet, rollout, model):
    """From transformers' own processor and forward pass."""
    pixels = AutoProcessor.from_pretrained(fleet.model).image_processor
    inputs = pixels([[*map(decode, rollout.images)]], return_tensors="pt")
    ids, start = torch.tensor(rollout.prompt_ids + rollout.token_ids), len(rollout.prompt_ids)
    with fast_products(ids.device):
        logits = model(ids[None], **inputs).logits[0, start - 1 : -1].float()
    return distance(rollout.logprobs, logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0])


def with_tower(seed):
    model = tiny_model("idefics3")
    model.model.vision_model = tiny_model("idefics3", seed).model.vision_model
    return model


def test_a_publish_of_only_the_tower_changes_what_the_same_image_gives(fleet, events):
    prompts = [asking(RED), asking(BLUE), asking(BLUE, RED)]
    old, new = with_tower(1), with_tower(2)
    for served, other in (old, new), (new, old):
        fleet.publish(served)
        for rollout in fleet.generate(prompts, GREEDY).rollouts:
            assert gap(fleet, rollout, served) < NOISE < gap(fleet, rollout, other)
    assert not events("check_failed")


def test_a_tower_that_the_trainer_lacks_is_version_0s_after_a_sleep_and_a_rollback(fleet):
    whole, other = tiny_model("idefics3"), tiny_model("idefics3", 4)
    whole.model.text_model, whole.lm_head = other.model.text_model, other.lm_head
    towers = "model.vision_model.", "model.connector."
    text = {name: t for name, t in whole.state_dict().items() if not name.startswith(towers)}
    fleet.publish(with_tower(1))
    fleet.publish(text)
    with fleet.trainer_turn():
        pass
    with pytest.raises(PublishRejected, match="not finite"):
        fleet.publish(faults.overflowing(with_tower(2)), reference=False)
    (rollout,) = fleet.generate([asking(RED)], GREEDY).rollouts
    assert gap(fleet, rollout, whole) < NOISE < gap(fleet, rollout, other)


def test_ids_with_their_images_continue_and_score_as_the_chat_did(fleet):
    (first,) = fleet.generate([asking(RED)], GREEDY).rollouts
    (again,) = fleet.generate([first.prompt_ids], GREEDY, images=[[RED]]).rollouts
    assert again.token_ids == first.token_ids and again.images == first.images
    sequence = first.prompt_ids + first.token_ids
    sampled_one = [*sequence, tiny_model("idefics3").config.image_token_id, 5]
    red, blue, longer = fleet.score(
        [sequence, sequence, sampled_one], images=[[RED], [BLUE], [RED]]
    )
    assert distance(red[-6:], first.logprobs) < NOISE < distance(red[-6:], blue[-6:])
    assert distance(longer[:-2], red) < NOISE


def test_an_image_that_does_not_fit_its_ids_fails_alone(fleet):
    ids = fleet.generate([asking(RED)], GREEDY).rollouts[0].prompt_ids
    images = [[RED, RED], [RED], [], [RED], [RED]]
    batch = fleet.generate([ids, [5, 6, 7], ids, ids * 2, ids], GREEDY, images=images)
    assert [r.error for r in batch.rollouts] == ["invalid_prompt"] * 4 + [None]
    with pytest.raises(FleetError, match="an image that was not given"):
        fleet.score([ids])
    with pytest.raises(FleetError, match="which its ids lack"):
        fleet.score([[5, 6, 7]], images=[[RED]])


def test_the_canary_sees_features_that_outlived_a_reload(fleet, events):
    def plant(model):
        embed, kept = model.embed_multimodal, []

        def remembering(**inputs):
            kept.extend([] if kept else [embed(**inputs)])
            return kept[0]

        model.embed_multimodal = remembering

    fleet.publish(with_tower(1))
    in_workers(fleet, "r-0", plant)
    try:
        fleet.publish(with_tower(1))
        with pytest.raises(PublishRejected, match="from the trainer's"):
            fleet.publish(with_tower(2))
    finally:
        in_workers(fleet, "r-0", lambda model: delattr(model, "embed_multimodal"))


def test_a_frozen_pool_keeps_its_own_model_through_publishes_and_sleep(fleet):
    before = fleet.score([SEQUENCE], pool="judge")
    own, other = (distance(before[0], logprobs_of(tiny_model(seed=s), SEQUENCE)) for s in (7, 8))
    assert own < other / 4
    with fleet.trainer_turn():
        assert faults.status_of(fleet, "judge-0").state == "asleep"
    assert fleet.publish(with_tower(3)).replicas == ["r-0"]
    after = fleet.score([SEQUENCE], pool="judge")
    assert (after, after.weight_version) == (before, 0)
    (refused, said) = fleet.generate([asking(RED), "Yes?"], GREEDY, pool="judge").rollouts
    assert (refused.error, said.error, said.weight_versions) == ("invalid_prompt", None, [0] * 6)


@pytest.mark.long
def test_a_frozen_model_that_is_damaged_is_restarted(fleet, events):
    def damage(model):
        model.model.norm.weight.data.mul_(2)

    before = fleet.score([SEQUENCE], pool="judge")
    in_workers(fleet, "judge-0", damage)
    assert fleet.score([SEQUENCE], pool="judge") == before
    assert [event["check"] for event in events("check_failed")] == ["live", "frozen weights"]
