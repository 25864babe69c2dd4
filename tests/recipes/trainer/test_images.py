"""Training on rollouts with images, against transformers' own forward on one row at a time."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoProcessor

from fleet import FleetError, Rollout
from fleet.bench.tiny import save_as_released
from fleet.config import DEFAULT_CONFIG, Train, load_config
from fleet.config.schema import Lora
from fleet.models.images import decode
from fleet.models.vision import Vision
from fleet.plan import make_plan
from fleet.recipes.algorithm import Example
from fleet.recipes.trainer import logprobs
from fleet.recipes.trainer.adapter import with_adapter
from fleet.recipes.trainer.logprobs import Logprobs
from fleet.recipes.trainer.policy import Policy, load_model
from fleet.recipes.trainer.worker import TrainerWorker
from tests.support.models import load, save, tiny_model
from tests.support.pictures import picture, question, rollout_with
from tests.support.weights import assert_same

pytestmark = pytest.mark.contract  # vLLM 0.36 comes with another version of transformers

FIRST, SECOND = picture(0), picture(1, width=64)
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.fixture(scope="module", params=["idefics3", "gemma3", "qwen3_vl"])
def folder(request, tmp_path_factory):
    return save(tiny_model(request.param), tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def vision(folder):
    return Vision(folder, {})


@pytest.fixture
def rollouts(vision):
    shown = [FIRST], [], [SECOND, FIRST], [FIRST]
    return [
        rollout_with(vision, images, [9, 10 + i][: 1 + i % 2]) for i, images in enumerate(shown)
    ]


def of(model, vision):
    return Logprobs(model, 1.0, replay=False, sharded=False, vision=vision)


def plain(model, vision, rollout):
    inputs = {"input_ids": torch.tensor([rollout.prompt_ids])}
    if rollout.images:
        text, images = question(vision, rollout.images), [[*map(decode, rollout.images)]]
        inputs = vision.processor(text=[text], images=images, return_tensors="pt")
        del inputs["attention_mask"]
    sampled = torch.tensor([rollout.token_ids])
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], sampled * (name == "input_ids")], 1)
    logits = model(**inputs).logits[0, len(rollout.prompt_ids) - 1 : -1]
    return logits.log_softmax(-1).gather(1, sampled.T)[:, 0]


def gradients(model, values):
    loss = (values * torch.arange(1, 1 + len(values))).sum()
    return torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)


@pytest.mark.parametrize("kept", [0, 1 << 24])
def test_logprobs_and_gradients_are_the_models_own(folder, vision, rollouts, kept, monkeypatch):
    monkeypatch.setattr(logprobs, "KEPT_ACTIVATIONS", kept)
    model = load(folder, torch.float32)
    expected = torch.cat([plain(model, vision, rollout) for rollout in rollouts])
    found, _ = of(model, vision)(rollouts)
    torch.testing.assert_close(found, expected, **CLOSE)
    torch.testing.assert_close(gradients(model, found), gradients(model, expected), **CLOSE)


def test_text_after_images_is_unchanged_by_them(folder, vision, rollouts):
    text = [Rollout(prompt_ids=[3, 4, 5, 6, 7], token_ids=[token]) for token in (9, 10)]
    model = load(folder, torch.float32)
    expected = torch.cat([plain(model, vision, rollout) for rollout in text])
    of(model, vision)(rollouts[2:3])
    torch.testing.assert_close(of(model, vision)(text)[0], expected, **CLOSE)


def test_a_sampled_image_token_is_an_ordinary_token(folder, vision):
    model, twin = load(folder, torch.float32), 77
    embeddings = model.get_input_embeddings().weight.data
    embeddings[twin] = embeddings[vision.token]

    def last(token):
        rollouts = [rollout_with(vision, images, [token, 9]) for images in ([FIRST], [])]
        return of(model, vision)(rollouts)[0][1::2]

    torch.testing.assert_close(last(vision.token), last(twin))


def test_the_tower_sees_each_image_once_and_learns_unless_it_is_frozen(folder, vision, rollouts):
    def update(model, **settings):
        policy = Policy(model, Train(learning_rate=1e-2, **settings), "cpu", vision=vision)
        tower, runs = model.get_encoder("image"), []
        before = [parameter.clone() for parameter in tower.parameters()]
        tower.register_forward_hook(lambda *_: runs.append(1))
        policy.update([Example(rollout, 1.0) for rollout in rollouts], 1)
        return len(runs), not all(map(torch.equal, before, tower.parameters()))

    assert update(load_model(folder)) == (2, True)
    assert update(load_model(folder), layers=1) == (2, False)
    assert update(with_adapter(load_model(folder), Lora(), None, 0)) == (2, False)


def test_rollouts_with_the_same_images_share_a_pass(folder, vision):
    replies = [[9] * length for length in (1, 2, 3, 4)]
    rollouts = [rollout_with(vision, [picture(i % 2)], reply) for i, reply in enumerate(replies)]
    settings, runs = Train(pass_tokens=2 * len(rollouts[0].prompt_ids) + 8), []
    policy = Policy(load_model(folder), settings, "cpu", vision=vision)
    policy.model.get_encoder("image").register_forward_hook(lambda *_: runs.append(1))
    policy.update([Example(rollout, 1.0) for rollout in rollouts], 1)
    assert len(runs) == 2


def test_images_that_have_no_place_are_an_error(folder, vision):
    model, rollout = load_model(folder), Rollout(prompt_ids=[5], token_ids=[6], images=(FIRST,))
    with pytest.raises(ValueError, match="fewer image tokens than its images need"):
        of(model, vision)([rollout])
    with pytest.raises(FleetError, match="the trainer's model takes none"):
        of(tiny_model(), None)([rollout])


def test_a_checkpoint_has_the_tower_and_the_processor(folder, rollouts, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    worker = TrainerWorker(
        make_plan(load_config(DEFAULT_CONFIG, [f"model={folder}", "device=cpu"])), 0
    )
    worker.load()
    worker.attach(None)
    worker.update([Example(rollout, 1.0) for rollout in rollouts], 1)
    worker.save(tmp_path, 1)
    assert all(map(torch.equal, load(tmp_path).parameters(), worker._policy.model.parameters()))
    saved, first = (AutoProcessor.from_pretrained(one) for one in (tmp_path, folder))
    assert (saved.to_dict(), saved.chat_template) == (first.to_dict(), first.chat_template)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl_moe"])
def test_a_checkpoint_has_the_names_and_shapes_of_the_release_which_vllm_reads(kind, tmp_path):
    released = save_as_released(tiny_model(kind), tmp_path / "released")
    load_model(released).save_pretrained(tmp_path / "saved")
    assert_same(*(load_file(one / "model.safetensors") for one in (tmp_path / "saved", released)))
