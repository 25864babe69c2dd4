import os
import re
import subprocess
import sys

import pytest
import yaml

pytestmark = pytest.mark.engine


def test_the_drill_finds_a_stale_expert_that_no_check_of_a_reload_sees(
    tiny_moe, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    stale = {"worker_cls": "tests.support.stale_worker.StaleExpertWorker"}
    pools = {"sound": {"profile": "nvfp4", "replicas": 3}, "stale": {"engine": stale}}
    config = {"model": str(tiny_moe), "run_dir": str(tmp_path / "run"), "pools": pools}
    (tmp_path / "drill.yaml").write_text(yaml.safe_dump(config))
    result = subprocess.run(
        [sys.executable, "-m", "fleet", "drill", tmp_path / "drill.yaml"],
        capture_output=True,
        text=True,
        timeout=800,
    )
    print(result.stdout, result.stderr)
    rows = [re.split(" {2,}", line.strip())[:3] for line in result.stdout.splitlines()[1:]]
    assert (len(rows), result.returncode) == (18, 1)
    assert [row[:2] for row in rows if row[2] != "pass"] == [
        ["stale", "changed weights, prefill"],
        ["stale", "changed weights, decode"],
    ]
    assert not list(tmp_path.rglob("*.safetensors"))
