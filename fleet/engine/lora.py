"""A worker's LoRA adapter, through vLLM's own LoRA layers. An engine holds one at most."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_supported_lora_modules, parse_fine_tuned_lora_name
from vllm.model_executor.models import supports_lora
from vllm.model_executor.utils import get_packed_modules_mapping

from fleet.engine import private
from fleet.sync.adapter import RANKS, factor_names, module_of

# A worker that lacked the adapter would look for it at this path, and fail rather than go without.
REQUEST = LoRARequest("fleet", 1, "/dev/null")


def engine_arguments(rank: int) -> dict[str, Any]:
    """For an engine with room for an adapter of this rank."""
    room = min(r for r in RANKS if r >= rank)
    return {"enable_lora": True, "max_lora_rank": room, **private.LORA_ON_EMBEDDINGS}


def adaptable(model: torch.nn.Module) -> list[str]:
    """The last part of each such module's name, as a trainer has it."""
    if not supports_lora(model):
        return []
    packed = get_packed_modules_mapping(model)
    with unwrapped(model):
        names = set(get_supported_lora_modules(model))
    names |= set(chain.from_iterable(packed.get(name, ()) for name in names))
    # vLLM would take adapters on these, and apply them wrongly.
    if any(hasattr(part, "permute_qk_weight_for_rotary") for part in model.modules()):
        names -= {"q_proj", "k_proj", "qkv_proj"}  # it reorders their rows, and not an adapter's
    if not private.ADAPTS_KV_B_PROJ:
        names -= {"kv_b_proj"}
    return sorted(names - {"experts"})


@contextmanager
def unwrapped(model: torch.nn.Module) -> Iterator[None]:
    """LoRA's wrappers rename parameters, which some models' loaders then cannot find."""
    wrappers = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, BaseLayerWithLoRA)
    ]
    for parent, name, wrapper in wrappers:
        setattr(parent, name, wrapper.base_layer)
    try:
        yield
    finally:
        for parent, name, wrapper in wrappers:
            setattr(parent, name, wrapper)


def remove_adapter(model: Any) -> None:
    """vLLM leaves its values in place, and on a CPU goes on adding them to the output head."""
    if getattr(model, "lora_manager", None):
        model.lora_manager.remove_all_adapters()
        for layer in model.lora_manager.modules.values():
            for slot in range(model.lora_manager.lora_slots):
                layer.reset_lora(slot)


def install_adapter(model: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """vLLM would pass over a module that it does not have. Left unread, the ledger reports it."""
    factors, manager, weights = dict(tensors), model.lora_manager, {}
    served = {*manager.modules, *chain.from_iterable(manager.packed_modules.values())}
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    mapper = mapper and mapper.get_rename_mapper()
    for module in dict.fromkeys(map(module_of, factors)):
        name, _ = parse_fine_tuned_lora_name(f"{module}.lora_A.weight", mapper)
        a, b = map(factors.get, factor_names(module))
        if name in served and a is not None and b is not None:
            weights[name] = LoRALayerWeights(name, len(a), len(a), a, b, scaling=1)
    rank = manager.lora_config.max_lora_rank
    if not weights:  # vLLM takes no empty adapter, and requests will ask for one
        adapter = manager.create_dummy_lora(REQUEST.lora_int_id, rank, model.embedding_modules)
    else:
        adapter = LoRAModel(REQUEST.lora_int_id, rank, weights)
    manager.add_adapter(adapter)
    manager.activate_adapter(adapter.id)
