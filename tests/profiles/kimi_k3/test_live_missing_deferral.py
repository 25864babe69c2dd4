"""Eight real workers whose fast path is silently off."""

import pytest

from fleet import Fleet, FleetError, Sampling

pytestmark = pytest.mark.engine


def start(run_dir, *overrides):
    worker = "engine.worker_cls=tests.support.undecided_worker.AsksTheKernelWorker"
    overrides = [f"run_dir={run_dir}", worker, *overrides]
    return Fleet.start("configs/kimi_k3_tp8_cpu.yaml", overrides=overrides)


def test_it_stops_the_start_up(tmp_path):
    with pytest.raises(FleetError, match=r"rank 0, .*use_deferred_moe_finalize is off, although"):
        start(tmp_path).close()


@pytest.mark.long
def test_a_pool_that_waives_it_serves_and_says_so(tmp_path):
    with start(tmp_path, "pools.rollout.waive_deferral=true") as fleet:
        assert fleet.generate([[5, 6]], Sampling(max_tokens=2)).rollouts[0].error is None
        deferral = fleet.status().replicas[0].kernel.deferral
    assert (deferral.on, deferral.reason[:20]) == (False, "it is off, although ")
