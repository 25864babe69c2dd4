"""vLLM learns of a profile's classes only in the engines that use them."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from fleet.config import load_config
from fleet.engine import environment, plugin
from fleet.plan import make_plan

MINIATURE = "fleet.profiles.kimi_k3.miniature_plugin"
REGISTERED = """
import os, sys
from transformers import CONFIG_MAPPING
from vllm import ModelRegistry
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from fleet.engine import plugin

def known():
    return [
        "KimiK3MiniatureForCausalLM" in ModelRegistry.get_supported_archs(),
        "kimi_k3_miniature" in QUANTIZATION_METHODS,
        "kimi_k3_miniature" in CONFIG_MAPPING,
        "fleet_nvfp4" in QUANTIZATION_METHODS,
    ]

plugin.register()  # as any vLLM on the machine does
assert known() == [False] * 4, known()
import fleet.engine.worker  # as a worker of a BF16 replica does
assert known() == [False] * 4, known()
os.environ[plugin.MODULES] = sys.argv[1]
plugin.register()
assert known() == [True, True, True, False], known()
assert "numba" not in sys.modules  # or a CPU worker would fail to start
"""


@pytest.mark.parametrize(
    ("file", "modules"), [("kimi_k3_tp8_cpu.yaml", MINIATURE), ("kimi_k3_tp8.yaml", "")]
)
def test_only_a_config_that_names_the_miniature_asks_for_it(file, modules):
    """The real K3 must not get the miniature's runner in place of its own."""
    plan = make_plan(load_config(f"configs/{file}"), to_start=False)
    with patch.dict(os.environ, {plugin.MODULES: "inherited"}):
        environment.configure(plan, plan.pools[0], "a-0", node_ip="", ray_address="")
        assert os.environ[plugin.MODULES] == modules


@pytest.mark.engine
@pytest.mark.contract
def test_vllm_knows_the_miniature_only_once_a_replica_asks_for_it():
    command = [sys.executable, "-c", REGISTERED, MINIATURE]
    assert subprocess.run(command, timeout=300).returncode == 0
