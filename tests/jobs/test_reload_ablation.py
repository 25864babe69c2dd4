import re
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.engine, pytest.mark.long]


def test_only_the_side_that_rebuilds_its_kernel_goes_wrong(tiny_moe, tmp_path):
    small = [f"model={tiny_moe}", "pools.rollout.replicas=1", "pools.rollout.tensor_parallel=1"]
    command = [sys.executable, "jobs/reload_ablation.py", "configs/nvfp4_etp4_cpu.yaml", *small]
    result = subprocess.run(
        [*command, "train.steps=2", "--poison", f"--runs={tmp_path}"],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    table = [re.split(" {2,}", line.strip()) for line in result.stdout.splitlines()]
    assert ["Steps completed", "2", "1"] in table
    assert ["Non-finite rollouts, by step", "0/32, 0/32", "0/32, 32/32"] in table
    assert ["The audit fired", "never", "at the reload that ends step 1"] in table
