"""A profile is one file."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from fleet import ConfigError
from fleet.config import load_config
from fleet.engine import environment, plugin
from fleet.plan import kernels, make_plan
from fleet.profiles import PROFILES, Profile
from fleet.sync.export import Exporter

NEW = """
from fleet.errors import ConfigError
from fleet.profiles import Audited, Profile


class Custom(Profile, name="custom"):
    kernels = "kernels of its own"
    fixed = {"enable_prefix_caching": False}
    sm100 = {"block_size": 64}

    def check_pool(self, key, shape, ranks, device):
        if ranks > 1:
            raise ConfigError(f"{key}.tensor_parallel: custom needs one rank")

    def plugins(self, shape):
        return ["some.module"]

    def naming(self, folder, stored):
        from fleet.sync.naming import TransformersNaming

        naming = TransformersNaming(folder)
        naming.is_weight = lambda name: name != "model.norm.weight"
        return naming

    def audit(self, model, *, sm100, waived):
        return Audited([("", "training", "is on")] * model.training)
"""
CHECK = """
import sys
from fleet.cli import main

try:
    main()
finally:
    print("Imported:", sorted({"ray", "torch", "transformers", "vllm"} & sys.modules.keys()))
"""


@pytest.fixture
def plan(tiny_llama, tmp_path):
    (file := tmp_path / "custom.py").write_text(NEW)
    config = {"model": tiny_llama, "pools": {"a": {"profile": "custom"}}}
    with patch.dict(PROFILES):
        runpy.run_path(file)
        yield lambda *overrides: make_plan(load_config(config, overrides))


def test_fleet_check_finds_a_new_file_and_imports_nothing_heavy(tiny_llama, tmp_path):
    shutil.copytree("fleet", tmp_path / "fleet")
    (tmp_path / "fleet/profiles/custom.py").write_text(NEW)
    pools = "{a: {profile: custom}}"
    (tmp_path / "new.yaml").write_text(f"{{model: {tiny_llama}, train: null, pools: {pools}}}")
    command = [sys.executable, "-c", CHECK, "check", "new.yaml"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
    assert "Kernels of a: kernels of its own." in printed
    assert "Imported: []" in printed


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pools.a.tensor_parallel=2", "pools.a.tensor_parallel: custom needs one rank"),
        ("engine.enable_prefix_caching=true", "the custom profile needs False"),
        ("pools.a.profile=custon", "Did you mean 'custom'"),
        ("pools.b.profile=bf16", "pools: custom and bf16 export weights differently"),
    ],
)
def test_the_planner_applies_its_checks(plan, override, message):
    with pytest.raises(ConfigError, match=message):
        plan(override)


def test_on_known_gpus_it_is_not_taken_for_another(plan):
    assert kernels.choose(plan("device=cuda"), 90).pools[0].kernels == "kernels of its own"


def test_the_engine_gets_its_arguments_and_plugins(plan, monkeypatch):
    from fleet.engine import engine

    planned = plan()
    monkeypatch.setattr(engine, "on_sm100", lambda: True)
    arguments = engine.engine_arguments(planned.pools[0])
    assert (arguments["enable_prefix_caching"], arguments["block_size"]) == (False, 64)
    with patch.dict(os.environ):
        environment.configure(planned, planned.pools[0], "a-0", node_ip="", ray_address="")
        assert os.environ[plugin.MODULES] == "some.module"


def test_the_exporter_uses_its_naming(plan, tiny_llama):
    usual, own = Exporter(tiny_llama), Exporter(tiny_llama, plan().export_profile)
    assert usual.manifest.keys() - own.manifest.keys() == {"model.norm.weight"}


def test_a_worker_reports_its_audit(plan):
    from fleet.engine.worker import WorkerExtension

    worker, model = WorkerExtension(), torch.nn.Linear(2, 2)
    worker.device = torch.device("cpu")
    worker.model_runner = SimpleNamespace(
        device=worker.device, get_model=lambda: model, kv_caches=[], sampler=Mock()
    )
    recording = SimpleNamespace(skipped=[])
    worker.weight_transfer_engine = SimpleNamespace(recording=recording, is_shared_out=None)
    assert worker.fleet_watch("custom", False)["violations"] == [("", "training", "is on")]
    assert worker.fleet_watch("bf16", False)["violations"] == []


def test_two_profiles_cannot_have_one_name():
    with pytest.raises(TypeError, match="already a profile named bf16"):

        class Again(Profile, name="bf16"):
            pass


def test_no_other_code_names_a_quantized_profile():
    """Benchmarks may, in order to measure one."""
    outside = [f for f in Path("fleet").rglob("*.py") if f.parts[1] not in ("profiles", "bench")]
    naming = re.compile(r"""["'](nvfp4|kimi_k3)["']|fleet\.profiles\.(fp8|nvfp4|kimi_k3)""")
    assert outside and [file for file in outside if naming.search(file.read_text())] == []


def test_the_codecs_and_the_audit_import_where_there_is_only_torch():
    script = """
import sys
sys.modules.update(dict.fromkeys(["numba", "omegaconf", "ray", "transformers", "vllm"]))
import fleet.profiles.fp8.codec
import fleet.engine.audit.ledger, fleet.profiles.kimi_k3.mxfp4, fleet.profiles.nvfp4.codec
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
