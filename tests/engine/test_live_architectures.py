"""No architecture has code of ours, so each must reload as transformers and vLLM leave it."""

import pytest

from fleet.bench.families import FAMILIES, reload

pytestmark = pytest.mark.engine

DEFAULT = [("qwen3_5", 1), ("gemma3", 1), ("qwen3_vl", 1)]
NOT_ON_CPUS = ["jamba"]
SHARDED = [  # two ranks take several times as long
    *("llama", "granitemoe", "llama4_text", "mixtral", "ernie4_5_moe", "glm4_moe", "qwen3_moe"),
    *("idefics3", "gemma3", "qwen3_vl", "qwen3_5"),
]
CASES = [
    pytest.param(family, ranks, marks=[] if (family, ranks) in DEFAULT else [pytest.mark.long])
    for family in FAMILIES
    for ranks in ((1, 2) if family in SHARDED else (1,))
    if family not in NOT_ON_CPUS
]


@pytest.mark.parametrize(("family", "ranks"), CASES)
def test_it_serves_what_is_published_and_returns_to_its_cold_start(family, ranks, tmp_path):
    row = reload(family, tmp_path, ranks)
    assert row.fault is None, row
