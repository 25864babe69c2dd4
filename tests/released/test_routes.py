"""The HTTP routes, parameters and metrics that the docs of release 0.1.0 showed."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from fleet import ErrorKind, PublishRejected, ReplicaState, ReplicaStatus, Rollout, Sampling, Status
from fleet.config import load_config
from fleet.server.app import make_app

HERE = Path(__file__).parent
TOKEN = "sixteen-letters-or-more"
METRICS = {  # with their labels, as the example alert rules used them
    "fleet_rollout_errors_total": {"run", "kind"},
    "fleet_replica_errors_total": {"run", "replica"},
    "fleet_replica_rollouts_total": {"run", "replica"},
    "fleet_events_total": {"run", "event"},
    "fleet_replica_serving": {"run", "replica"},
    "fleet_step": {"run"},
    "fleet_running": {"run"},
    "fleet_last_report_timestamp_seconds": {"run"},
}
SAMPLING = {
    "n": 1,
    "max_tokens": 5,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 3,
    "seed": 7,
    "stop": ["\n"],
    "stop_token_ids": [0],
    "ignore_eos": True,
}
WITHOUT_EFFECT = {"user": "u", "request_id": "r", "session_id": "s", "cache_salt": "c", "min_p": 0}
ANSWER = {"return_token_ids": True, "return_tokens_as_token_ids": True}
BODIES = {
    "/v1/completions": {"prompt": "Once", "logprobs": 0, **SAMPLING, **ANSWER},
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": "Once"}],
        "max_completion_tokens": 5,
        "logprobs": True,
        "top_logprobs": 1,
        **SAMPLING,
        **ANSWER,
    },
    "/inference/v1/generate": {
        "token_ids": [1, 2],
        "sampling_params": {"logprobs": 0, "routed_experts_prompt_start": 1, **SAMPLING},
    },
}


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    """A client of `fleet dashboard`, on a folder of both saved runs."""
    runs = tmp_path_factory.mktemp("runs")
    shutil.copytree(HERE / "finished/run", runs / "finished")
    shutil.copytree(HERE / "killed", runs / "killed")
    line = [sys.executable, "-m", "fleet", "dashboard", runs, "--port", "0"]
    environment = os.environ | {"FLEET_TOKEN": TOKEN}
    with subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            headers = {"Authorization": f"Bearer {TOKEN}"}
            with httpx.Client(
                base_url=address, headers=headers, timeout=60, trust_env=False
            ) as http:
                yield http
        finally:
            server.kill()


def test_the_dashboards_json(dashboard):
    summary = {"name", "state", "verdict"}
    finished, killed = dashboard.get("/api/runs").json()["runs"]
    assert finished.keys() >= summary
    assert (finished["state"], killed["state"] in ("running", "silent")) == ("finished", True)

    run = dashboard.get("/api/run?name=finished").json()
    assert run.keys() >= summary | {"replicas", "steps", "incidents", "epoch"}
    known = {"name": "finished", "epoch": run["epoch"], "steps": 3, "incidents": 0}
    assert dashboard.get("/api/run", params=known).json()["steps"] == run["steps"][3:]

    pages = (dashboard.get(f"/api/rollouts?name=finished&step=2&page={page}") for page in (1, 2))
    assert [len(page.json()["rollouts"]) for page in pages] == [8, 0]


def test_the_metrics_of_the_example_alerts(dashboard):
    families = text_string_to_metric_families(dashboard.get("/metrics").text)
    labels = {one.name: set(one.labels) for family in families for one in family.samples}
    assert {name: labels.get(name) for name in METRICS} == METRICS


def test_a_browser_gives_the_token_in_the_address(dashboard):
    """The release ignored a token on loopback. The refusal shows that FLEET_TOKEN is read."""
    with httpx.Client(base_url=dashboard.base_url, timeout=60, trust_env=False) as browser:
        assert browser.get("/").status_code == 401
        assert browser.get(f"/?token={TOKEN}", follow_redirects=True).status_code == 200


@pytest.fixture
def fleet(project):
    """Stands behind the server. It notes what it is asked, and fails as a test tells it to."""

    async def stream(prompts, sampling, in_pieces):
        fleet.sampling = sampling
        tokens = {"token_ids": [3], "logprobs": [-1.0], "weight_versions": [3]}
        yield 0, Rollout(prompt_ids=[1, 2], replica="rollout-0", error=fleet.error, **tokens)

    replica = ReplicaStatus(
        name="rollout-0",
        pool="rollout",
        profile="bf16",
        state=ReplicaState.SERVING,
        max_model_len=512,
    )
    fleet = SimpleNamespace(
        model="model",
        tokenizer=AutoTokenizer.from_pretrained("model"),
        status=lambda: Status(version=3, step=4, replicas=[replica]),
        publish=lambda _: SimpleNamespace(version=4, replicas=["rollout-0"]),
        multiplexed=lambda pool: stream,
        error=None,
    )
    return fleet


@pytest.fixture
def server(fleet, project):
    config = load_config({"model": "model", "pools": {"rollout": {}}})
    with TestClient(make_app(fleet, config, project / "run")) as client:
        yield client


def test_health_models_pause_and_resume(server):
    def health():
        answer = server.get("/health").json()
        return answer["weight_version"], answer["serving"], answer["paused"]

    (model,) = server.get("/v1/models").json()["data"]
    assert (model["id"], model["max_model_len"]) == ("model", 512)
    server.post("/pause?mode=keep&clear_cache=false").raise_for_status()
    assert health() == (3, 1, True)
    server.post("/resume").raise_for_status()
    assert health() == (3, 1, False)


def test_update_weights(server, fleet):
    def update(folder):
        return server.post("/update_weights", json={"weight_dir": folder})

    def reject(_):
        raise PublishRejected("planted")

    assert update("checkpoints/step-000003").json()["weight_version"] == 4
    assert error_of(update("../model")) == (403, "forbidden")
    fleet.publish = reject
    assert error_of(update("checkpoints/step-000003")) == (422, "publish_rejected")


@pytest.mark.parametrize("route", BODIES)
def test_a_generating_route_takes_its_parameters(route, server, fleet):
    answer = server.post(route, json=BODIES[route] | WITHOUT_EFFECT).raise_for_status().json()
    (choice,) = answer["choices"]
    assert answer["weight_version"] == 3
    assert (choice["weight_versions"], choice["replica"]) == ([3], "rollout-0")
    assert choice["token_ids"] == [3] and choice["logprobs"]
    assert replace(fleet.sampling, top_logprobs=0) == Sampling(**SAMPLING)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_a_generating_route_streams(route, server):
    body = BODIES[route] | {"stream": True, "stream_options": {"include_usage": True}}
    choice, usage, done = server.post(route, json=body).text.strip().split("\n\n")
    assert ('"weight_versions":[3]' in choice, '"usage"' in usage) == (True, True)
    assert done == "data: [DONE]"


@pytest.mark.parametrize(
    ("status", "kinds"),
    [
        (422, "non_finite"),
        (400, "invalid_prompt prompt_too_long engine_error"),
        (503, "replica_lost wrong_version"),
        (504, "timeout"),
    ],
)
def test_a_failed_choice_has_its_status(status, kinds, server, fleet):
    for kind in kinds.split():
        fleet.error = ErrorKind(kind)
        answer = server.post("/v1/completions", json={"prompt": "Once"})
        assert error_of(answer) == (status, kind)
        assert answer.json()["error"].keys() >= {"replica", "weight_version"}


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ({"no_such_parameter": 1}, (400, "unsupported_parameter")),
        ({"temperature": -1}, (400, "invalid_request")),
        ({"model": "another"}, (404, "model_not_found")),
    ],
)
def test_a_refused_request_has_its_status(body, error, server):
    assert error_of(server.post("/v1/completions", json={"prompt": "Once", **body})) == error


def error_of(answer):
    return answer.status_code, answer.json()["error"]["type"]
