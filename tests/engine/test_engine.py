import math
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from vllm import CompletionOutput
from vllm.logprobs import Logprob
from vllm.outputs import WeightVersionSpan

from fleet import Rollout, Sampling
from fleet.config import load_config
from fleet.engine import engine, outputs, worker
from fleet.plan import make_plan

FIT_TINY_MODEL = ["engine.max_model_len=64", "train.layers=1"]


@pytest.mark.parametrize(
    ("logprob", "flagged", "finish_reason", "error"),
    [
        (-1.0, False, "stop", None),
        (-1.0, True, "stop", "non_finite"),
        (math.nan, False, "length", "non_finite"),
        (-math.inf, False, "length", "non_finite"),
        (-1.0, False, "abort", "engine_error"),
    ],
)
def test_an_output_is_judged_by_flag_logprobs_and_ending(logprob, flagged, finish_reason, error):
    completion = CompletionOutput(
        0,
        "",
        [4, 5],
        None,
        [{4: Logprob(-0.5)}, {5: Logprob(logprob)}],
        finish_reason=finish_reason,
        weight_versions=[WeightVersionSpan("2", 0, 1), WeightVersionSpan("3", 1, 2)],
    )
    metrics = SimpleNamespace(is_corrupted=flagged)
    output = SimpleNamespace(outputs=[completion], metrics=metrics, prompt_logprobs=None)
    rollout = outputs.to_rollout(Rollout(prompt_ids=[1]), output, Sampling())
    assert (rollout.error, rollout.weight_versions) == (error, [2, 3])
    output.prompt_logprobs = [None, {2: Logprob(math.nan)}]
    assert outputs.to_rollout(Rollout(prompt_ids=[1, 2]), output, Sampling()).error == "non_finite"


@pytest.mark.parametrize(
    ("finish_reason", "stops", "kept", "text"),
    [("length", [], 6, "aé bc"), ("stop", [], 6, "aé b"), ("interrupted", ["x", "é b"], 5, "a")],
)
def test_a_continued_rollout_has_the_text_of_all_its_tokens(finish_reason, stops, kept, text):
    ids = list("aé bc".encode())
    each = {"token_ids": ids, "logprobs": [0.0] * 6, "weight_versions": [0, 0, 1, 1, 1, 1]}
    rollout = Rollout(prompt_ids=[1], finish_reason=finish_reason, **each)
    mended = outputs.mend_text(
        rollout, Sampling(stop=stops), lambda ids: bytes(ids).decode(errors="replace")
    )
    assert (mended.text, mended.finish_reason) == (text, "stop" if stops else finish_reason)
    assert all(getattr(mended, name) == values[:kept] for name, values in each.items())


def test_a_continued_rollout_stops_only_after_min_tokens_and_may_keep_its_stop():
    rollout = Rollout(prompt_ids=[1], token_ids=list(b"ab-ab-ab-"), finish_reason="length")
    for options, text in ({}, "ab-"), ({"include_stop_str_in_output": True}, "ab-ab"):
        sampling = Sampling(stop="ab", min_tokens=2, **options)
        assert outputs.mend_text(rollout, sampling, lambda ids: bytes(ids).decode()).text == text


@pytest.mark.parametrize(
    ("family", "quantization", "backend"),
    [(100, "nvfp4_per_token", "flashinfer_trtllm"), (90, "fleet_nvfp4", None)],
)
def test_nvfp4_selects_upstreams_method_on_sm100_only(tiny_moe, family, quantization, backend):
    config = load_config("configs/nvfp4_etp4.yaml", [f"model={tiny_moe}", *FIT_TINY_MODEL])
    gpu = SimpleNamespace(is_cuda=lambda: True, is_device_capability_family=family.__eq__)
    with patch.object(worker, "current_platform", gpu):
        arguments = engine.engine_arguments(make_plan(config).pools[0])
    assert (arguments["quantization"], arguments.get("moe_backend")) == (quantization, backend)
    assert (arguments["tensor_parallel_size"], arguments["enable_expert_parallel"]) == (4, False)
    assert arguments["compilation_config"] == {"cudagraph_mode": "PIECEWISE"}
