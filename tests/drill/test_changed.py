import pytest

from fleet.drill.changed import write_changed
from fleet.miniature import checkpoint
from fleet.sync.checkpoint import read_checkpoint
from fleet.sync.export import Exporter
from tests.support.weights import received


@pytest.mark.parametrize("packed", [False, True])
def test_every_tensor_changes_and_can_be_published(tiny_llama, tmp_path, packed):
    original = checkpoint.cached() if packed else tiny_llama
    write_changed(original, tmp_path)
    before, after = dict(read_checkpoint(original)), received(Exporter(original), tmp_path)
    assert after and [name for name in after if after[name].equal(before[name])] == []
