import pytest

from fleet.engine.canary import Sample, defect, gap_between, gap_to_trainer


def probe(*positions, versions=(1,)):
    """Each position's likeliest token is the one sampled."""
    tokens = [max(at, key=at.get) for at in positions]
    return [Sample([0], tokens, list(positions), list(versions))] * 3


def test_a_near_tie_that_parts_two_replicas_is_no_gap():
    first = probe({1: -0.70, 2: -0.71}, {3: -0.1, 4: -5.0})
    second = probe({1: -0.71, 2: -0.70}, {5: -2.0, 6: -3.0})
    assert gap_between(first, second) == pytest.approx(0.01)


@pytest.mark.parametrize("faulty", [0, 1], ids=["prefill", "decode"])
def test_a_fault_in_one_phase_is_not_averaged_away(faulty):
    sound = [{1: -1.0}] * 4
    wrong = [{1: -3.0} if bool(index) == bool(faulty) else at for index, at in enumerate(sound)]
    assert gap_between(probe(*sound), probe(*wrong)) == 2
    assert gap_to_trainer(probe(*wrong), {(0, 1, 1, 1, 1): [-1.0] * 4}) == 2


def test_a_probe_must_be_finite_and_of_its_version():
    assert defect(probe({1: -1.0}), 1) is None
    assert defect(probe({1: -1.0}), 2) == "its tokens are labelled [1]"
    assert defect(probe({1: float("nan")}), 1) == "its output is not finite"
