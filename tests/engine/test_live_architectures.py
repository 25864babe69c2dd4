"""No architecture has code of ours, so each must reload as transformers and vLLM leave it."""

from statistics import median

import pytest

from fleet import Fleet
from fleet.bench.tiny import TEXT
from tests.support.models import logprobs_of, save, tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.long]

SEQUENCE = list(range(10, 300, 3))
NOISE = 0.05


def typical_gap(served, model):
    """The median, since rounding can send a token to another expert."""
    return median(abs(a - b) for a, b in zip(served, logprobs_of(model, SEQUENCE), strict=True))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", [*TEXT][:7])
def test_it_serves_what_is_published_and_returns_to_its_cold_start(kind, ranks, tmp_path):
    first, second = tiny_model(kind, seed=0), tiny_model(kind, seed=1)
    config = {
        "model": save(first, tmp_path / "model"),
        "run_dir": tmp_path / "run",
        "pools": {"r": {"tensor_parallel": ranks}},
        "engine": {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 24},
    }
    with Fleet.start(config) as fleet:
        (cold,) = fleet.score([SEQUENCE])
        assert typical_gap(cold, first) < NOISE
        fleet.publish(second)
        (reloaded,) = fleet.score([SEQUENCE])
        assert typical_gap(reloaded, second) < NOISE < typical_gap(reloaded, first)
        fleet.publish(first)
        assert fleet.score([SEQUENCE]) == [cold]
