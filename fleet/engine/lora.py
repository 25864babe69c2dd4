"""A worker's LoRA adapter, through vLLM's own LoRA layers. An engine holds one at most."""

from collections.abc import Iterable, Iterator, Sequence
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
from fleet.sync.views import tensors_among

# A worker that lacked the adapter would look for it at this path, and fail rather than go without.
REQUEST = LoRARequest("fleet", 1, "/dev/null")

Factors = Iterable[tuple[str, torch.Tensor]]
Pair = tuple[torch.Tensor, torch.Tensor]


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


def install_adapter(model: Any, tensors: Factors) -> None:
    """vLLM would pass over a module that it does not have. Left unread, the ledger reports it."""
    manager = model.lora_manager
    weights = {
        name: LoRALayerWeights(name, len(a), len(a), a, b, scaling=1)
        for name, (a, b) in _by_module(model, tensors).items()
    }
    rank = manager.lora_config.max_lora_rank
    if not weights:  # vLLM takes no empty adapter, and requests will ask for one
        adapter = manager.create_dummy_lora(REQUEST.lora_int_id, rank, model.embedding_modules)
    else:
        adapter = LoRAModel(REQUEST.lora_int_id, rank, weights)
    manager.add_adapter(adapter)
    manager.activate_adapter(adapter.id)


def stale_layers(model: Any, tensors: Factors) -> list[str]:
    """The LoRA layers that do not hold exactly these factors, or else zeros.

    Only a layer knows how it cuts a factor for its rank. So its slots are poisoned, it is handed
    the factors directly, and that must give the bits that it held.
    """
    if not (manager := getattr(model, "lora_manager", None)):
        return []
    factors, stale = _by_module(model, tensors), []
    ids = manager.lora_index_to_id
    index = ids.index(REQUEST.lora_int_id) if REQUEST.lora_int_id in ids else 0
    for name, layer in manager.modules.items():
        slots = [
            stack[index] for stack in tensors_among([layer.lora_a_stacked, layer.lora_b_stacked])
        ]
        if not (own := _factors_of(name, manager.packed_modules.get(name, ()), factors)):
            stale += [name] * any(slot.any() for slot in slots)
            continue
        held = [slot.clone() for slot in slots]
        for slot in slots:
            slot.fill_(torch.nan)
        layer.set_lora(index, *own)
        is_blank = not any(slot.any() for slot in held) and any(t.any() for t in tensors_among(own))
        if is_blank or ids[index] != REQUEST.lora_int_id or not all(map(torch.equal, held, slots)):
            stale.append(name)
    return stale


def _by_module(model: Any, tensors: Factors) -> dict[str, Pair]:
    """Under vLLM's names, and only those that it has."""
    factors, manager, pairs = dict(tensors), model.lora_manager, {}
    served = {*manager.modules, *chain.from_iterable(manager.packed_modules.values())}
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    mapper = mapper and mapper.get_rename_mapper()
    for module in dict.fromkeys(map(module_of, factors)):
        name, _ = parse_fine_tuned_lora_name(f"{module}.lora_A.weight", mapper)
        a, b = map(factors.get, factor_names(module))
        if name in served and a is not None and b is not None:
            pairs[name] = a, b
    return pairs


def _factors_of(layer: str, members: Sequence[str], pairs: dict[str, Pair]) -> Sequence[Any]:
    """A and B as `set_lora` takes them: lists, for a layer that packs several modules."""
    if pairs.keys().isdisjoint(members):
        return pairs.get(layer, ())
    return [[pairs[name][side] if name in pairs else None for name in members] for side in (0, 1)]
