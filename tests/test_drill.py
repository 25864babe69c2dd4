import pytest

from fleet.drill import write_changed
from fleet.profiles import PROFILES
from fleet.profiles.kimi_k3 import miniature
from fleet.sync.checkpoint import read_checkpoint
from fleet.sync.export import Exporter
from tests.support.weights import received


@pytest.mark.parametrize("packed", [False, True])
def test_every_tensor_changes_and_can_be_published(tiny_llama, tmp_path, packed):
    original = miniature.cached() if packed else tiny_llama
    write_changed(original, tmp_path)
    exporter = Exporter(original, PROFILES["kimi_k3" if packed else "bf16"])
    before, after = dict(read_checkpoint(original)), received(exporter, tmp_path)
    assert after and [name for name in after if after[name].equal(before[name])] == []
