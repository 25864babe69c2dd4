"""Pictures, a judge and a teacher, on one fleet of a tiny vision model and a frozen one."""

import asyncio
import base64
import select
import socket
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
import torch
from datasets import Dataset
from PIL import ImageChops, ImageStat
from playwright.sync_api import expect

from fleet import Fleet, Sampling, attach_trl
from fleet.bench.tiny import FIRST_MARKER
from fleet.config import Timeouts, load_config
from fleet.models.dialogue import Dialogue
from fleet.models.images import decode
from fleet.models.responses import ToolCall
from fleet.plan import make_plan
from fleet.recipes.data.problems import opening
from fleet.recipes.functions import Function, FunctionCall
from fleet.recipes.job import _runner
from fleet.recipes.loop import train
from fleet.recipes.sandbox import Sandbox
from fleet.recipes.scoring import Progress
from fleet.recipes.task import prepare_task
from fleet.recipes.trainer.policy import Policy
from fleet.server.app import make_app
from tests.support.browser import viewing
from tests.support.live import in_workers
from tests.support.models import distance, load, save, tiny_model
from tests.support.task import judged

pytestmark = pytest.mark.engine

TASK = "tests.support.task"
NOISE = 0.1


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    policy, frozen = (
        str(save(tiny_model("idefics3", seed), tmp_path_factory.mktemp("model"))) for seed in (0, 1)
    )
    return {
        "model": policy,
        "run_dir": str(tmp_path_factory.mktemp("run")),
        "pools": {"rollout": {}, "frozen": {"model": frozen}},
        "engine": {"max_model_len": 512},
        "task": {"dataset": "shapes", "workers": 1},
        "train": {"prompts": 2, "samples": 4, "max_tokens": 4, "learning_rate": 2e-3},
    }


@pytest.fixture(scope="module")
def fleet(config):
    with Fleet.start(config) as fleet:
        yield fleet


@pytest.fixture
def job(config, fleet):
    """Gives the plan and the runner of a job with these overrides."""
    with ExitStack() as stack:

        def job(*overrides):
            plan = make_plan(load_config(config, overrides))
            settings = plan.config.train
            return plan, stack.enter_context(
                _runner(plan, settings, fleet, *prepare_task(plan, settings))
            )

        yield job


@pytest.fixture
def picture(job):
    return job()[1].task.source.draw(1, 1)[0]


def test_distilling_on_pictures_lowers_the_divergence_from_the_teacher(job, fleet):
    sizes = "train.steps=6", "train.samples=32", "train.max_tokens=1", "task.held_out=1"
    plan, runner = job("train.algorithm=distill", *sizes)
    model, settings, vision = load(plan.model.name), plan.config.train, plan.encoder(int).vision
    fleet.publish(model)
    policy = Policy(model, settings, "cpu", vision=vision)
    trainer = SimpleNamespace(update=policy.update, publish=lambda: fleet.publish(model))
    _, *steps, last = train(runner, trainer, settings)
    assert all(s.metrics["mismatch_kl"] < 0.01 and not s.metrics["teacher_errors"] for s in steps)

    rollout = last.episodes[0].rollout
    ids, pixels = torch.tensor([rollout.prompt_ids]), vision.inputs(rollout.images)["pixel_values"]
    before, after, taught = (
        one(ids, pixel_values=pixels).logits[0, -1].detach().float().log_softmax(-1)
        for one in (load(plan.model.name), model, load(plan.config.pools["frozen"].model))
    )
    (token,) = rollout.token_ids
    assert last.metrics["teacher_kl"] == pytest.approx((after - taught)[token].item(), abs=NOISE)
    assert after.exp() @ (after - taught) < 0.9 * before.exp() @ (before - taught)


@pytest.mark.anyio
async def test_plain_and_async_rewards_show_a_judge_the_conversation_with_its_picture(job, fleet):
    _, runner = job(f"task.reward=['{TASK}:judged','{TASK}:judged_async']")
    problems = runner.task.source.draw(1, 2)
    groups = await runner.run(problems, Sampling(n=2, max_tokens=1), "train", Progress(0, 1))
    for problem, group in zip(problems, groups, strict=True):
        for episode in group:
            assert episode.messages[0]["content"][0]["image"] == problem.images[0].given
            expected = dict.fromkeys(["judged", "judged_async"], judged(episode.messages, fleet))
            assert episode.parts == pytest.approx(expected, abs=NOISE), episode.reward_failure


@pytest.mark.anyio
async def test_plain_rewards_that_take_the_fleet_run_together_and_fail_alone(fleet, tmp_path):
    function = Function.find("task.reward", f"{TASK}:waiting").as_reward()
    with closing(Sandbox([function], 1, Timeouts(reward=5), tmp_path / "log", fleet)) as sandbox:
        calls = (FunctionCall(function, {"completion": t}, float) for t in ["raise", *"0" * 31])
        raised, *rest = await asyncio.wait_for(asyncio.gather(*map(sandbox.run, calls)), 60)
    assert "KeyError" in raised.failure and rest == [(fleet.status().step, None)] * 31


@pytest.mark.anyio
async def test_a_slow_judge_fails_no_reward_and_a_reward_that_hangs_still_fails(fleet, tmp_path):
    def pause(model):
        def once(*_):
            hook.remove()
            time.sleep(4)

        hook = model.logits_processor.register_forward_pre_hook(once)

    function = Function.find("task.reward", f"{TASK}:asking_once").as_reward()
    with closing(Sandbox([function], 1, Timeouts(reward=1), tmp_path / "log", fleet)) as sandbox:
        in_workers(fleet, "frozen-0", pause)
        asked = {"completion": "1", "mark": tmp_path / "asked"}
        assert await sandbox.run(FunctionCall(function, asked, float)) == (1, None)
        hung = await sandbox.run(FunctionCall(function, {"completion": "hang"}, float))
    assert hung.failure == "unfinished after 1 s"


@pytest.mark.anyio
async def test_a_later_turn_keeps_the_picture_and_a_lost_one_fails_alone(
    job, fleet, picture, tmp_path
):
    plan, runner = job(f"task.tools=['{TASK}:add']", "task.max_turns=2")
    runner = replace(runner, dialogue=Dialogue(plan.encoder(int).template, [{"name": "add"}]))
    runner.dialogue.calls = lambda _: [ToolCall("add", {"a": 1, "b": 2})]
    lost = picture._replace(images=(picture.images[0]._replace(source=tmp_path / "gone.png"),))
    at_once = Sampling(stop_token_ids=range(320))
    (episode,), (failed,) = await replace(runner, execute=FunctionCall.run).run(
        [picture, lost], at_once, "train", Progress(0, 1)
    )
    assert [turn.images for turn in episode.turns] == [(picture.images[0].given,)] * 2
    last = episode.turns[-1]
    (scored,) = fleet.score([last.prompt_ids + last.token_ids], images=[last.images])
    assert distance(scored[-1:], last.logprobs) < NOISE
    assert "there is no image at" in failed.rollout.error_detail


@pytest.mark.anyio
async def test_a_chat_over_http_takes_a_data_url_and_neither_a_path_nor_an_address(
    config, fleet, picture, tmp_path
):
    async def ask(url):
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": picture.prompt},
        ]
        body = {"messages": [{"role": "user", "content": parts}], "return_token_ids": True}
        return await http.post("/v1/chat/completions", json=body | {"max_tokens": 1})

    settings, image = load_config(config), picture.images[0].given
    transport = httpx.ASGITransport(make_app(fleet, settings, None))
    http = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    padded = image + bytes(13 << 20)  # more than the other routes take
    answer = (await ask("data:image/png;base64," + base64.b64encode(padded).decode())).json()
    (expected,) = fleet.generate([opening(picture, settings.task)], Sampling(max_tokens=1)).rollouts
    assert answer["prompt_token_ids"] == expected.prompt_ids
    assert (expected.prompt_ids.count(FIRST_MARKER), answer["choices"][0]["replica"]) == (
        4,
        "rollout-0",
    )

    (file := tmp_path / "private.png").write_bytes(image)
    opened = []
    sys.addaudithook(
        lambda event, args: (
            event == "open" and "private.png" in str(args[0]) and opened.append(args)
        )
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for url in str(file), file.as_uri(), {"path": str(file)}, address:
            refusal = await ask(url)
            assert refusal.status_code == 400 and "so give a data: URL" in refusal.text
        assert not (opened or select.select([listener], [], [], 0)[0])


@pytest.mark.anyio
async def test_a_chat_that_continues_keeps_its_sampled_ids_and_all_its_pictures(config, fleet, job):
    def showing(image):
        url = "data:image/png;base64," + base64.b64encode(image).decode()
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]
        return {"role": "user", "content": parts}

    transport = httpx.ASGITransport(make_app(fleet, load_config(config), None))
    http = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    images = [one.images[0].given for one in job()[1].task.source.draw(1, 2)]
    # Token 299 is spelled like five others, so tokenizing the text again would lose it.
    body, messages = {"session_id": "s", "max_tokens": 1, "logit_bias": {299: 100}}, []
    for message in showing(images[0]), {"role": "user", "content": "And?"}, showing(images[1]):
        messages.append(message)
        asked = body | {"messages": messages, "prompt_logprobs": 0}
        answer = (await http.post("/v1/chat/completions", json=asked)).json()
        assert "error" not in answer
        messages.append(answer["choices"][0]["message"])
    (found,) = (await http.get("/sessions/s")).json()["trajectories"]
    ids = found["token_ids"]
    assert [token for token, own in zip(ids, found["mask"], strict=True) if own] == [299] * 3
    assert ids.count(FIRST_MARKER) == 8
    scores = [next(iter(at.values()))["logprob"] for at in answer["prompt_logprobs"][1:]]
    right, swapped = fleet.score([ids[:-1]] * 2, images=[images, images[::-1]])
    assert distance(scores, right) < distance(scores, swapped) / 4


def test_the_dashboard_shows_a_prompts_picture(config, fleet, picture):
    first, _ = fleet.generate(
        [opening(picture, load_config(config).task)], Sampling(n=2, max_tokens=1)
    ).rollouts
    with viewing(fleet.run_dir, f"step={fleet.status().step}&rollout={first.id}") as page:
        given = decode(picture.images[0].given)
        expect(image := page.locator(".group img")).to_have_js_property("naturalWidth", given.width)
        shown = decode(base64.b64decode(image.get_attribute("src").partition(",")[2]))
    assert max(ImageStat.Stat(ImageChops.difference(shown, given)).mean) < 4  # it is a JPEG


def test_trl_hands_its_images_to_the_fleet(config, fleet, picture, tmp_path):
    trl = pytest.importorskip("trl")
    row = {"prompt": [{"role": "user", "content": "Q"}], "image": decode(picture.images[0].given)}
    settings = trl.GRPOConfig(
        tmp_path,
        max_steps=1,
        max_completion_length=1,
        num_generations=4,
        per_device_train_batch_size=4,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
    )

    def reward(completion_ids, **_):
        return [float(ids[0]) for ids in completion_ids]

    trainer = trl.GRPOTrainer(config["model"], reward, settings, Dataset.from_list([row]))
    attach_trl(trainer, fleet)
    trainer.train()
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < NOISE
