"""On one GPU, with only torch and Triton: the kernels, and each stage of a publish."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

import torch

from fleet.bench.measure import Result, compare, paired, step, timed
from fleet.bench.rig import HERE, Loader, rig
from fleet.engine.audit.weights import LiveWeights
from fleet.errors import FleetError
from fleet.profiles.nvfp4 import codec
from fleet.sync.checksum import checksums
from fleet.sync.export import Part
from fleet.sync.manifest import Entry, Manifest

LAYERS, BUCKET_MIB = 6, 64  # an eighth of Qwen3-30B-A3B, in the default buckets
EXPERTS = 128
ATTENTION = {"q": (4096, 2048), "k": (512, 2048), "v": (512, 2048), "o": (2048, 4096)}
EXPERT = {"gate": (768, 2048), "up": (768, 2048), "down": (2048, 768)}


def measure() -> Iterator[Result]:
    if not torch.cuda.is_available():
        raise FleetError("it needs an NVIDIA GPU")
    torch.manual_seed(0)
    yield from kernels()
    yield from publish()


def kernels() -> Iterator[Result]:
    """On one layer's gate and up projections of Qwen3-30B-A3B. The checksum reads ten."""
    weights = torch.randn(10, EXPERTS, 1536, 2048, dtype=torch.bfloat16, device="cuda")
    words, layer, out = weights.view(torch.int64), weights[0], weights[1]
    encoded = codec.quantize(layer)
    summing = partial(checksums, [words.data_ptr()], words.nbytes, 0, "cuda")
    yield _speed("checksum", words.nbytes, summing, words.sum)
    copy = partial(out.copy_, layer)
    yield _speed("NVFP4 quantizing", layer.nbytes, partial(codec.quantize, layer), copy)
    yield _speed("NVFP4 dequantizing", layer.nbytes, partial(codec.dequantize, encoded, out), copy)


def publish(layers: int = LAYERS, bucket_mib: int = BUCKET_MIB) -> Iterator[Result]:
    """Each baseline moves the same bytes once, in one piece."""
    manifest = _manifest(layers)
    trainer = torch.nn.ParameterList(
        torch.randn(entry.shape, dtype=torch.bfloat16, device="cuda") for entry in manifest.values()
    )
    parts = list(map(Part.all_of, manifest, (parameter.data for parameter in trainer)))
    with rig(manifest, "cuda", bucket_mib=bucket_mib) as fleet:
        nbytes = fleet.layout.nbytes
        host = torch.ones(nbytes, dtype=torch.uint8, pin_memory=True)
        device = torch.ones_like(host, device="cuda")
        down, up = partial(host.copy_, device), partial(device.copy_, host)
        first, memory = _with_memory(partial(fleet.send, parts))
        yield _seconds("first send, by CUDA IPC", first, _timed(down), gigabytes=nbytes / 1e9)

        groups = [list(names) for _, names in groupby(manifest, _parameter_of)]
        engine = Loader(fleet.seal()[HERE], fleet.layout, groups, "cuda")
        engine.load(fleet.sums)
        unpinned, pinning = _timed(lambda: engine.load(fleet.sums)), timed(engine.source.pin)
        tensors = {
            (name.split(".")[0], "weight"): t for name, t in engine.model.state_dict().items()
        }
        live = LiveWeights(engine.model, tensors, [])

        def one_round() -> dict[str, float]:
            step(trainer)
            sending, memory = _with_memory(partial(fleet.send, parts))
            figures = {"send": sending, "memory": memory, "seal": timed(fleet.seal)}
            figures["load"] = _timed(lambda: engine.load(fleet.sums))
            if engine.source.wrong:
                raise FleetError("the weights arrived wrong")
            live.commit(tensors)
            figures |= {"check": _timed(lambda: [*live.damage()]), "up": _timed(up)}
            reads = {"read": device.view(torch.int64).sum, "host": host.view(torch.int64).sum}
            return figures | {name: _timed(read) for name, read in reads.items()}

        found = paired(one_round, rounds=5)
    yield _seconds("send a delta", found["send"], found["up"])
    most = max(memory, found["memory"]) / 2**20
    yield compare("the trainer's extra GPU memory", most, "MiB", bucket_mib, at_most=1)
    yield _seconds("patch and check the store", found["seal"], found["host"])
    yield _seconds("load and check", found["load"], found["up"], unpinned=unpinned, pinning=pinning)
    yield _seconds("a live check", found["check"], found["read"])


def _manifest(layers: int) -> Manifest:
    shapes = {f"attention.{name}": shape for name, shape in ATTENTION.items()}
    shapes |= {f"experts.{i}.{name}": EXPERT[name] for name in EXPERT for i in range(EXPERTS)}
    return {
        f"{i}.{name}": Entry("bfloat16", 2, shapes[name]) for i in range(layers) for name in shapes
    }


def _parameter_of(name: str) -> str:
    return re.sub(r"experts\.\d+", "experts", name)


def _timed(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    return timed(work) + timed(torch.cuda.synchronize)


def _with_memory(work: Callable[[], object]) -> tuple[float, int]:
    """Its seconds, and the most that it allocated on the GPU."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return _timed(work), torch.cuda.max_memory_allocated() - before


def _speed(name: str, nbytes: int, *sides: Callable[[], object]) -> Result:
    seconds = paired(lambda: {str(i): _timed(side) for i, side in enumerate(sides)}, rounds=21)
    ours, plain = (nbytes / each / 1e9 for each in seconds.values())
    return Result(f"GPU, {name}", ours, "GB/s", plain, None, None, {})


def _seconds(name: str, ours: float, plain: float, **profile: float) -> Result:
    return Result(f"GPU, {name}", ours, "s", plain, None, None, profile)
