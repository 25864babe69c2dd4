"""The model under training: BF16 compute over FP32 master weights."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, DynamicCache, DynamicLayer

from fleet import ConfigError, Rollout
from fleet.config import Train
from fleet.matmul import fast_products
from fleet.train.grpo import Example

MAX_GRAD_NORM = 1.0


class Policy:
    """Steps are far below BF16's resolution, so they add up in the masters."""

    def __init__(self, folder: Path, settings: Train, device: str) -> None:
        self._settings = settings
        self.model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        self.model.to(device).eval()  # no dropout: the rollouts had none
        layers = DynamicCache(config=self.model.config).layers
        self._shares_prefixes = all(type(layer) is DynamicLayer for layer in layers)
        if settings.layers is not None:
            self.model.requires_grad_(False)
            _decoder_layers(self.model)[-settings.layers :].requires_grad_(True)
        self._trained = [p for p in self.model.parameters() if p.requires_grad]
        self._masters = [p.detach().to(torch.float32, copy=True) for p in self._trained]
        self._gradients = [torch.zeros_like(master) for master in self._masters]
        for master, gradient in zip(self._masters, self._gradients, strict=True):
            master.grad = gradient
        self._optimizer = torch.optim.AdamW(
            self._masters, lr=settings.learning_rate, weight_decay=0, fused=True
        )

    def update(self, examples: Sequence[Example], tokens: int) -> dict[str, float]:
        """One optimizer step on this worker's share of a batch of `tokens` tokens in all."""
        totals = torch.zeros(2, device=self.model.device)
        size = self._settings.micro_batch
        for start in range(0, len(examples), size):
            totals += self._accumulate(examples[start : start + size], tokens)
        if dist.is_initialized():
            for tensor in (totals, *self._gradients):
                dist.all_reduce(tensor)
        norm = torch.nn.utils.clip_grad_norm_(self._masters, MAX_GRAD_NORM, error_if_nonfinite=True)
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=False)
        self._round_masters()
        kl, truncated = totals.tolist()
        return {"mismatch_kl": kl, "truncated_fraction": truncated, "grad_norm": norm.item()}

    def state(self) -> dict[str, Any]:
        """What a resumed run needs beyond the original model."""
        return {"masters": self._masters, "moments": self._optimizer.state_dict()["state"]}

    def restore(self, state: dict[str, Any]) -> None:
        if [m.shape for m in state["masters"]] != [m.shape for m in self._masters]:
            raise ConfigError("train.layers: differs from that of the run being resumed")
        torch._foreach_copy_(self._masters, state["masters"])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["moments"]})
        self._round_masters()

    def logprobs(self, rollouts: Sequence[Rollout]) -> torch.Tensor:
        """Of every sampled token at the sampling temperature, one rollout after another."""
        rows = [torch.tensor(r.prompt_ids + r.token_ids[:-1]) for r in rollouts]
        inputs = pad_sequence(rows, batch_first=True).to(self.model.device)  # causal: needs no mask
        starts = torch.tensor([len(r.prompt_ids) - 1 for r in rollouts])[:, None]
        ends = torch.tensor([len(row) for row in rows])[:, None]
        kept = torch.arange(int(starts.min()), inputs.shape[1])
        shared = _common_length([r.prompt_ids[:-1] for r in rollouts]) * self._shares_prefixes
        with fast_products(self.model.device):
            cache = self._prefill(inputs[:1, :shared], len(rows)) if shared else None
            logits = self.model(
                inputs[:, shared:], past_key_values=cache, logits_to_keep=len(kept), use_cache=False
            ).logits
        logits = logits[(starts <= kept) & (kept < ends)].float() / self._settings.temperature
        sampled = torch.tensor([t for r in rollouts for t in r.token_ids], device=logits.device)
        return -torch.nn.functional.cross_entropy(logits, sampled, reduction="none")

    def _prefill(self, prefix: torch.Tensor, copies: int) -> Any:
        """What the rollouts begin with is computed once. Gradients flow back through its cache."""
        cache = self.model(prefix, logits_to_keep=1, use_cache=True).past_key_values
        cache.batch_repeat_interleave(copies)
        return cache

    @torch.no_grad()
    def _round_masters(self) -> None:
        for parameter, master in zip(self._trained, self._masters, strict=True):
            parameter.copy_(master)

    def _accumulate(self, examples: Sequence[Example], tokens: int) -> torch.Tensor:
        logprobs = self.logprobs([example.rollout for example in examples])
        sampled = logprobs.new_tensor([p for e in examples for p in e.rollout.logprobs])
        advantages = logprobs.new_tensor(
            [e.advantage for e in examples for _ in e.rollout.logprobs]
        )
        cap = self._settings.importance_cap
        (surrogate_loss(logprobs, sampled, advantages, cap) / tokens).backward()
        for parameter, gradient in zip(self._trained, self._gradients, strict=True):
            if parameter.grad is not None:
                gradient += parameter.grad
                parameter.grad = None
        log_ratio = logprobs.detach() - sampled
        kl = log_ratio.expm1() - log_ratio  # the k3 estimator of KL(rollout || trainer)
        return torch.stack([kl.sum(), (log_ratio.exp() > cap).sum()]) / tokens


def surrogate_loss(
    logprobs: torch.Tensor, sampled: torch.Tensor, advantages: torch.Tensor, cap: float
) -> torch.Tensor:
    """The policy gradient, with truncated importance sampling against the rollouts' logprobs.

    Each batch makes one update, so GRPO's ratio to the old policy is 1 and its clip never acts.
    """
    weights = (logprobs.detach() - sampled).exp().clamp(max=cap)
    return -(weights * advantages * logprobs).sum()


def _common_length(rows: list[list[int]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))


def _decoder_layers(model: torch.nn.Module) -> torch.nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
