"""prime-rl's requests, and the clients of SkyRL and verl, on `fleet serve` with real vLLM."""

import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import peft
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateTokensResponse

from tests.support.cluster import joined, serving, start_cluster
from tests.support.deltas import write_deltas
from tests.support.live import eventually
from tests.support.models import adapted, distance, logprobs_of, version

pytestmark = pytest.mark.engine

PYTHON = Path(".venv-trainers/bin/python").absolute()
needs_their_environment = pytest.mark.skipif(not PYTHON.exists(), reason="run make install-tests")
NOISE, SLOTS, SEQUENCE = 0.1, 4, list(range(5, 60))


@pytest.fixture(scope="module")
def server(weights_root, tmp_path_factory):
    engine = {"max_model_len": 512, "max_num_seqs": SLOTS, "enable_return_routed_experts": True}
    config = {
        "model": str(weights_root / "0"),
        "run_dir": str(tmp_path_factory.mktemp("runs") / "run"),
        "pools": {"rollout": {}},
        "engine": engine,
        "lora": {"rank": 8},
        "serve": {"weights_root": str(weights_root)},
    }
    with (
        start_cluster(jobs=False) as cluster,
        joined(cluster),
        serving(config, weights_root) as server,
    ):
        yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
        yield http
        http.post("/update_weights", json={"weight_dir": "0"}).raise_for_status()


def run(script, *arguments):
    command = [PYTHON, f"tests/support/trainers/{script}.py", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=600, check=True)
    return json.loads(next(line for line in done.stdout.splitlines() if line[:2] in ('["', '{"')))


def sampled_by(number, token_ids, logprobs):
    return distance(logprobs, logprobs_of(version(number), [5, 6, *token_ids])[1:]) < NOISE


def scores_as_prime_rl_asks(http, model):
    sampling = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    body = {"model": str(model), "token_ids": SEQUENCE, "sampling_params": sampling}
    answer = http.post("/inference/v1/generate", json=body).raise_for_status()
    scored = GenerateTokensResponse.model_validate_json(answer.content).prompt_logprobs
    return [next(iter(at.values())).logprob for at in scored[1:]]


def test_prime_rl_scores_updates_the_weights_and_scores_again(http, weights_root):
    assert (
        distance(
            scores_as_prime_rl_asks(http, weights_root / "0"), logprobs_of(version(0), SEQUENCE)
        )
        < NOISE
    )
    (weights_root / "1" / "NCCL_READY").touch()
    http.post("/pause", params={"mode": "keep", "clear_cache": "false"}).raise_for_status()
    http.post("/update_weights", json={"weight_dir": str(weights_root / "1")}).raise_for_status()
    http.post("/resume").raise_for_status()
    assert (
        distance(
            scores_as_prime_rl_asks(http, weights_root / "0"), logprobs_of(version(1), SEQUENCE)
        )
        < NOISE
    )


def test_the_metrics_show_the_engines_room_and_the_coordinators_queue(http):
    def metrics():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {sample.name: sample for family in families for sample in family.samples}

    def when_running(count):
        running = "vllm:num_requests_running"
        return eventually(lambda: running in (m := metrics()) and m[running].value == count and m)

    idle = when_running(0)
    labels = idle["vllm:cache_config_info"].labels
    assert labels["engine"] == "rollout-0" and int(labels["kv_cache_size_tokens"]) >= 512
    assert idle["vllm:num_preemptions_total"].value == idle["vllm:num_requests_waiting"].value == 0
    endless = {"prompt": [5], "max_tokens": 500, "ignore_eos": True, "n": 1000, "stream": True}
    with http.stream("POST", "/v1/completions", json=endless):
        busy = when_running(SLOTS)
    assert busy["vllm:num_requests_waiting"].value == SLOTS
    assert 0 < busy["vllm:kv_cache_usage_perc"].value <= 1
    assert when_running(0)["vllm:kv_cache_usage_perc"].value == 0


def test_an_adapter_is_served_under_its_own_name_and_no_other(http, weights_root):
    settings = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj", "o_proj"])
    (model := adapted(version(0), settings)).save_pretrained(folder := weights_root / "adapter")
    expected, file = logprobs_of(model, SEQUENCE), folder / "adapter_model.safetensors"
    assert distance(expected, logprobs_of(version(0), SEQUENCE)) > 2 * NOISE

    def load(route, name):
        return http.post(route, json={"lora_name": name, "lora_path": str(folder)})

    http.post("/pause")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(scores_as_prime_rl_asks, http, weights_root / "0")
        load("/v1/load_lora_adapter", "first").raise_for_status()
        http.post("/resume")
        assert "404" in str(held.exception())
    assert distance(scores_as_prime_rl_asks(http, "first"), expected) < NOISE
    factors = {n.removeprefix("base_model.model."): t.clone() for n, t in load_file(file).items()}
    save_file(factors, file)
    load("/load_lora_adapter", "prime").raise_for_status()
    for other in "first", weights_root / "0":
        with pytest.raises(httpx.HTTPStatusError, match="404"):
            scores_as_prime_rl_asks(http, other)

    first, *rest = factors
    head = {"lm_head.weight": factors[first].clone()}
    expert = {"model.layers.0.mlp.experts.0.up_proj.lora_A.weight": head["lm_head.weight"]}
    lacking = {name: factors[name] for name in rest}
    for wrong, cause in (lacking, "lacks"), (factors | head, "lm_head"), (expert, "target_modules"):
        save_file(wrong, file)
        assert cause in load("/load_lora_adapter", "wrong").json()["error"]["message"]
    assert distance(scores_as_prime_rl_asks(http, "prime"), expected) < NOISE


@needs_their_environment
def test_skyrls_client_generates_updates_the_weights_and_generates_again(
    http, server, weights_root
):
    versions = [load_file(weights_root / str(number) / "model.safetensors") for number in range(3)]
    write_deltas(weights_root / "deltas", *versions[:1], *versions[:0:-1])
    update = {"update_info": {"sync_dir": "deltas", "target_version": 1}}
    http.post("/fetch_weights", json=update["update_info"]).raise_for_status()  # of an earlier run
    write_deltas(weights_root / "deltas", *versions)
    found = run("run_skyrl", server.url, weights_root / "0", weights_root / "deltas", 2)
    assert len(found["outputs"]) == 3 and len(found["tokens"][0]) == 2
    for number, output in enumerate(found["outputs"]):
        assert sampled_by(number, *output["response_ids"], *output["response_logprobs"])


def test_skyrl_gets_routed_experts_and_nothing_that_needs_nccl(http, weights_root):
    body = {"token_ids": [5, 6], "sampling_params": {"max_tokens": 3, "ignore_eos": True}}
    routed = http.post("/skyrl/v1/generate", json=body).json()["choices"][0]["routed_experts"]
    (positions, layers, choices), data = routed["shape"], base64.b64decode(routed["data"])
    assert (positions, routed["dtype"], len(data)) == (4, "uint8", 4 * layers * choices)
    for route, body in [
        ("/init_weight_transfer_engine", {"init_info": {"master_address": "a"}}),
        ("/update_weights", {"update_info": {"names": []}}),
        ("/collective_rpc", {"method": "shutdown"}),
    ]:
        assert "weight_sync_backend=delta" in http.post(route, json=body).json()["error"]["message"]
    for sync_dir, status in ("..", 403), ("gs://bucket/run", 400), ("absent", 422):
        update = {"sync_dir": sync_dir, "target_version": 1}
        assert http.post("/fetch_weights", json=update).status_code == status
    (weights_root / "linked").mkdir()
    (weights_root / "linked/delta-00000001").symlink_to(weights_root.parent)
    update = {"sync_dir": "linked", "target_version": 1}
    assert http.post("/fetch_weights", json=update).status_code == 403


@needs_their_environment
def test_verl_generates_updates_the_weights_and_generates_again(http, server, weights_root):
    foreign, *outputs, too_long, scored = run(
        "run_verl", server.url, weights_root, weights_root / "1", weights_root / "2"
    )
    assert "which is not verl's" in foreign and "prompt_too_long" in too_long
    assert "scores no prompts" in scored
    assert [set(output["extra_fields"].values()) for output in outputs] == [{0}, {1}]
    for number, output in enumerate(outputs, 1):
        assert (len(output["token_ids"]), output["routed_experts"][0]) == (12, 13)
        assert sampled_by(number, output["token_ids"], output["log_probs"])
    assert not [*weights_root.glob("verl-*")]
