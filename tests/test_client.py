"""The public interface on two real replicas of a narrow model that is as deep as SmolLM2-135M."""

import asyncio
import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import psutil
import pyarrow.parquet as pq
import pytest
import ray
import torch
from transformers import AutoTokenizer

from fleet import Fleet, PublishRejected, Sampling
from fleet.profiles import PROFILES
from fleet.runs.records import read_events, read_rewards, read_steps
from jobs import faults
from jobs.faults import actor_of
from tests.support.live import descendants, eventually, listening_addresses
from tests.support.models import distance, load, logprobs_of, perturbed
from tests.support.sizes import default_sized_folder

pytestmark = pytest.mark.engine

MAX_MODEL_LEN = 384
CHAT = [{"role": "user", "content": "Tell me about the sea."}]
NOISE = 0.08  # mean logprob difference between two BF16 implementations, on a fixed text
TOKEN_NOISE = 0.3  # for one sampled token. Two versions are typically 1 apart


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return default_sized_folder(tmp_path_factory.mktemp("model"), narrow=True)


@pytest.fixture(scope="module")
def fleet(checkpoint, tmp_path_factory):
    config = {
        "model": checkpoint,
        "run_dir": tmp_path_factory.mktemp("run"),
        "max_staleness": 1,
        "pools": {"rollout": {"replicas": 2, "engine": {"max_model_len": MAX_MODEL_LEN}}},
    }
    with Fleet.start(config) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def original(checkpoint):
    return load(checkpoint)


@pytest.fixture(scope="module")
def text(fleet):
    """Longer than a KV block, so that the prefix cache comes into play."""
    sentence = "The tide comes in twice a day, and the boats rise with it. "
    return fleet.tokenizer(sentence * 3).input_ids


@pytest.fixture(scope="module", autouse=True)
def cold(fleet, text):
    assert "check_failed" not in {event["event"] for event in read_events(fleet.run_dir)}
    return on_each_replica(fleet, text)


@pytest.fixture
def changed(fleet, checkpoint, original, events):
    yield perturbed(load(checkpoint), 0.15)
    fleet.publish(original)
    assert events("check_failed") == []


def on_each_replica(fleet, sequence):
    """Lone requests take turns, and are free of the noise that batching adds."""
    return [fleet.score([sequence])[0] for _ in range(2)]


def test_status_names_each_replica(fleet):
    status = fleet.status()
    assert [(r.name, r.state, r.version) for r in status.replicas] == [
        ("rollout-0", "serving", status.version),
        ("rollout-1", "serving", status.version),
    ]
    assert all("ReplicaActor" in psutil.Process(r.pid).cmdline()[0] for r in status.replicas)


def test_everything_listens_on_loopback(fleet):
    assert listening_addresses(descendants()) == {"127.0.0.1"}


def test_the_three_forms_of_a_prompt_agree(fleet):
    tokenizer = AutoTokenizer.from_pretrained(fleet.model)
    written = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(written).input_ids
    rollouts = fleet.generate([CHAT, written, ids], Sampling(temperature=0, max_tokens=3)).rollouts
    assert [r.prompt_ids for r in rollouts] == [ids] * 3
    assert {r.text for r in rollouts} == {tokenizer.decode(rollouts[0].token_ids)}


def test_a_bad_prompt_fails_alone(fleet):
    prompts = ["Hello", [5] * MAX_MODEL_LEN, [10**6], [5] * (MAX_MODEL_LEN - 1)]
    rollouts = fleet.generate(prompts, Sampling(max_tokens=2)).rollouts
    assert [r.error for r in rollouts] == [None, "prompt_too_long", "invalid_prompt", None]
    full = rollouts[-1].prompt_ids + rollouts[-1].token_ids
    assert len(fleet.score([full])[0]) == MAX_MODEL_LEN - 1


def test_a_request_that_the_engine_refuses_does_not_cost_the_replica(fleet):
    (rollout,) = fleet.generate(["Hello"], Sampling(stop_token_ids=[10**6], max_tokens=2)).rollouts
    assert rollout.error == "engine_error"
    assert {replica.state for replica in fleet.status().replicas} == {"serving"}


def test_calls_past_the_limits_are_refused(fleet):
    with pytest.raises(ValueError, match="limited to 1,048,576"):
        fleet.generate([[1]] * 257, Sampling(n=4096))
    with pytest.raises(TypeError, match="list of prompts"):
        fleet.generate("Hello")
    with pytest.raises(ValueError, match="sequence 1: token ids must be"):
        fleet.score([[1, 2], [1, 10**6]])


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
def test_logprobs_match_the_trainers_at_the_sampling_temperature(fleet, original, temperature):
    sampling = Sampling(n=4, max_tokens=16, temperature=temperature, seed=0, ignore_eos=True)
    served, trained = [], []
    for rollout in fleet.generate([CHAT], sampling).rollouts:
        served += rollout.logprobs
        trained += logprobs_of(original, rollout.prompt_ids + rollout.token_ids, temperature)[-16:]
    assert distance(served, trained) < NOISE


def test_logprobs_are_those_of_the_truncated_distribution(fleet):
    (rollout,) = fleet.generate([CHAT], Sampling(max_tokens=3, top_k=1)).rollouts
    assert max(rollout.logprobs) == 0


def test_samples_differ_unless_the_seed_fixes_the_call(fleet):
    def draw(**sampling):
        batch = fleet.generate([CHAT], Sampling(n=2, max_tokens=12, temperature=1.5, **sampling))
        return [tuple(rollout.token_ids) for rollout in batch.rollouts]

    assert len({*draw(), *draw()}) == 4
    assert draw(seed=3) == draw(seed=3)


def test_a_prompts_samples_and_its_next_turns_stay_on_one_replica(fleet, text):
    def replicas(prompts, n):
        return [r.replica for r in fleet.generate(prompts, Sampling(n=n, max_tokens=1)).rollouts]

    first, *_, second = served = replicas([text[1:41], text[2:42]], n=4)
    assert first != second
    assert served == [first] * 4 + [second] * 4
    assert [replicas([text[2:end]], n=1) for end in (50, 80, 110)] == [[second]] * 3


def test_scores_follow_published_weights_and_return_to_the_cold_start(fleet, changed, text, cold):
    expected = logprobs_of(changed, text)
    assert distance(cold[0], expected) > 3 * NOISE
    fleet.publish(changed)
    assert all(distance(scores, expected) < NOISE for scores in on_each_replica(fleet, text))
    fleet.publish(fleet.model)
    assert on_each_replica(fleet, text) == cold


def test_kv_is_not_reused_across_versions(fleet, changed, text):
    def continued(prompt):
        sampling = Sampling(n=2, max_tokens=8, temperature=0, ignore_eos=True)
        return fleet.generate([prompt], sampling).rollouts

    fleet.publish(perturbed(load(fleet.model), 0.25, seed=2))
    continued(text)
    version = fleet.publish(changed).version
    for rollout in continued(text):
        assert rollout.weight_versions == [version] * 8
        expected = logprobs_of(changed, text + rollout.token_ids)[-8:]
        assert distance(rollout.logprobs, expected) < NOISE


def test_a_huge_but_correct_update_passes_with_or_without_the_trainer(fleet, changed, events):
    def gap(seed):
        wrecked = perturbed(load(fleet.model), 2.0, seed=seed)
        for reference in (False, None):
            assert len(fleet.publish(wrecked, reference=reference).replicas) == 2
        return events("verified")[-1]["replicas"]["rollout-0"]["trainer_gap"]

    # Which weights need the wider limit depends on how this CPU's kernels round.
    assert any(gap(seed) > PROFILES["bf16"].trainer_gap for seed in range(2, 10))
    assert events("check_failed") == []


def test_a_request_spans_one_reload_at_most_and_names_each_tokens_version(fleet, original, changed):
    before = fleet.publish(original).version
    pending = fleet.submit([CHAT], Sampling(n=2, max_tokens=100, ignore_eos=True))
    models = {before: original, fleet.publish(changed).version: changed}
    fleet.publish(original)  # which has to wait for it
    for rollout in pending.result().rollouts:
        assert (rollout.error, set(rollout.weight_versions)) == (None, set(models))
        assert rollout.text == fleet.tokenizer.decode(rollout.token_ids, skip_special_tokens=True)
        sequence, served = rollout.prompt_ids + rollout.token_ids, rollout.logprobs
        scores = {version: logprobs_of(model, sequence)[-100:] for version, model in models.items()}
        named = [scores[version][i] for i, version in enumerate(rollout.weight_versions)]
        assert served == pytest.approx(named, abs=TOKEN_NOISE)
        assert all(served != pytest.approx(one, abs=TOKEN_NOISE) for one in scores.values())


def running_requests(fleet):
    async def count(llm):
        return llm.get_num_unfinished_requests()

    return sum(ray.get([actor_of(fleet, f"rollout-{i}").bypass.remote(count) for i in (0, 1)]))


def counted(fleet, model):
    fleet.publish(model, reference=False)
    return read_steps(fleet.run_dir)[-1]["rollouts"]


def test_ctrl_c_cancels_what_generate_began(fleet, original, request):
    def interrupt():
        eventually(lambda: running_requests(fleet))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    counted(fleet, original)
    with ThreadPoolExecutor() as threads, pytest.raises(KeyboardInterrupt):
        threads.submit(interrupt)
        fleet.generate([[5]], Sampling(n=8, max_tokens=1000, ignore_eos=True))
    eventually(lambda: not running_requests(fleet), seconds=20)
    assert counted(fleet, original) == 0


@pytest.mark.anyio
async def test_a_large_stream_keeps_pace_with_its_reader(fleet, original):
    counted(fleet, original)
    prompts = [[5 + index % 300] for index in range(32_768)]
    async with aclosing(fleet.stream(prompts, Sampling(n=8, max_tokens=1))) as stream:
        read = dict([await anext(stream) for _ in range(300)])
        while await asyncio.sleep(1, running_requests(fleet)):
            pass
    assert all(rollout.prompt_ids == prompts[place // 8] for place, rollout in read.items())
    assert len(read) == 300 < counted(fleet, original) <= 300 + 2 * 2 * 256


def test_a_prompt_that_cannot_fit_costs_its_size_once(fleet):
    *rollouts, text = fleet.generate([[5] * 100_000, "a b " * 4_000_000], Sampling(n=512)).rollouts
    assert {rollout.error for rollout in rollouts} == {"prompt_too_long"}
    assert rollouts[0].prompt_ids is rollouts[511].prompt_ids
    assert text.error_detail == f"16,000,000 characters do not fit in max_model_len={MAX_MODEL_LEN}"


def test_threads_take_turns_to_publish_and_a_score_names_its_version(fleet, original):
    before = fleet.status().version
    with ThreadPoolExecutor(2) as threads:
        reports = list(threads.map(fleet.publish, [original] * 4))
    assert sorted(report.version - before for report in reports) == [1, 2, 3, 4]
    assert fleet.score([[5, 6]]).weight_version == before + 4


@pytest.mark.anyio
async def test_each_rollout_has_one_id_under_which_its_label_and_reward_are_stored(fleet, original):
    labels = [f"row {index}" for index in range(300)]  # which a stream sends in parts
    stream = fleet.stream([[5]] * 300, Sampling(max_tokens=1), labels=labels)
    rollouts = {place: rollout async for place, rollout in stream}
    fleet.log_rewards(rollouts.values(), torch.tensor([*rollouts]))
    step = fleet.publish(original).step
    rows = pq.read_table(fleet.run_dir / "rollouts", filters=[("step", "=", step)]).to_pylist()
    stored, rewards = {row["id"]: row["label"] for row in rows}, read_rewards(fleet.run_dir, step)
    for place, rollout in rollouts.items():
        assert (stored[rollout.id], rewards[rollout.id]["reward"]) == (labels[place], place)
    for wrong in "a", [], [1], ["x" * 1025]:
        with pytest.raises(ValueError, match="labels must have one string"):
            fleet.generate([[5]], labels=wrong)


def test_a_metric_of_several_values_is_named(fleet):
    with pytest.raises(TypeError, match="the metric 'loss' must be one number"):
        fleet.log({"reward": torch.ones(1), "loss": torch.ones(2)})


@pytest.mark.anyio
async def test_a_stream_gives_what_is_finished_and_frees_the_rest(fleet):
    endless = Sampling(max_tokens=1000, ignore_eos=True)
    async with aclosing(fleet.stream([[5], [10**6]], endless)) as stream:
        place, rollout = await anext(stream)
        assert (place, rollout.error) == (1, "invalid_prompt")
        eventually(lambda: running_requests(fleet))
    eventually(lambda: not running_requests(fleet), seconds=10)
    streamed = [pair async for pair in fleet.stream(["One", "Two"], Sampling(n=2, max_tokens=2))]
    assert sorted((place, r.error) for place, r in streamed) == [(i, None) for i in range(4)]
    with pytest.raises(ValueError, match="no pool is named"):
        await anext(fleet.stream(["One"], pool="other"))


def test_rejected_weights_change_nothing(fleet, changed, text, cold):
    before = fleet.status()
    weights = changed.state_dict()
    del weights["model.layers.29.self_attn.k_proj.weight"]
    with pytest.raises(PublishRejected, match=r"missing: model\.layers\.29\.self_attn\.k_proj"):
        fleet.publish(weights)
    assert (fleet.status(), on_each_replica(fleet, text)) == (before, cold)


def test_a_nan_in_one_replica_is_counted_against_it_and_its_step(fleet, original):
    def one_step():
        rollouts = fleet.generate(["One", "Two"], Sampling(n=5, max_tokens=3)).rollouts
        return rollouts, fleet.publish(original).step

    fleet.publish(original)
    faults.compute_nans(fleet, "rollout-1")
    rollouts, step = one_step()
    one_step()
    marks = [(r.replica, r.error) for r in rollouts]
    assert sorted(marks) == [("rollout-0", None)] * 5 + [("rollout-1", "non_finite")] * 5
    faulty, healed = read_steps(fleet.run_dir)[-2:]
    assert (faulty["step"], faulty["rollouts"], faulty["errors"]) == (step, 10, {"non_finite": 5})
    assert [replica["non_finite"] for replica in faulty["replicas"].values()] == [0, 5]
    assert (healed["rollouts"], healed["non_finite"]) == (10, 0)
    rows = pq.read_table(fleet.run_dir / "rollouts" / f"step-{step:06d}.parquet").to_pylist()
    assert sum(math.isnan(row["logprobs"][0]) for row in rows) == 5
