"""Registers our parts with vLLM. They do nothing in an engine that does not ask for them."""

from functools import cache


@cache  # vLLM refuses a second registration
def register() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.layers.quantization import register_quantization_config

    from fleet.engine.moe import Nvfp4Config
    from fleet.miniature import plugin as miniature
    from fleet.profiles import PORTABLE_NVFP4

    WeightTransferEngineFactory.register_engine(
        "fleet", "fleet.engine.transfer", "StoreTransferEngine"
    )
    register_quantization_config(PORTABLE_NVFP4)(Nvfp4Config)
    miniature.register()
