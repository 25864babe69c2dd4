"""A fleet that `fleet serve` started on a Ray cluster, as its HTTP clients and other jobs see it.

Its model is a small random MoE, on two real replicas.
"""

import asyncio
import base64
import json
import os
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pyarrow.parquet as pq
import pytest
import ray
import torch
from vllm import SamplingParams

from fleet import Fleet, FleetError, Sampling
from fleet.cluster import waiting
from fleet.config.schema import Config, Serve
from fleet.models.dialogue import Dialogue
from fleet.runs.records import read_events, read_steps, rewards_path
from fleet.server.app import make_app
from jobs.faults import actor_of, compute_nans, kill_the_actor, named
from tests.support.cluster import joined, serving, start_cluster
from tests.support.live import descendants, eventually, in_workers, listening_addresses, running
from tests.support.models import distance, logprobs_of, save, taught, tiny_model, version
from tests.support.penalties import assert_penalized_across_a_publish

pytestmark = pytest.mark.engine

CHAT = [{"role": "user", "content": "Hi"}]
MAX_MODEL_LEN, NOISE, REPLICAS = 512, 0.1, ("rollout-0", "rollout-1")
ENDLESS = {"prompt": [5], "max_tokens": MAX_MODEL_LEN, "ignore_eos": True, "n": 4096}


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(jobs=False) as cluster, joined(cluster):
        yield cluster


@pytest.fixture(scope="module")
def server(cluster, weights_root, tmp_path_factory):
    template = weights_root / "0" / "chat_template.jinja"
    template.write_text("{{ preamble }}" + template.read_text())
    config = {
        "model": str(weights_root / "0"),
        "run_dir": str(tmp_path_factory.mktemp("runs") / "standing"),
        "pools": {"rollout": {"replicas": 2}},
        "engine": {"max_model_len": MAX_MODEL_LEN, "enable_return_routed_experts": True},
        "max_staleness": 1,
        "recovery": {"max_non_finite": 100},
        "serve": {"weights_root": str(weights_root)},
    }
    with serving(config, weights_root) as server:
        yield server


@pytest.fixture(scope="module")
def fleet(server):
    with Fleet.connect("standing") as fleet:
        yield fleet


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=120)


@pytest.fixture
def update(http):
    """As prime-rl does it. Gives the new version."""

    def update(folder, pause=True):
        if pause:
            http.post("/pause", params={"mode": "keep", "clear_cache": "false"}).raise_for_status()
        answer = http.post("/update_weights", json={"weight_dir": str(folder)}).raise_for_status()
        http.post("/resume").raise_for_status()
        return answer.json()["weight_version"]

    yield update
    update(0)


def unfinished(fleet, replicas=REPLICAS):
    async def count(llm):
        return llm.get_num_unfinished_requests()

    return sum(ray.get([actor_of(fleet, name).bypass.remote(count) for name in replicas]))


def test_another_job_attaches_by_name_and_leaves_the_fleet_running(server, fleet):
    with Fleet.connect() as other:
        assert (other.run_dir, other.status()) == (fleet.run_dir, fleet.status())
    with pytest.raises(FleetError, match=r"no such fleet.*standing"):
        Fleet.connect("runs/other")
    assert fleet.generate(["Hi"], Sampling(max_tokens=2)).rollouts[0].error is None
    assert listening_addresses([*descendants(server.process.pid), server.process]) == {"127.0.0.1"}


def test_the_openai_client_gets_tokens_logprobs_and_the_version(client, fleet):
    (card,) = client.models.list().data
    assert (card.id, card.max_model_len) == (fleet.model, MAX_MODEL_LEN)
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    answer = client.completions.create(
        model=card.id, prompt=[[5, 6], [7]], n=2, max_tokens=8, logprobs=2, extra_body=extra
    )
    assert [c.prompt_token_ids for c in answer.choices] == [[5, 6], [5, 6], [7], [7]]
    assert (answer.weight_version, answer.usage.total_tokens) == (fleet.status().version, 35)
    for choice in answer.choices:
        expected = logprobs_of(version(0), choice.prompt_token_ids + choice.token_ids)[-8:]
        assert distance(choice.logprobs.token_logprobs, expected) < NOISE
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
        assert all(len(top) in (2, 3) for top in choice.logprobs.top_logprobs)


def test_a_chat_is_the_same_streamed_or_whole(client, fleet):
    request = {"model": fleet.model, "messages": CHAT, "max_tokens": 4, "temperature": 0}
    request |= {"logprobs": True, "top_logprobs": 3}
    (whole,) = client.chat.completions.create(**request).choices
    (rollout,) = fleet.generate([CHAT], Sampling(max_tokens=4, temperature=0)).rollouts
    assert (whole.message.content, whole.finish_reason) == (rollout.text, rollout.finish_reason)
    assert all(at.logprob == at.top_logprobs[0].logprob for at in whole.logprobs.content)
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.choices[0].message.content == rollout.text
    assert streamed.usage.completion_tokens == len(rollout.token_ids)


def test_a_chat_continues_an_unfinished_message(http, fleet):
    messages = [*CHAT, {"role": "assistant", "content": "Hel"}]
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
    given = http.post("/v1/chat/completions", json=body).json()["prompt_token_ids"]
    assert fleet.tokenizer.decode(given) == "<user>Hi<assistant>Hel"


def test_a_chat_gives_its_template_options(http, fleet):
    body = {"messages": CHAT, "max_tokens": 1, "return_token_ids": True}
    body["chat_template_kwargs"] = {"preamble": "So."}
    given = http.post("/v1/chat/completions", json=body).json()["prompt_token_ids"]
    assert fleet.tokenizer.decode(given) == "So.<user>Hi<assistant>"


@pytest.mark.parametrize("stream", [False, True])
def test_the_text_may_keep_its_stop_string_and_its_special_tokens(client, fleet, stream):
    def text(token, **options):
        request = {"model": fleet.model, "prompt": [5], "logit_bias": {token: 100}, "max_tokens": 4}
        answer = client.completions.create(**request, stream=stream, extra_body=options)
        return "".join(event.choices[0].text for event in (answer if stream else [answer]))

    (a,) = fleet.tokenizer.encode("a")
    assert [text(a, stop="aaa", include_stop_str_in_output=k) for k in (False, True)] == ["", "aaa"]
    texts = [text(0, ignore_eos=True, skip_special_tokens=skips) for skips in (True, False)]
    assert texts == ["", "<eos>" * 4]


TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = '<tool_call>{"name":"add","arguments":{"a":%d}}</tool_call>'


def test_a_tool_loop_streamed_or_not_leaves_a_session_of_the_sampled_ids(
    client, http, fleet, update
):
    dialogue, encode = Dialogue(fleet.template, TOOLS), fleet.tokenizer.encode
    sequence, written = dialogue.begin(CHAT), []
    # Token 300 is spelled like five others, so tokenizing the text again would lose it.
    replies = [300, *encode(CALL % 3)], encode("<think>Hm</think>" + CALL % 4), encode("It is 5")
    for reply, result in zip(replies, "45 ", strict=True):
        written += range(len(sequence), len(sequence := [*sequence, *reply, 0]))
        sequence += (
            dialogue.bridge(0, [{"name": "add", "content": result}]) if result != " " else []
        )
    served = fleet.publish(model := taught(sequence, written)).version

    for streamed in False, True:
        messages, request = [*CHAT], {"model": fleet.model, "tools": TOOLS, "temperature": 0}
        name = f"agent/{streamed}"
        by_header = {"extra_headers": {"X-Session-ID": name}}
        request |= by_header if streamed else {"extra_body": {"session_id": name}}
        for _ in range(3):
            if streamed:
                with client.chat.completions.stream(messages=messages, **request) as stream:
                    (choice,) = stream.get_final_completion().choices
            else:
                (choice,) = client.chat.completions.create(messages=messages, **request).choices
            messages.append(choice.message)
            for call in choice.message.tool_calls or ():
                assert choice.finish_reason == "tool_calls"
                result = str(json.loads(call.function.arguments)["a"] + 1)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        assert [m.content or None for m in messages[1::2]] == ["<300>", None, "It is 5"]
        assert messages[3].reasoning_content == "Hm"
        (found,) = http.get(f"/sessions/{name}").json()["trajectories"]
        assert (found["token_ids"], np.flatnonzero(found["mask"]).tolist()) == (sequence, written)
        assert found["weight_versions"] == [served if own else None for own in found["mask"]]
        expected = np.array([0, *logprobs_of(model, sequence)]) * found["mask"]
        assert np.abs(expected - found["logprobs"]).max() < NOISE
    assert http.get("/sessions/another").status_code == 404


@pytest.mark.anyio
async def test_thinking_is_set_apart_in_a_chat_without_tools_only_if_that_is_configured(
    fleet, update
):
    async def ask(parses, **more):
        app = make_app(fleet, Config(serve=Serve(parse_reasoning=parses)), None)
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app))
        client = openai.AsyncOpenAI(base_url="http://localhost/v1", api_key="-", http_client=http)
        create = client.chat.completions.create
        return await create(model=fleet.model, messages=CHAT, temperature=0, **more)

    prompt, text = fleet.template.encode(CHAT), "<think>Hm</think>Yes"
    sequence = [*prompt, *fleet.tokenizer.encode(text), 0]
    fleet.publish(taught(sequence, range(len(prompt), len(sequence))))
    assert (await ask(False)).choices[0].message.content == text
    message = (await ask(True)).choices[0].message
    assert (message.reasoning, message.content) == ("Hm", "Yes")
    deltas = [event.choices[0].delta.to_dict() async for event in await ask(True, stream=True)]
    joined = ["".join(one.get(part, "") for one in deltas) for part in ("reasoning", "content")]
    assert joined == ["Hm", "Yes"]


def test_a_chat_without_a_session_keeps_the_ids_of_its_answer_unless_that_is_edited(http, fleet):
    def ask(messages, route="/v1/chat/completions", **more):
        return http.post(route, json={"messages": messages, **more}).raise_for_status().json()

    first = ask(CHAT, max_tokens=2, logit_bias={300: 100}, return_token_ids=True)
    chat = [*CHAT, first["choices"][0]["message"], {"role": "user", "content": "And?"}]
    ids = ask(chat, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    bridge = fleet.tokenizer.encode("<user>And?<assistant>")
    assert (
        ids == [*first["prompt_token_ids"], 300, 300, *bridge] == ask(chat, "/tokenize")["tokens"]
    )
    text = http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert text == "<user>Hi<assistant><300><300><user>And?<assistant>"
    assert http.post("/tokenize", json={"prompt": text}).json()["count"] == len(text)
    chat[1]["content"] += "!"
    assert 300 not in ask(chat, "/tokenize")["tokens"]


def test_a_required_call_has_its_tools_arguments(client, fleet):
    parameters = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    spaces = dict.fromkeys(fleet.tokenizer.encode(" \n\t\r"), -100)
    (choice,) = client.chat.completions.create(
        model=fleet.model, messages=CHAT, tools=tools, tool_choice=tools[0], logit_bias=spaces
    ).choices
    assert [(c.function.name, c.function.arguments) for c in choice.message.tool_calls] == [
        ("f", '{"a": 7}')
    ]


def test_logprobs_are_those_of_the_distribution_after_biases_penalties_and_min_p(fleet):
    options = {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    biases = {0: 30, 9: 8}  # it would end at once
    sampling = Sampling(max_tokens=24, min_tokens=20, min_p=0.01, logit_bias=biases, **options)
    (rollout,) = fleet.generate([[5, 6]], sampling).rollouts
    tokens = rollout.token_ids
    assert len(tokens) == 21 and tokens.count(9) > 1
    rows = version(0)(torch.tensor([[5, 6, *tokens]])).logits[0, 1:-2].detach().float()
    for place, row in enumerate(rows):
        row[0], row[9], seen = -torch.inf, row[9] + 8, [*{5, 6, *tokens[:place]}]
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.2, row[seen] * 1.2)
        for token, count in Counter(tokens[:place]).items():
            row[token] -= 1 + 0.5 * count
        row[row < row.max() + np.log(0.01)] = -torch.inf
    expected = rows.log_softmax(-1)[range(20), tokens[:20]]
    assert (expected - torch.tensor(rollout.logprobs[:20])).abs().median() < NOISE / 2


@pytest.fixture
def slowly(fleet):
    """Each token takes 30 ms or more. It gives a way to make NaN after so many more."""

    def slow_down(model):
        def step(_, __, out):
            time.sleep(0.03)
            model.left -= 1
            return out if model.left >= 0 else (out[0] * torch.nan, out[1])

        model.left, model.slowed = torch.inf, model.model.norm.register_forward_hook(step)

    def on_both(function):
        for replica in REPLICAS:
            in_workers(fleet, replica, function)

    on_both(slow_down)
    yield lambda count: on_both(lambda model: setattr(model, "left", count))
    on_both(lambda model: hasattr(model, "slowed") and model.slowed.remove())  # unless it is new


def test_a_stream_comes_token_by_token_through_a_publish_and_ends_at_a_nan(
    client, fleet, update, slowly
):
    extra = {"return_token_ids": True, "min_tokens": 60, "logit_bias": {0: 100}}
    request = {"model": fleet.model, "prompt": [5], "max_tokens": 99, "extra_body": extra}
    stream = client.completions.create(**request, logprobs=0, stream=True)
    (first,) = next(stream).choices
    new = fleet.publish(version(0)).version
    choices = [first, *(event.choices[0] for event in stream)]
    assert first.weight_versions == [new - 1] and choices[-1].weight_versions[-1] == new
    assert [one.finish_reason for one in choices] == [None] * (len(choices) - 1) + ["stop"]
    update(0)
    named = [("id", "=", choices[-1].rollout_id)]
    (stored,) = pq.read_table(fleet.run_dir / "rollouts", filters=named).to_pylist()
    for field in "token_ids", "weight_versions", "text":
        assert [part for one in choices for part in getattr(one, field)] == [*stored[field]]
    assert len(stored["token_ids"]) == 61 and len(choices) > 10

    slowly(10)
    sent = []
    with pytest.raises(openai.APIError, match="non_finite"):
        for event in client.completions.create(**request, stream=True):
            sent += event.choices[0].token_ids
    assert 1 < len(sent) <= 10


def test_a_stream_that_loses_its_replica_ends_with_an_error_and_is_counted(
    client, fleet, update, slowly
):
    update(0)
    request = {"model": fleet.model, "prompt": [5], "extra_body": {"ignore_eos": True}}
    next(stream := client.completions.create(**request, max_tokens=500, stream=True))
    (busy,) = (name for name in REPLICAS if unfinished(fleet, [name]))
    kill_the_actor(fleet, busy)
    with pytest.raises(openai.APIError, match="replica_lost"):
        list(stream)
    assert client.completions.create(**request, max_tokens=1).choices[0].replica != busy
    eventually(lambda: {r.state for r in fleet.status().replicas} == {"serving"}, seconds=300)
    update(0)
    step = read_steps(fleet.run_dir)[-1]
    assert (step["rollouts"], step["errors"], step["retried"]) == (2, {"replica_lost": 1}, {})


def test_json_parses_though_a_publish_falls_in_its_middle(client, fleet, slowly):
    words = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 8, "maxItems": 8}
    form = {"type": "json_schema", "json_schema": {"name": "words", "schema": words}}
    spaces = dict.fromkeys(fleet.tokenizer.encode(" \n\t\r"), -100)
    stream = client.chat.completions.create(
        model=fleet.model, messages=CHAT, response_format=form, logit_bias=spaces, n=4, stream=True
    )
    choices = [*next(stream).choices]
    new = fleet.publish(version(0)).version
    choices += (event.choices[0] for event in stream)
    assert {v for one in choices for v in one.weight_versions} == {new - 1, new}
    for index in range(4):
        text = "".join(one.delta.content for one in choices if one.index == index)
        assert len(found := json.loads(text)) == 8 and {*found} <= {"yes", "no"}


def test_penalties_count_the_tokens_from_before_a_publish(fleet, slowly):
    assert_penalized_across_a_publish(fleet, version(0), 60)


def test_a_prompt_is_scored_and_echoed(client, http, fleet):
    prompt, model = list(range(5, 40)), version(0)
    expected = logprobs_of(model, prompt)
    asked = {"model": fleet.model, "prompt": prompt, "echo": True, "logprobs": 2}
    (alone,) = client.completions.create(**asked, max_tokens=0).choices
    assert (alone.text, alone.logprobs.token_logprobs[0]) == (fleet.tokenizer.decode(prompt), None)
    assert distance(alone.logprobs.token_logprobs[1:], expected) < NOISE
    extra = {"ignore_eos": True, "return_token_ids": True}
    (event,) = client.completions.create(**asked, max_tokens=3, stream=True, extra_body=extra)
    (longer,) = event.choices
    assert longer.text.startswith(alone.text)
    whole = logprobs_of(model, prompt + longer.token_ids)
    assert distance(longer.logprobs.token_logprobs[1:], whole) < NOISE

    body = {"messages": CHAT, "max_tokens": 1, "prompt_logprobs": 3, "return_token_ids": True}
    chat = http.post("/v1/chat/completions", json=body).json()
    ids, (first, *scored) = chat["prompt_token_ids"], chat["prompt_logprobs"]
    assert first is None and [int(next(iter(at))) for at in scored] == ids[1:]
    likeliest = model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1).amax(-1).tolist()
    assert distance([max(e["logprob"] for e in at.values()) for at in scored], likeliest) < NOISE
    assert {len(at) for at in scored} <= {3, 4}


def test_a_prompt_keeps_the_scores_of_the_version_that_began_its_rollout(fleet, update, slowly):
    prompt, sampling = (
        list(range(5, 40)),
        Sampling(max_tokens=60, ignore_eos=True, prompt_logprobs=0),
    )
    pending = fleet.submit([prompt], sampling)
    fleet.generate([[7]], Sampling(max_tokens=3, ignore_eos=True))  # by now the other has begun
    fleet.publish(version(1))
    (rollout,) = pending.result().rollouts
    scores = [at[token] for at, token in zip(rollout.prompt_logprobs, prompt[1:], strict=True)]
    assert len(set(rollout.weight_versions)) == 2
    assert distance(scores, logprobs_of(version(0), prompt)) < NOISE


@pytest.mark.parametrize(
    "wrong",
    [
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"json": "{"}},
        {"structured_outputs": {"json": {"type": "nothing"}}},
        {"structured_outputs": {"grammar": "root ::= missing"}},
        {"structured_outputs": {"choice": [1]}},
        {"structured_outputs": {"json": {"type": "object", "properties": 3, "allOf": 1}}},
        {"structured_outputs": {"structural_tag": "1"}},
        {"structured_outputs": {"json": "[1]"}},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"structured_outputs": {"json": json.loads('{"a":' * 600 + "1" + "}" * 600)}},
        {"logit_bias": {10**6: 1}},
    ],
)
def test_a_constraint_that_vllm_refuses_costs_no_replica(http, fleet, wrong):
    before = fleet.status().replicas
    answer = http.post("/v1/completions", json={"prompt": "a", **wrong})
    assert (answer.status_code, fleet.status().replicas) == (400, before), answer.text


def test_the_engine_decodes_no_token_for_a_logprob(fleet):
    async def logprobs(llm):
        async for output in llm.generate("a", SamplingParams(max_tokens=1, logprobs=1), "ours"):
            return [entry.decoded_token for entry in output.outputs[0].logprobs[0].values()]

    assert set(ray.get(actor_of(fleet, REPLICAS[0]).bypass.remote(logprobs))) == {None}


def test_a_trainer_logs_its_metrics_and_rewards(client, http, fleet, update):
    (choice,) = client.completions.create(model=fleet.model, prompt="a", max_tokens=1).choices
    rewards = {choice.rollout_id: {"value": 1, "parts": {"format": 0.5}}}
    for wrong in {"rewards": {"mine": 1}}, {"metrics": {"loss": "low"}}, {"reward": rewards}:
        assert http.post("/log", json={"metrics": {"lost": 1}} | wrong).status_code == 400
    http.post("/log", json={"metrics": {"loss": 0.25}, "rewards": rewards}).raise_for_status()
    update(0)
    step = read_steps(fleet.run_dir)[-1]
    assert step["metrics"] == {"loss": 0.25, "reward_mean": 1}
    stored = json.loads(rewards_path(fleet.run_dir, step["step"]).read_text())
    assert (stored["id"], stored["reward"], stored["parts"]) == (*rewards, 1, {"format": 0.5})


def test_refusals_name_their_cause(client, http, fleet, weights_root):
    with pytest.raises(openai.BadRequestError, match="suffix is not supported"):
        client.completions.create(model=fleet.model, prompt="a", suffix="b")
    with pytest.raises(openai.BadRequestError, match="prompt_too_long"):
        client.completions.create(model=fleet.model, prompt="a" * MAX_MODEL_LEN)
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")
    assert http.post("/v1/completions", content="{").status_code == 400
    assert http.post("/pause", params={"mode": "abort"}).status_code == 400
    assert http.post("/pause", headers={"Origin": "https://example.com"}).status_code == 403
    assert http.post("/update_weights", json={"weight_dir": ".."}).status_code == 403
    save(tiny_model(), weights_root / "another model")
    rejected = http.post("/update_weights", json={"weight_dir": "another model"})
    assert (rejected.status_code, rejected.json()["error"]["type"]) == (422, "publish_rejected")
    assert http.get("/health").json()["serving"] == 2


def test_an_oversized_request_is_refused_before_it_is_read(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=30) as raw:
        raw.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n")
        raw.sendall(b"Content-Length: 99999999999\r\n\r\n")
        assert b" 413 " in raw.recv(100)
    unannounced = (b" " * 2**20 for _ in range(17))
    assert http.post("/v1/completions", content=unannounced).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_request(http, fleet, stream):
    body = json.dumps({**ENDLESS, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=30) as raw:
        raw.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: unfinished(fleet))
    eventually(lambda: not unfinished(fleet), seconds=15)


@pytest.mark.anyio
async def test_calls_go_on_after_the_coordinator_stalled_and_those_that_failed_are_freed(
    cluster, fleet, monkeypatch, slowly, update
):
    async def tokens(count):
        rollouts = stream([[5]], Sampling(max_tokens=count, ignore_eos=True), False)
        return [len(rollout.token_ids) async for _, rollout in rollouts]

    update(0)
    stream = fleet.multiplexed(None)
    (coordinator,) = named("ray::Coordinator", descendants(cluster.head.pid))
    long = asyncio.create_task(tokens(500))
    await asyncio.to_thread(eventually, lambda: unfinished(fleet))
    with monkeypatch.context() as impatient:
        impatient.setattr(waiting, "PING_SECONDS", 0.5)
        impatient.setattr(waiting, "PING_EVERY_SECONDS", 0.5)
        coordinator.suspend()
        try:
            with pytest.raises(FleetError, match="did not answer"):
                await asyncio.wait_for(long, 60)
        finally:
            coordinator.resume()
    assert await asyncio.wait_for(tokens(2), 60) == [2]
    update(0)
    assert read_steps(fleet.run_dir)[-1]["rollouts"] == 1 and not unfinished(fleet)


def test_each_choice_names_its_stored_rollout(client, fleet, update):
    reply = client.completions.create(model=fleet.model, prompt=["a", "b"], max_tokens=2, n=2)
    update(0)
    stored = {
        row["id"]: row["text"] for row in pq.read_table(fleet.run_dir / "rollouts").to_pylist()
    }
    named = {choice.rollout_id: choice.text for choice in reply.choices}
    assert len(named) == 4 and named.items() <= stored.items()


def test_a_non_finite_rollout_is_a_counted_error(client, fleet, update):
    update(0)
    compute_nans(fleet, "rollout-1")
    request = {"model": fleet.model, "prompt": ["a", "b"], "max_tokens": 2, "logprobs": 0}
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        client.completions.create(**request)
    assert (caught.value.type, caught.value.body["replica"]) == ("non_finite", "rollout-1")
    with pytest.raises(openai.APIError, match="non_finite"):
        list(client.completions.create(**request | {"prompt": ["c", "d"]}, stream=True))
    update(0)
    step = read_steps(fleet.run_dir)[-1]
    assert (step["rollouts"], step["errors"]) == (4, {"non_finite": 2})


def test_a_request_waits_while_the_fleet_is_paused(http):
    http.post("/pause")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(http.post, "/v1/completions", json={"prompt": "a", "max_tokens": 1})
        new = http.post("/update_weights", json={"weight_dir": "0"}).json()["weight_version"]
        assert not held.done()
        http.post("/resume")
        assert held.result().json()["choices"][0]["weight_versions"] == [new]


@pytest.mark.anyio
async def test_200_clients_across_five_reloads_each_get_the_version_named(server, fleet, update):
    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    client.timeout = 120  # its own 5 s to connect can pass while 200 tasks wait for a busy core
    numbers, choices, reloaded = {update(0): 0}, [], asyncio.Event()
    extra, steps = {"return_token_ids": True, "ignore_eos": True}, len(read_steps(fleet.run_dir))

    async def keep_asking(index):
        while not reloaded.is_set():
            answer = await client.completions.create(
                model=fleet.model, prompt=[index + 1], max_tokens=6, logprobs=0, extra_body=extra
            )
            assert answer.weight_version == answer.choices[0].weight_versions[-1]
            choices.extend(answer.choices)

    async def until_served():
        while not any(choice.weight_versions == [max(numbers)] * 6 for choice in choices):
            await asyncio.sleep(0.1)

    async with client, asyncio.timeout(300), asyncio.TaskGroup() as clients:
        for index in range(200):
            clients.create_task(keep_asking(index))
        for number in range(1, 6):
            await until_served()
            numbers[await asyncio.to_thread(update, number, pause=number % 2)] = number
        await until_served()
        reloaded.set()

    models = {served: version(number) for served, number in numbers.items()}
    for choice in choices[:: len(choices) // 200]:
        sequence = choice.prompt_token_ids + choice.token_ids
        scores = {one: logprobs_of(models[one], sequence) for one in set(choice.weight_versions)}
        named = [scores[one][place] for place, one in enumerate(choice.weight_versions)]
        assert distance(choice.logprobs.token_logprobs, named) < 3 * NOISE
    update(0)
    counted = read_steps(fleet.run_dir)[steps:]
    assert sum(step["rollouts"] for step in counted) == len(choices)
    assert not any(step["errors"] for step in counted)


@torch.no_grad()
def assert_routed_as_in_transformers(model, sequence, routed):
    logits = model(torch.tensor([sequence[:-1]]), output_router_logits=True).router_logits
    expected = torch.stack(logits, dim=1).topk(2).indices.sort().values.numpy()
    assert routed.shape == expected.shape
    assert (np.sort(routed) == expected).mean() > 0.9  # rounding may flip a near tie


def test_a_batch_that_vllm_must_chunk_and_preempt_costs_no_replica(fleet):
    async def in_engine(_):
        from vllm.v1.metrics.reader import get_metrics_snapshot

        return sum(m.value for m in get_metrics_snapshot() if m.name == "vllm:num_preemptions")

    def preemptions():
        return sum(ray.get([actor_of(fleet, r.name).bypass.remote(in_engine) for r in before]))

    prompts = torch.randint(256, (96, 380), generator=torch.Generator().manual_seed(0)).tolist()
    before, model = fleet.status().replicas, version(0)
    earlier = preemptions()
    rollouts = fleet.generate(prompts, Sampling(max_tokens=100, ignore_eos=True)).rollouts
    assert {(rollout.error, len(rollout.token_ids)) for rollout in rollouts} == {(None, 100)}
    assert [r.pid for r in fleet.status().replicas] == [r.pid for r in before]
    assert preemptions() > earlier
    for rollout in rollouts:
        sequence = rollout.prompt_ids + rollout.token_ids
        assert distance(rollout.logprobs, logprobs_of(model, sequence)[-100:]) < NOISE
        assert_routed_as_in_transformers(model, sequence, rollout.routed_experts)


def test_routed_experts_follow_the_weights_through_the_prefix_cache(fleet, update):
    prompt = list(range(1, 300))
    for number in (1, 2):
        update(number)
        for _ in range(2):
            (rollout,) = fleet.generate([prompt], Sampling(max_tokens=5)).rollouts
            sequence = prompt + rollout.token_ids
            assert_routed_as_in_transformers(version(number), sequence, rollout.routed_experts)


def test_a_rollout_that_spans_a_reload_keeps_its_earlier_routing(fleet, update):
    prompt = list(range(1, 40))
    pending = fleet.submit([prompt], Sampling(max_tokens=400, ignore_eos=True))
    fleet.publish(version(1))
    (rollout,) = pending.result().rollouts
    assert len(set(rollout.weight_versions)) == 2
    assert len(rollout.routed_experts) == len(prompt) + 399
    assert_routed_as_in_transformers(version(0), prompt, rollout.routed_experts[: len(prompt) - 1])


@pytest.mark.anyio
async def test_prime_rls_verifiers_client_gets_tokens_and_routing_before_and_after_an_update(
    server, fleet, update
):
    pytest.importorskip("verifiers")
    from verifiers.v1.clients import TrainClient, TrainClientConfig
    from verifiers.v1.dialects import ChatDialect
    from verifiers.v1.types import SamplingConfig

    client = TrainClient(TrainClientConfig(base_url=f"{server.url}/v1", api_key_var="NO_KEY"))
    sampling = SamplingConfig(max_tokens=20, temperature=1.0, extra_body={"cache_salt": "0"})
    body = {"model": fleet.model, "messages": CHAT}
    for number in 1, 2:
        update(number)
        tokens = (await client.get_response(ChatDialect(), body, sampling, session_id="a")).tokens
        sequence, sampled = tokens.prompt_ids + tokens.completion_ids, tokens.completion_logprobs
        model = version(number)
        assert distance(sampled, logprobs_of(model, sequence)[-len(sampled) :]) < NOISE
        routing = tokens.routed_experts
        routed = np.frombuffer(base64.b64decode(routing["data"]), routing["dtype"])
        assert_routed_as_in_transformers(model, sequence, routed.reshape(routing["shape"]))
    await client.close()


def test_the_next_trainer_publishes_after_one_was_killed_in_its_commit(fleet, weights_root):
    @ray.remote(num_cpus=0, max_retries=0)
    def dying(fleet):
        fleet.publish(weights_root / "1", reference=lambda _: os._exit(1))

    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(dying.remote(fleet), timeout=120)
    before = fleet.status().version
    assert fleet.publish(weights_root / "0").version == before + 1


def test_a_ddp_module_publishes(fleet, update, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fleet.publish(torch.nn.parallel.DistributedDataParallel(version(4)))
    finally:
        dist.destroy_process_group()
    sequence = list(range(5, 60))
    assert distance(fleet.score([sequence])[0], logprobs_of(version(4), sequence)) < NOISE


def test_a_signal_closes_the_run_and_ends_the_engines(cluster, weights_root, tmp_path):
    config = {
        "model": str(weights_root / "0"),
        "run_dir": str(tmp_path / "run"),
        "pools": {"r": {}},
    }
    others = set(descendants(cluster.head.pid))
    with serving(config, tmp_path) as server:
        new = set(descendants(cluster.head.pid)) - others
        engines = named("VLLM", running(new))
        with (
            httpx.Client(base_url=server.url, timeout=90) as http,
            ThreadPoolExecutor(4) as threads,
        ):
            asked = [threads.submit(http.post, "/v1/completions", json=ENDLESS) for _ in range(4)]
            eventually(lambda: (tmp_path / "run" / "calls").read_text())
            http.get("/health")  # by now the others have arrived too
            server.process.send_signal(signal.SIGINT)
        answers = {
            (one.result().status_code, one.result().json()["error"]["type"]) for one in asked
        }
        assert answers == {(503, "unavailable")}
        server.process.wait(90)
    assert read_events(tmp_path / "run")[-1]["event"] == "run_closed"
    assert engines and eventually(lambda: not running(engines))
