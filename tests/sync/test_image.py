import os

import psutil

from fleet.sync.image import read_image
from fleet.sync.manifest import lay_out


def test_an_image_larger_than_memory_can_be_read(tmp_path):
    (image := tmp_path / "sparse").write_bytes(b"\1\2")
    os.truncate(image, 2 * (psutil.virtual_memory().total + psutil.swap_memory().total))
    tensors = dict(read_image(image, lay_out([("w", "uint8", 1, (2,))])))
    image.unlink()
    assert tensors["w"].tolist() == [1, 2]
