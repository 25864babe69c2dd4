"""The GPUs that can be planned for, and how people name a cluster of them."""

import re
from typing import NamedTuple, Self

from fleet.errors import ConfigError
from fleet.plan.memory import GIB

GPUS_PER_NODE = 8
MAX_GPUS = 65_536


class Gpu(NamedTuple):
    name: str
    sold_as_gb: int
    capability: int
    nbytes: int
    """The total that CUDA reports. It varies a little with the driver, so it is rounded down."""


GPUS = {
    gpu.name: gpu
    for gpu in [
        Gpu("L4", 24, 89, int(22.0 * GIB)),
        Gpu("A100-40GB", 40, 80, int(39.3 * GIB)),
        Gpu("A100-80GB", 80, 80, int(79.1 * GIB)),
        Gpu("H100", 80, 90, int(79.1 * GIB)),
        Gpu("H200", 141, 90, int(139.7 * GIB)),
        Gpu("B200", 180, 100, int(178.3 * GIB)),
        Gpu("B300", 288, 103, int(267.6 * GIB)),
    ]
}

_TIMES = "[x*\N{MULTIPLICATION SIGN}]"
_HARDWARE = re.compile(
    rf"(?:(?:(?P<nodes>\d{{1,9}}) ?{_TIMES} ?)?(?P<each>\d{{1,9}}) ?{_TIMES}? ?)?"
    rf"(?P<gpu>(?!x)[a-z].*?)(?: ?(?:{_TIMES}|:) ?(?P<after>\d{{1,9}}))?"
)
_SAYS_NOTHING = re.compile(r"nvidia|sxm\d?|pcie|hbm\de?|\bgpus?\b")


class Hardware(NamedTuple):
    gpu: Gpu
    nodes: tuple[int, ...]
    """How many GPUs each has."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Such as H100, 8xH100, 2x4xH100, or 16xH100 for two nodes of eight."""
        match = _HARDWARE.fullmatch(" ".join(text.lower().split()))
        if not match or (match["each"] and match["after"]):
            raise ConfigError(f"--hardware: write it as H100, 8xH100 or 2x8xH100, not {text!r}")
        gpu = _find(match["gpu"])
        each, nodes = int(match["each"] or match["after"] or 1), int(match["nodes"] or 1)
        if not 1 <= nodes * each <= MAX_GPUS:
            raise ConfigError(f"--hardware: must be from 1 to {MAX_GPUS:,} GPUs, not {text!r}")
        if match["nodes"]:
            return cls(gpu, (each,) * nodes)
        return cls(gpu, tuple(min(GPUS_PER_NODE, left) for left in range(each, 0, -GPUS_PER_NODE)))

    @property
    def gpus(self) -> int:
        return sum(self.nodes)

    def __str__(self) -> str:
        nodes = f" in {len(self.nodes)} nodes" if len(self.nodes) > 1 else ""
        return f"{self.gpus} x {self.gpu.name}{nodes}"


def _find(text: str) -> Gpu:
    """Also by the name that nvidia-smi gives, such as NVIDIA A100-SXM4-80GB."""
    words = re.sub(r"[\s_-]+", " ", _SAYS_NOTHING.sub(" ", text)).strip()
    if match := re.fullmatch(r"(\w+)(?: (\d+) ?(?:g|gb|gib)?)?", words):
        for gpu in GPUS.values():  # the smaller first, so a bare A100 never promises too much
            model = gpu.name.partition("-")[0].lower()
            if match[1] == model and match[2] in (None, str(gpu.sold_as_gb)):
                return gpu
    raise ConfigError(f"--hardware: the GPU must be one of {', '.join(GPUS)}, not {text.upper()!r}")
