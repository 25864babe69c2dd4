"""Registers our parts with vLLM. They do nothing in an engine that does not ask for them."""

from functools import cache


@cache  # vLLM refuses a second registration
def register() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine(
        "fleet", "fleet.engine.transfer", "StoreTransferEngine"
    )
