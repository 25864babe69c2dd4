"""The baselines: a replica's own vLLM engine, driven without the fleet and with no check."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any


async def generate(llm: Any, prompts: list[list[int]], n: int, lengths: Sequence[int]) -> float:
    """Seconds."""
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    async def sample(prompt: list[int], tokens: int, seed: int) -> None:
        final = RequestOutputKind.FINAL_ONLY
        params = SamplingParams(
            max_tokens=tokens, ignore_eos=True, seed=seed, logprobs=0, output_kind=final
        )
        async for _ in llm.generate(tokens_input(prompt), params, secrets.token_hex(8)):
            pass

    began = perf_counter()
    pairs = zip(prompts, lengths, strict=True)
    await asyncio.gather(*(sample(*pair, seed) for pair in pairs for seed in range(n)))
    return perf_counter() - began


async def reload(llm: Any, folder: Path, keep: bool, recycle: bool) -> None:
    """With `keep`, the tensors stay in the worker's memory for the next time.

    With `recycle`, it reuses memory from layer to layer as the fleet's reload does.
    """

    def load(worker: Any) -> None:
        from vllm.config import set_current_vllm_config

        from fleet.engine import private
        from fleet.engine.cpu import repairs
        from fleet.sync.checkpoint import read_checkpoint
        from fleet.sync.manifest import layer_order

        tensors = keep and getattr(worker, "kept_tensors", None)
        tensors = tensors or sorted(read_checkpoint(folder), key=lambda item: layer_order(item[0]))
        if keep:
            worker.kept_tensors = tensors
        with set_current_vllm_config(worker.vllm_config):
            private.start_reload(model := worker.get_model())
            with repairs.recycling(worker.device) if recycle else nullcontext():
                model.load_weights(tensors)
            private.finish_reload(model, worker.model_config, worker.device)

    await llm.pause_generation(mode="abort", clear_cache=True)
    await llm.collective_rpc(load)
    await llm.resume_generation()
