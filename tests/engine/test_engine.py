import math
from types import SimpleNamespace

import pytest
from vllm import CompletionOutput
from vllm.logprobs import Logprob
from vllm.outputs import WeightVersionSpan

from fleet.engine.engine import to_rollout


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
    output = SimpleNamespace(outputs=[completion], metrics=SimpleNamespace(is_corrupted=flagged))
    rollout = to_rollout([1], output)
    assert (rollout.error, rollout.weight_versions) == (error, [2, 3])
