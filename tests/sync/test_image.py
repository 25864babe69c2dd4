import os

import psutil

from fleet.sync.image import MappedImage
from fleet.sync.layout import Layout
from fleet.sync.manifest import Entry


def test_an_image_larger_than_memory_can_be_read(tmp_path):
    (image := tmp_path / "sparse").write_bytes(b"\1\2")
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    layout = Layout.of({"w": Entry("uint8", 1, (2,)), "rest": Entry("uint8", 1, (size,))})
    os.truncate(image, layout.nbytes)
    mapped = MappedImage(image, layout)
    image.unlink()
    assert mapped.tensor("w").tolist() == [1, 2]
