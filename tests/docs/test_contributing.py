"""The files that CONTRIBUTING.md has a reader write still fit the interfaces that they extend."""

import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from fleet import ConfigError
from fleet.config import load_config
from fleet.plan import make_plan
from fleet.profiles import PROFILES
from fleet.recipes import rewards
from fleet.sync.buckets import Block, Bucket
from fleet.sync.transports import Receiver
from fleet.sync.transports.directory import DirectoryTransport

PAGE = Path(__file__).parents[2] / "CONTRIBUTING.md"


def run_example(heading, **names):
    """Runs the first block of Python under that heading, and gives the names that it defines."""
    block = re.search(rf"## {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(block[1], names)
    return names


def test_the_profile_sets_its_engine_argument(tiny_llama):
    config = load_config({"model": tiny_llama, "pools": {"a": {"profile": "uncached"}}})
    with patch.dict(PROFILES):
        PROFILES.pop("uncached", None)  # a reader may have added the file
        run_example("Add a profile")
        assert make_plan(config).pools[0].engine["enable_prefix_caching"] is False
        config.pools["a"].tensor_parallel = 2
        with pytest.raises(ConfigError, match=r"pools\.a\.tensor_parallel: the uncached"):
            make_plan(config)


def test_the_transport_carries_a_bucket(tmp_path):
    compressed = run_example("Add a transport")["CompressedTransport"]
    transport = compressed(DirectoryTransport(["a"], tmp_path))
    sent = Bucket.of([Block(np.array([(64, 5)]), np.arange(5, dtype=np.uint8))], base=7)
    with transport.send(sent) as refs:
        got = refs["a"].fetch(Receiver())
    transport.close()
    (block,) = got.blocks()
    assert (block.spans.tolist(), got.data.tolist(), got.base) == ([[64, 5]], [0, 1, 2, 3, 4], 7)


def test_the_reward_ignores_thinking():
    contains = run_example("Add a reward", **vars(rewards))["contains"]
    assert (contains("It is Lima.", "Lima"), contains("<think>Lima</think>Oslo", "Lima")) == (1, 0)
