"""compressed-tensors as the MXFP4 oracle."""

from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams

SCHEME = preset_name_to_scheme("MXFP4A16", ["Linear"])


def compress(weights):
    blocks = weights.unflatten(-1, (-1, 32))
    scale, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), SCHEME.weights)
    return MXFP4PackedCompressor.compress({"weight": weights, "weight_scale": scale}, SCHEME)


def decompress(compressed):
    return MXFP4PackedCompressor.decompress(compressed, SCHEME)["weight"]
