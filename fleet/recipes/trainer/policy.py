"""The model under training: BF16 compute over FP32 master weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, DynamicCache, DynamicLayer

from fleet import ConfigError, FleetError, Rollout
from fleet.models.matmul import fast_products
from fleet.recipes.algorithm import Example, surrogate_loss
from fleet.types import TOKENS_PER_PASS

if TYPE_CHECKING:
    from fleet.config import Train

MAX_GRAD_NORM = 1.0


def load_model(folder: Path) -> Any:
    """Memory-mapped, but for an MoE's experts, which transformers joins in memory."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model.eval()  # no dropout: the rollouts had none


class Policy:
    """Optimizer steps are far below BF16's resolution, so they add up in FP32 master weights.

    In a process group, FSDP2 shards the model, and each rank keeps the masters of its shards.
    With `offload`, the masters and Adam's moments lie in host memory between their steps.
    """

    def __init__(self, model: Any, settings: "Train", device: str, *, offload: bool = False):
        self.model, self._settings, self._device = model, settings, torch.device(device)
        self._offload = offload
        sharded = dist.is_initialized() and dist.get_world_size() > 1
        self._rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if sharded else (0, 1)
        # Ranks must make the same number of forward passes, and only some might share a prefix.
        caches = DynamicCache(config=model.config).layers
        self._shares_prefixes = not sharded and all(type(c) is DynamicLayer for c in caches)
        if settings.layers is not None:
            model.requires_grad_(False)
            _decoder_layers(model)[-settings.layers :].requires_grad_(True)
        if sharded:
            mesh = init_device_mesh(device, (self._ranks,))
            precision = MixedPrecisionPolicy(reduce_dtype=torch.float32)
            for part in (*_decoder_layers(model), model):
                fully_shard(part, mesh=mesh, mp_policy=precision)
        else:
            model.to(device)
        self._trained = [p for p in model.parameters() if p.requires_grad]
        home = "cpu" if offload else device
        self._masters = [_local(p).to(home, torch.float32, copy=True) for p in self._trained]
        self._optimizer = torch.optim.AdamW(
            self._masters, lr=settings.learning_rate, weight_decay=0, fused=True
        )

    def update(self, examples: Sequence[Example]) -> dict[str, float]:
        """One optimizer step. Every rank is given the whole batch, and takes its share."""
        gradients = [torch.zeros_like(master, device=self._device) for master in self._masters]
        tokens = sum(len(e.rollout.token_ids) - len(e.given) for e in examples)
        totals = torch.zeros(3, device=self._device)
        for together in self._passes(examples):
            share = together[self._rank :: self._ranks]
            totals[:2] += self._accumulate(gradients, share or together[:1], bool(share) / tokens)
        totals[2] = torch.nn.utils.get_total_norm(gradients) ** 2
        if self._ranks > 1:
            dist.all_reduce(totals)
        if not (norm := totals[2].sqrt()).isfinite():
            raise FleetError("the trainer's gradient is not finite")
        torch._foreach_mul_(gradients, (MAX_GRAD_NORM / (norm + 1e-6)).clamp(max=1))
        self._step(gradients)
        kl, truncated, _ = totals.tolist()
        return {"mismatch_kl": kl, "truncated_fraction": truncated, "grad_norm": norm.item()}

    def _step(self, gradients: list[torch.Tensor]) -> None:
        """One tensor at a time, so that offloaded state needs hardly any room on the device."""
        for parameter, master in zip(self._trained[::-1], self._masters[::-1], strict=True):
            with self._on_device(master) if self._offload else nullcontext():
                master.grad = gradients.pop()
                self._optimizer.step()
                master.grad = None
                _local(parameter).copy_(master)

    @contextmanager
    def _on_device(self, master: torch.Tensor) -> Iterator[None]:
        """With its moments, which the first step makes."""
        moments = self._optimizer.state[master].values()
        on_host = {id(tensor): tensor.data for tensor in (master, *moments)}
        for tensor in master, *moments:
            tensor.data = tensor.data.to(self._device, copy=True)
        yield
        for tensor in master, *moments:
            host = on_host.get(id(tensor))
            tensor.data = tensor.data.cpu() if host is None else host.copy_(tensor)

    def whole_weights(self) -> dict[str, torch.Tensor]:
        """On rank 0, in host memory. Every rank must call it."""
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(self.model, options=options) if self._ranks > 1 else None
        return dict(self.model.state_dict() if weights is None else weights)

    def state(self) -> dict[str, Any]:
        """What this rank of a resumed run needs beyond the original model."""
        return {"masters": self._masters, "moments": self._optimizer.state_dict()["state"]}

    def restore(self, state: dict[str, Any]) -> None:
        if [m.shape for m in state["masters"]] != [m.shape for m in self._masters]:
            raise ConfigError("train.layers: differs from that of the run being resumed")
        torch._foreach_copy_(self._masters, state["masters"])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["moments"]})
        for parameter, master in zip(self._trained, self._masters, strict=True):
            _local(parameter).copy_(master)

    def logprobs(self, rollouts: Sequence[Rollout]) -> torch.Tensor:
        """Each sampled token's logprob at the sampling temperature, one rollout after another."""
        rows = [torch.tensor(r.prompt_ids + r.token_ids[:-1]) for r in rollouts]
        inputs = pad_sequence(rows, batch_first=True).to(self._device)  # causal: needs no mask
        starts = torch.tensor([len(r.prompt_ids) - 1 for r in rollouts])[:, None]
        ends = torch.tensor([len(row) for row in rows])[:, None]
        kept = torch.arange(int(starts.min()), inputs.shape[1])
        shared = _common_length([r.prompt_ids[:-1] for r in rollouts]) * self._shares_prefixes
        with fast_products(self._device):
            cache = self._prefill(inputs[:1, :shared], len(rows)) if shared else None
            logits = self.model(
                inputs[:, shared:], past_key_values=cache, logits_to_keep=len(kept), use_cache=False
            ).logits
        logits = logits[(starts <= kept) & (kept < ends)].float() / self._settings.temperature
        sampled = torch.tensor([t for r in rollouts for t in r.token_ids], device=logits.device)
        return -torch.nn.functional.cross_entropy(logits, sampled, reduction="none")

    def _passes(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """The examples of each forward pass, which the ranks divide between them."""
        fixed, start = self._settings.micro_batch, 0
        if not fixed:  # a pass is padded to its longest
            examples = sorted(examples, key=_length, reverse=True)
        while start < len(examples):
            size = fixed or max(1, TOKENS_PER_PASS // _length(examples[start]))
            yield examples[start : (start := start + size * self._ranks)]

    def _prefill(self, prefix: torch.Tensor, copies: int) -> Any:
        """Computes the rollouts' shared prefix once. Gradients flow back through its cache."""
        cache = self.model(prefix, logits_to_keep=1, use_cache=True).past_key_values
        cache.batch_repeat_interleave(copies)
        return cache

    def _accumulate(
        self, gradients: list[torch.Tensor], examples: Sequence[Example], weight: float
    ) -> torch.Tensor:
        tokens = [
            (logprob, example.advantage, place not in example.given)
            for example in examples
            for place, logprob in enumerate(example.rollout.logprobs)
        ]
        logprobs = self.logprobs([example.rollout for example in examples])
        sampled, advantages, written = logprobs.new_tensor(tokens).T
        logprobs, sampled, advantages = (t[written > 0] for t in (logprobs, sampled, advantages))
        cap = self._settings.importance_cap
        loss = surrogate_loss(logprobs, sampled, advantages, cap) * weight
        (loss * self._ranks).backward()  # FSDP averages over the ranks, where we want a sum
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            if parameter.grad is not None:
                gradient += _local(parameter.grad)
                parameter.grad = None
        log_ratio = logprobs.detach() - sampled
        kl = log_ratio.expm1() - log_ratio  # the k3 estimator of KL(rollout || trainer)
        return torch.stack([kl.sum(), (log_ratio.exp() > cap).sum()]) * weight


def _length(example: Example) -> int:
    return len(example.rollout.prompt_ids) + len(example.rollout.token_ids)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _common_length(rows: list[list[int]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))


def _decoder_layers(model: torch.nn.Module) -> torch.nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
