"""One forward pass over rollouts, in memory that grows with neither the depth nor the vocabulary.

It works on any causal model of transformers, by replacing `forward` methods for a while.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, DynamicLayer, GradientCheckpointingLayer

from fleet import FleetError, Rollout
from fleet.heap import trim_heap
from fleet.models.image_inputs import with_images
from fleet.models.matmul import fast_products
from fleet.recipes.trainer.routing import Replay, routing_of
from fleet.types import KEPT_ACTIVATIONS, LOGIT_ROWS

if TYPE_CHECKING:
    from fleet.models.vision import Vision


class Logprobs:
    def __init__(
        self,
        model: Any,
        temperature: float,
        *,
        replay: bool,
        sharded: bool,
        vision: "Vision | None" = None,
    ) -> None:
        self._model, self._temperature, self._replay = model, temperature, replay
        self._decoder, self._layers = _decoder_of(model), decoder_layers(model)
        self._config, self._vision = model.config.get_text_config(), vision
        self._tower = _trained_layers(model) - _trained_layers(self._decoder)
        # Ranks must make the same number of forward passes, and only some might share a prefix.
        plain = all(type(c) is DynamicLayer for c in DynamicCache(config=model.config).layers)
        # Behind a prefix, a vision model may shift positions by the last images that it saw.
        self._shares_prefixes = plain and not (sharded or replay or vision)

    def __call__(self, rollouts: Sequence[Rollout]) -> tuple[Tensor, Tensor]:
        """Each sampled token's logprob, one rollout after another, and the entropy there."""
        rows = [torch.tensor(r.prompt_ids + r.token_ids[:-1]) for r in rollouts]
        inputs = pad_sequence(rows, batch_first=True).to(self._model.device)  # causal: no mask
        whole = partial(self._forward, self._model.forward, rollouts)
        images, arguments = [rollout.images for rollout in rollouts], dict[str, Any]()
        with ExitStack() as stack:
            if self._vision:
                given = with_images(self._model, self._vision, inputs, images)
                inputs, arguments = stack.enter_context(given)
            elif any(images):
                raise FleetError("a rollout has images, and the trainer's model takes none")
            with _replacing(self._model, whole):  # so that FSDP's hooks lie around all of it
                logprobs, entropies = self._model(inputs, **arguments)
        return logprobs, entropies

    def _forward(
        self, forward: Any, rollouts: Sequence[Rollout], inputs: Tensor, **images: Any
    ) -> tuple[Tensor, Tensor]:
        shared = _common_length([r.prompt_ids[:-1] for r in rollouts])
        # Behind a prefix, attention needs an explicit mask, which a short one does not repay.
        shared *= self._shares_prefixes and len(rollouts) > 1 and 4 * shared >= inputs.shape[1]
        tokens = shared + inputs[:, shared:].numel()
        keeps = tokens * len(self._layers) * self._config.hidden_size <= KEPT_ACTIVATIONS
        routing = routing_of(rollouts, inputs) if self._replay else None
        with ExitStack() as stack:
            for index, layer in enumerate(self._layers):
                mode = (
                    nullcontext
                    if routing is None
                    else partial(Replay, self._config, routing, index)
                )
                run = partial(_within, mode, inputs.device, layer.forward)
                stack.enter_context(_replacing(layer, run if keeps else partial(_recomputed, run)))
            for layer in self._tower:  # it sees many patches for each of the decoder's tokens
                run = partial(_within, nullcontext, inputs.device, layer.forward)
                stack.enter_context(_replacing(layer, partial(_recomputed, run)))
            output = self._decode(partial(forward, **images), inputs, shared)

        places = torch.arange(shared, inputs.shape[1])
        starts = torch.tensor([len(r.prompt_ids) - 1 for r in rollouts])[:, None]
        ends = starts + torch.tensor([len(r.token_ids) for r in rollouts])[:, None]
        hidden = output.last_hidden_state[(starts <= places) & (places < ends)]
        sampled = inputs.new_tensor([token for r in rollouts for token in r.token_ids])
        head = partial(self._head, forward, output)
        if len(sampled) <= LOGIT_ROWS:
            return head(hidden, sampled)
        chunks = map(partial(_recomputed, head), *(t.split(LOGIT_ROWS) for t in (hidden, sampled)))
        logprobs, entropies = map(torch.cat, zip(*chunks, strict=True))
        return logprobs, entropies

    def _decode(self, forward: Any, inputs: Tensor, shared: int) -> Any:
        """The decoder's output. The shared prefix is computed once, and gradients flow into it."""
        cache, outputs = None, []
        hook = self._decoder.register_forward_hook(lambda _, __, output: outputs.append(output))
        with hook, fast_products(inputs.device):
            if shared:
                prefix = _Recording(config=self._model.config)
                forward(
                    inputs[:1, :shared], past_key_values=prefix, logits_to_keep=1, use_cache=True
                )
                cache = _Prefix(prefix.recorded, config=self._model.config)
            forward(inputs[:, shared:], past_key_values=cache, logits_to_keep=1, use_cache=False)
        return outputs[-1]

    def _head(
        self, forward: Any, output: Any, hidden: Tensor, ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Through the model's own `forward`, since some scale or cap their logits there."""
        decoded = replace(output, last_hidden_state=hidden[None])
        with _replacing(self._decoder, lambda *_, **__: decoded), fast_products(hidden.device):
            logits = forward(ids[None], use_cache=False).logits[0]
        logprobs = (logits.float() / self._temperature).log_softmax(-1)
        entropies = torch.special.entr(logprobs.detach().exp()).sum(-1)
        return logprobs.gather(1, ids[:, None])[:, 0], entropies


class _Recording(DynamicCache):  # type: ignore[misc]
    """It and `_Prefix` never grow, so that a layer may be computed a second time."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.recorded: dict[int, tuple[Tensor, Tensor]] = {}

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.recorded.setdefault(layer, (keys, values))
        return keys, values


class _Prefix(DynamicCache):  # type: ignore[misc]
    def __init__(self, recorded: dict[int, tuple[Tensor, Tensor]], config: Any) -> None:
        super().__init__(config=config)
        for layer, (keys, values) in recorded.items():
            super().update(keys, values, layer)

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, ...]:
        pairs = (self.layers[layer].keys, keys), (self.layers[layer].values, values)
        return tuple(torch.cat([one.expand(len(new), -1, -1, -1), new], -2) for one, new in pairs)


def decoder_layers(model: Any) -> torch.nn.ModuleList:
    modules = _decoder_of(model).modules()  # and not a vision tower's
    return next(module for module in modules if isinstance(module, torch.nn.ModuleList))


def _trained_layers(module: torch.nn.Module) -> set[torch.nn.Module]:
    layers = (part for part in module.modules() if isinstance(part, GradientCheckpointingLayer))
    return {layer for layer in layers if any(one.requires_grad for one in layer.parameters())}


def _decoder_of(model: Any) -> Any:
    if hasattr(model, "get_base_model"):  # PEFT's wrapper
        model = model.get_base_model()
    return model.model if (decoder := model.get_decoder()) is model else decoder  # as in Llama 4


def _within(
    mode: Callable[[], AbstractContextManager[Any]],
    device: torch.device,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The backward pass calls this again, outside any mode of ours."""
    with fast_products(device), mode():
        return forward(*args, **kwargs)


def _recomputed(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def run(*args: Any) -> Any:
        if not torch.cuda.is_initialized():
            # What each layer keeps splits up the heap, so the next could not reuse what it freed.
            trim_heap()
        return function(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


@contextmanager
def _replacing(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


def _common_length(rows: list[list[int]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))
