import pytest

import fleet
from fleet import Sampling


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", 4097),
        ("n", 1.5),
        ("max_tokens", 10**9),
        ("temperature", -1),
        ("temperature", 0.001),
        ("temperature", 2.5),
        ("temperature", float("nan")),
        ("temperature", "1"),
        ("top_p", 0),
        ("top_k", -1),
        ("seed", "7"),
        ("stop", [""]),
        ("stop", ["\ud800"]),
        ("stop_token_ids", [1 << 70]),
    ],
)
def test_sampling_names_the_bad_field(name, value):
    with pytest.raises(ValueError, match=f"Sampling.{name} must be"):
        Sampling(**{name: value})


def test_one_stop_string_is_not_split_into_letters():
    assert Sampling(stop="END").stop == ("END",)


def test_every_public_name_loads():
    assert [getattr(fleet, name).__name__ for name in fleet.__all__] == fleet.__all__
