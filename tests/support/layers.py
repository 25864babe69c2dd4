"""Real vLLM layers in the test's own process, loaded and reloaded as a worker does it."""

import os
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import torch
from vllm import distributed
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.experts.trtllm_nvfp4_moe import (
    TrtLlmNvFp4ExpertsMonolithic,
)
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization.online import nvfp4 as upstream
from vllm.model_executor.layers.quantization.utils import flashinfer_fp4_moe
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype

from fleet.engine import private
from fleet.plan import installed
from fleet.profiles.nvfp4 import codec
from fleet.profiles.nvfp4.moe import Nvfp4Config

CPU = torch.device("cpu")
EXPERTS, HIDDEN, WIDTH = 4, 512, 64


@contextmanager
def cpu_backend():
    """The makers' wheel has no CPU kernels. It needs only these in order to load a model."""
    if installed.vllm_version().endswith("+cpu"):
        yield
        return
    check = patch("vllm.triton_utils.HAS_TRITON", True)(CpuPlatform.check_and_update_config)
    with (
        patch.object(CpuPlatform, "check_and_update_config", staticmethod(check)),
        patch.object(cpu_moe, "cpu_prepack_moe_weight", lambda weights, isa: weights.flip(-1)),
        patch("torch.cpu._is_avx512_bf16_supported", lambda: False),  # or it packs convolutions
    ):
        yield


@contextmanager
def single_rank():
    with tempfile.TemporaryDirectory() as folder:
        with worker_context(), patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        try:
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


@contextmanager
def worker_context(config=None):
    config = config or VllmConfig(device_config=DeviceConfig("cpu"))
    with set_current_vllm_config(config), torch.no_grad():
        yield config


class MoEBlock(torch.nn.Module):
    def __init__(self, method, config=Nvfp4Config):
        """`method` makes the layer's quant method from its MoE config."""
        super().__init__()

        class Config(config):
            def get_quant_method(self, layer, prefix):
                return method(moe=layer.moe_config) if isinstance(layer, RoutedExperts) else None

        with set_default_torch_dtype(torch.bfloat16):
            self.experts = FusedMoEFactory(
                EXPERTS, 2, HIDDEN, WIDTH, quant_config=Config(), prefix="experts"
            )
        record_metadata_for_reloading(self)

    @property
    def layer(self):
        return self.experts.routed_experts

    @property
    def method(self):
        return self.layer.quant_method

    def cold_start(self, seed=0):
        self._load(seed)
        self.method.process_weights_after_loading(self.layer)

    def reload(self, seed):
        private.start_reload(self)
        self._load(seed)
        private.finish_reload(self, None, CPU)

    def _load(self, seed):
        generator = torch.Generator().manual_seed(seed)
        for expert in range(EXPERTS):
            for shard, name in ("w1", "w13_weight"), ("w3", "w13_weight"), ("w2", "w2_weight"):
                shape = (HIDDEN, WIDTH) if shard == "w2" else (WIDTH, HIDDEN)
                weights = (torch.randn(shape, generator=generator) * (1 + seed)).bfloat16()
                parameter = getattr(self.layer, name)
                parameter.weight_loader(parameter, weights, name, shard, expert)


@contextmanager
def blackwell():
    """Replace only the calls of upstream's online NVFP4 that need an SM100 GPU."""

    def scaled_fp4_quant(weights, scale, is_sf_swizzled_layout):
        encoded = codec.quantize(weights[None])
        return encoded.packed[0], encoded.block_scales[0]

    def shuffle(w13, w2, w13_scale, w2_scale, **_):
        return w13, w13_scale, w2, w2_scale

    selection = NvFp4MoeBackend.FLASHINFER_TRTLLM, TrtLlmNvFp4ExpertsMonolithic
    with (
        patch.object(upstream.current_platform, "is_device_capability_family", lambda *_: True),
        patch.object(upstream, "select_nvfp4_moe_backend", lambda **_: selection),
        patch.object(upstream, "scaled_fp4_quant", scaled_fp4_quant),
        patch.object(flashinfer_fp4_moe, "prepare_static_weights_for_trtllm_fp4_moe", shuffle),
        patch.object(torch.accelerator, "current_device_index", lambda: "cpu"),
        patch.object(torch.accelerator, "current_accelerator", lambda *_: CPU),
    ):
        yield
