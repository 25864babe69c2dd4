import gc
import os
import tempfile

import pytest
from hypothesis import settings

os.environ.pop("RAY_ADDRESS", None)  # tests never join a cluster that they did not start
os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # to plant faults in live workers
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["OMP_WAIT_POLICY"] = "passive"  # an idle thread would spin on a core that others need
os.environ.update(RAY_worker_niceness="0")  # or any other busy process would starve the actors
# Each cluster would start spare workers, and report figures that no test reads.
os.environ.update(RAY_prestart_worker_first_driver="0", RAY_enable_metrics_collection="0")
os.environ.update(RAY_task_events_report_interval_ms="0", REPORTER_UPDATE_INTERVAL_MS="600000")
os.environ["VLLM_LOGGING_LEVEL"] = "INFO"  # or importing TRL would quiet all later engines

# No test may need the hub, or pass only because a model is in this machine's cache.
EMPTY_CACHE = tempfile.TemporaryDirectory(prefix="hub-")
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_"))]:
    del os.environ[name]
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=EMPTY_CACHE.name)

gc.set_threshold(100_000)  # or it would keep scanning all that torch and vLLM have imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before any shuffling
def pytest_collection_modifyitems(items):
    """The slow files go first, so that no worker is left alone with one at the end."""
    slow = {test.path for test in items if test.get_closest_marker("engine")}
    items.sort(key=lambda test: test.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def _fork_server(request):
    """Only where engines may start, since it imports vLLM."""
    marks = [{mark.name for mark in test.iter_markers()} for test in request.session.items]
    if not any("engine" in names and "contract" not in names for names in marks):
        yield
        return
    from tests.support import forkserver

    with forkserver.serving():
        yield


@pytest.fixture(scope="module", autouse=True)
def _small_processes(request):
    """Forks share most of their memory. Ray offers only what the other tests have left free."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name.startswith(("test_live_", "test_client")):
            patch.setattr("fleet.plan.memory.PROCESS", 1 << 27)
        yield


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.models import save, tiny_model

    return save(tiny_model(), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    from tests.support.models import save, tiny_model

    return save(tiny_model("qwen3_moe", moe_intermediate_size=64), tmp_path_factory.mktemp("moe"))


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def events(fleet):
    """Gives the events of one kind that the module's fleet has recorded since the test began."""
    from fleet.runs.records import read_events

    earlier = len(read_events(fleet.run_dir))
    return lambda kind: [e for e in read_events(fleet.run_dir)[earlier:] if e["event"] == kind]


@pytest.fixture(scope="module")
def _process_groups():
    from tests.support.layers import cpu_backend, single_rank

    with cpu_backend(), single_rank():
        yield


@pytest.fixture
def worker(_process_groups):
    """The test's process as a vLLM worker of one rank. Gives its VllmConfig."""
    from tests.support.layers import worker_context

    with worker_context() as config:
        yield config


@pytest.fixture(scope="module")
def weights_root(tmp_path_factory):
    from tests.support.models import save, version

    root = tmp_path_factory.mktemp("weights")
    for number in range(6):
        save(version(number), root / str(number))
    return root
