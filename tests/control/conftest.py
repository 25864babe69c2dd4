import pytest

from tests.support.scripted import Rig


@pytest.fixture
async def rig(tmp_path):
    rig = Rig(tmp_path, "timeouts.reload=0.2", "timeouts.rollout=0.2")
    await rig.coordinator.start()
    return rig
