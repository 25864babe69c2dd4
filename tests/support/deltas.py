"""Writes versions as SkyRL's `delta` backend does."""

import json
from itertools import pairwise

import pyarrow as pa
import torch
import xxhash
from safetensors.torch import save_file


def write_deltas(folder, *versions):
    """Each version maps names to tensors. The first is the checkpoint."""
    for number, (old, new) in enumerate(pairwise(versions), 1):
        records, payload = [], {}
        for name in (name for name in new if not torch.equal(old[name], new[name])):
            before, after = (v[name].reshape(-1).view(torch.uint8).numpy() for v in (old, new))
            flips = pa.compress(before ^ after, "zstd", asbytes=True)
            payload[name] = torch.frombuffer(bytearray(flips), dtype=torch.uint8)
            place = {"name": name, "payload_key": name, "payload_file": "0.safetensors"}
            records.append(place | {"checksum": xxhash.xxh3_128_hexdigest(after.tobytes())})
        (delta := folder / f"delta-{number:08d}").mkdir(parents=True, exist_ok=True)
        save_file(payload, delta / "0.safetensors")
        manifest = {"version": number, "base_version": number - 1, "tensors": records}
        (delta / "manifest.json").write_text(json.dumps(manifest))
