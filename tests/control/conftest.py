import pytest

from fleet.bench.virtual_time import VirtualLoop
from tests.support.scripted import Rig


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualLoop}


@pytest.fixture
async def start(tmp_path):
    """Starts a rig. `prepare(name, replica)` sees each engine before it starts."""
    rigs = []

    async def start(*overrides, prepare=None, folder="run"):
        rigs.append(rig := Rig(tmp_path / folder, *overrides))
        rig.hardware.prepare = prepare or rig.hardware.prepare
        await rig.coordinator.start()
        return rig

    yield start
    for rig in rigs:
        await rig.close()


@pytest.fixture
async def rig(start):
    return await start()
