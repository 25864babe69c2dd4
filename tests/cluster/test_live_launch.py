"""The end of a fleet that has a private cluster to itself."""

import pytest
import torch

from fleet import Fleet, FleetError, Sampling
from fleet.config import load_config
from fleet.runs.records import read_steps
from tests.support.live import descendants, running

pytestmark = pytest.mark.engine


def test_closing_records_the_last_step_and_ends_every_process(tiny_llama, tmp_path):
    config = {"model": tiny_llama, "run_dir": tmp_path, "pools": {"rollout": {}}}
    with Fleet.start(config) as fleet:  # which closes it a second time
        fleet.generate(["Hello"], Sampling(n=3, max_tokens=2), tag="eval")
        fleet.log({"accuracy": torch.tensor(0.5)})
        processes = [
            p for p in running(descendants()) if "resource_tracker" not in " ".join(p.cmdline())
        ]
        fleet.close()
    last = read_steps(fleet.run_dir)[-1]
    assert (last["rollouts"], last["tags"]["eval"]["rollouts"]) == (0, 3)
    assert last["metrics"] == {"accuracy": 0.5}
    assert load_config(fleet.run_dir / "config.yaml").run_dir == str(fleet.run_dir)
    assert "vLLM" in (fleet.run_dir / "logs" / "rollout-0.log").read_text()
    assert running(processes) == []
    with pytest.raises(FleetError, match="closed"):
        fleet.status()
