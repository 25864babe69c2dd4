"""The CPU codecs beside their references, on one thread: python -m benchmarks.codecs"""

import torch
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant

from fleet.bench.results import compare, paired, timed
from fleet.profiles.kimi_k3 import mxfp4
from fleet.profiles.nvfp4 import codec
from tests.support.compressed import compress


def vllm_reference(weights):
    scales = 2688 / weights.abs().amax((1, 2)).float()
    return [
        ref_nvfp4_quant(expert, scale, 16) for expert, scale in zip(weights, scales, strict=True)
    ]


def measure(name, weights, ours, reference, target):
    def speed(quantize):
        return weights.numel() / timed(lambda: quantize(weights)) / 1e6

    speeds = paired(lambda: {"ours": speed(ours), "reference": speed(reference)}, rounds=5)
    print(compare(name, speeds["ours"], "M values/s", speeds["reference"], at_least=target))


torch.set_num_threads(1)
torch.manual_seed(0)
granite_w13 = (torch.randn(32, 1024, 1024) * 0.02).bfloat16()
measure("NVFP4", granite_w13, codec.quantize, vllm_reference, target=20)
k3_w1 = (torch.randn(3072, 3584) * 0.02).bfloat16()
measure("MXFP4", k3_w1, mxfp4.quantize, compress, target=10)
