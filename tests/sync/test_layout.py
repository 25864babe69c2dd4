import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet import PublishRejected
from fleet.sync.blocks import Tally
from fleet.sync.export import Part
from fleet.sync.image import MappedImage
from fleet.sync.layout import Layout, joined
from fleet.sync.manifest import Entry, whole, within
from tests.support.weights import checked_blocks

SHAPE = (4, 6, 8)
MANIFEST = {
    "w": Entry("int16", 2, SHAPE),
    "none": Entry("int16", 2, (0, 3)),
    "s": Entry("int16", 2, ()),
}
VALUES = torch.arange(1, 193, dtype=torch.int16).view(SHAPE)
SCALAR = Part.all_of("s", torch.tensor(7, dtype=torch.int16))

boxes = st.tuples(
    *(
        st.sets(st.integers(0, size), min_size=2, max_size=2).map(sorted).map(tuple)
        for size in SHAPE
    )
)


def along(dim, start, stop):
    return tuple((start, stop) if index == dim else side for index, side in enumerate(whole(SHAPE)))


def part(box):
    return Part("w", SHAPE, box, VALUES[within(box, whole(SHAPE))])


def export(layout, parts, size=10_000):
    image, tally = np.zeros(layout.nbytes, np.uint8), Tally(layout, {})
    for spans, data, _ in checked_blocks([*parts, SCALAR], layout, tally, size):
        image[np.concatenate([np.arange(at, at + length) for at, length in spans])] = data
    return image, tally.finish()


@settings(max_examples=60)
@given(st.lists(boxes, max_size=3), st.integers(0, 2), st.integers(1, 3), st.integers(2, 500))
def test_any_shards_give_any_shares_the_same_image_and_sums(
    tmp_path_factory, shares, dim, cut, size
):
    layout = Layout.of(MANIFEST, [[("w", box)] for box in shares])
    image, sums = export(
        layout, [part(along(dim, cut, SHAPE[dim])), part(along(dim, 0, cut))], size
    )
    assert sums.tolist() == export(layout, [part(whole(SHAPE))])[1].tolist()
    image.tofile(path := tmp_path_factory.getbasetemp() / "image")
    mapped = MappedImage(path, layout)
    assert (mapped.tensor("w").equal(VALUES), mapped.tensor("s")) == (True, 7)
    assert mapped.checksums(list(range(len(sums)))).tolist() == sums.tolist()
    for box in shares:
        needed = layout.spans[layout.mask_of([("w", box)]), 1].sum()
        assert needed == part(box).tensor.nbytes


def test_a_rank_finds_its_share_in_one_run_though_it_is_columns_of_many_tensors():
    manifest = {f"w{index}": Entry("int16", 2, SHAPE) for index in range(5)}
    shares = [[(name, along(2, at, at + 4)) for name in reversed(manifest)] for at in (0, 4)]
    layout = Layout.of(manifest, shares)
    for rank, share in enumerate(shares):
        cells = [number for name, box in share for number, _ in layout.cells(name, box)]
        assert joined(layout.spans[cells])[0].tolist() == [[960 * rank, 960]]


@pytest.mark.parametrize("second", [(1, 4), (3, 4)])
def test_every_value_must_have_exactly_one_source(second):
    with pytest.raises(PublishRejected, match="shards of w overlap, or leave a part out"):
        export(Layout.of(MANIFEST), [part(along(0, 0, 2)), part(along(0, *second))])


def test_an_adapter_leaves_the_base_in_place_and_is_known_by_its_shapes():
    base = Layout.of(MANIFEST)
    one, same, other = (base.extended({"a": Entry("int16", 2, (rank, 4))}) for rank in (2, 2, 3))
    assert one.spans.tolist() == [*base.spans.tolist(), [base.nbytes, 16]]
    assert (one.name_of(2), one.id == same.id != other.id) == ("a", True)
