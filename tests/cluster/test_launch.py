import pytest
from ray.exceptions import RayTaskError

from fleet.cluster.launch import _ending


@pytest.mark.parametrize(
    ("error", "failure", "interrupted"),
    [
        (None, None, False),
        (SystemExit(0), None, False),
        (KeyboardInterrupt(), None, True),
        (SystemExit(143), None, True),
        (SystemExit("the loss diverged"), "SystemExit: the loss diverged", False),
        (SystemExit(1), "SystemExit: 1", False),
        (RayTaskError("train", "Traceback", KeyError("k")), "KeyError: 'k'", False),
    ],
)
def test_what_ended_a_job_is_a_failure_an_interruption_or_neither(error, failure, interrupted):
    assert _ending(error) == (failure, interrupted)
