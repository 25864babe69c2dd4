import pytest

from fleet.runs.trends import Trends
from fleet.runs.writer import RunWriter
from tests.support.runs import GOOD


def warned(metric, values):
    """The steps at which a warning begins."""
    trends = Trends()
    return [step for step, one in enumerate(values, 1) if trends.add(step, {metric: one})]


@pytest.mark.parametrize(
    ("metric", "values", "steps"),
    [
        ("mismatch_kl", [0.001] * 5 + [0.02] * 9, [8]),
        ("mismatch_kl", [0.001] * 5 + [0.5, 0.5] + [0.001] * 5, []),  # two odd batches
        ("mismatch_kl", [0.0001] * 5 + [0.002] * 9, []),  # rounding
        ("mismatch_kl", [0.02] * 20, []),  # as for a quantized model
        ("entropy", [2] * 5 + [0.4] * 3, [8]),
        ("entropy", [2] * 5 + [0.6] * 9, []),
        ("cut_off_fraction", [0.9, 0.9, None, 0.9, 0, 0, 0.9, 0.9], [4, 8]),
        ("no_signal_fraction", [0.5] * 5 + [0.6] * 2, [7]),
    ],
)
def test_a_warning_comes_once_each_time_that_its_sign_begins(metric, values, steps):
    assert warned(metric, values) == steps


def test_the_fleet_counts_cut_off_rollouts_for_a_trainer_that_does_not(tmp_path):
    writer, warnings = RunWriter(tmp_path, "model: m"), []
    for _ in range(3):
        for tag, reason in (
            ("train", "length"),
            ("train", "length"),
            ("train", "stop"),
            ("x", "length"),
        ):
            writer.add(GOOD._replace(finish_reason=reason), tag=tag)
        warnings.append(writer.next_step({}, published=True))
    assert warnings == [[], [], ["67% of rollouts are cut off"]]


def test_a_resumed_run_is_held_against_its_first_steps(tmp_path):
    for entropies in [1.0] * 5 + [0.4] * 5, [0.2] * 3:
        writer = RunWriter(tmp_path, "model: m", resume=True)
        for entropy in entropies:
            writer.log({"entropy": entropy})
            warnings = writer.next_step({}, published=True)
        writer.close()
    assert warnings == ["entropy has collapsed from 1 to 0.2"]
