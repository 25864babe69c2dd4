import pytest
import torch
from safetensors.torch import save_file

from fleet import PublishRejected
from fleet.sync.delta_checkpoint import DeltaCheckpoint
from tests.support.deltas import write_deltas


def version(number):
    torch.manual_seed(number)
    changed = {"odd": torch.randn(3).bfloat16(), "wide": torch.randn(5, 2), "one": torch.randn(())}
    return changed | {"kept": torch.ones(4), "once": torch.full([2], float(number > 0))}


@pytest.fixture
def checkpoint(tmp_path):
    save_file(version(0), tmp_path / "model.safetensors")
    write_deltas(tmp_path / "sync", *map(version, range(4)))
    return DeltaCheckpoint(tmp_path, lambda path: path)


def test_any_version_is_reached_from_any_other(checkpoint, tmp_path):
    for number in 1, 3, 3, 2, 0:
        checkpoint.advance(tmp_path / "sync", number)
        torch.testing.assert_close(checkpoint.tensors, version(number), rtol=0, atol=0)
    checkpoint.advance(tmp_path / "sync", 1)
    write_deltas(tmp_path / "other", version(0), version(7))
    checkpoint.advance(tmp_path / "other", 1)
    torch.testing.assert_close(checkpoint.tensors, version(7), rtol=0, atol=0)


def test_a_delta_of_other_weights_is_refused_and_spoils_nothing(checkpoint, tmp_path):
    write_deltas(tmp_path / "sync", version(9), version(1))
    with pytest.raises(PublishRejected, match=r"delta 1: .* does not come out as the trainer's"):
        checkpoint.advance(tmp_path / "sync", 2)
    write_deltas(tmp_path / "sync", version(0), version(1))
    checkpoint.advance(tmp_path / "sync", 2)
    torch.testing.assert_close(checkpoint.tensors, version(2), rtol=0, atol=0)


def test_deltas_that_skip_the_experts_or_everything_are_refused(tmp_path):
    versions = [version(number) | {"mlp.experts.0.up": torch.ones(2)} for number in range(2)]
    save_file(versions[0], tmp_path / "model.safetensors")
    write_deltas(tmp_path / "sync", *versions)
    DeltaCheckpoint(tmp_path, lambda path: path, ["*.experts.*"]).advance(tmp_path / "sync", 1)
    with pytest.raises(PublishRejected, match="other weights, but no expert"):
        (checkpoint := DeltaCheckpoint(tmp_path, lambda path: path)).advance(tmp_path / "sync", 1)
    write_deltas(tmp_path / "empty", *versions[:1] * 9)
    checkpoint.advance(tmp_path / "empty", 7)
    with pytest.raises(PublishRejected, match="8 deltas have changed no weight"):
        checkpoint.advance(tmp_path / "empty", 8)


@pytest.mark.parametrize("file", ["manifest.json", "0.safetensors"])
def test_a_file_that_is_cut_short_is_refused(checkpoint, tmp_path, file):
    (path := tmp_path / "sync/delta-00000002" / file).write_bytes(path.read_bytes()[:-9])
    with pytest.raises(PublishRejected, match="cannot apply delta 2"):
        checkpoint.advance(tmp_path / "sync", 3)
