"""The model under training, and its updates on a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoConfig
from transformers.core_model_loading import Transpose

from fleet import FleetError
from fleet.models.architecture import model_class
from fleet.recipes.algorithm import Algorithm, Example, Tokens, divergence, learning_rate
from fleet.recipes.trainer.logprobs import Logprobs, decoder_layers
from fleet.recipes.trainer.optimizer import Optimizer, local

if TYPE_CHECKING:
    from fleet.config import Train
    from fleet.models.vision import Vision

MAX_GRAD_NORM = 1.0
PER_TOKEN = ("mismatch_kl", "truncated_fraction", "clipped_fraction", "entropy", "reference_kl")


def load_model(folder: Path) -> Any:
    """Memory-mapped, but for an MoE's experts, which transformers joins in memory."""
    whole = model_class(AutoConfig.from_pretrained(folder))
    model = whole.from_pretrained(folder, dtype=torch.bfloat16)
    # transformers transposes some experts as it loads them, and would not save them as it found
    # them. vLLM reads only that form.
    for conversion in getattr(model, "_weight_conversions", None) or ():
        for operation in getattr(conversion, "operations", ()):
            if isinstance(operation, Transpose):
                operation.check_dims = False
    return model.eval()  # no dropout: the rollouts had none


@dataclass
class Pass:
    """One rank's examples in one forward pass."""

    examples: Sequence[Example]
    weights: Sequence[float]
    """Empty if the rank has no share, and runs another's example only to keep in step."""
    old: Tensor | None = None
    reference: Tensor | None = None

    @cached_property
    def wrote(self) -> list[bool]:
        """For each token, one rollout after another, whether the model wrote it."""
        return [i not in e.given for e in self.examples for i in range(len(e.rollout.token_ids))]

    def written(self, values: Callable[[Example], Iterable[float]]) -> list[float]:
        """Of each example's values, one for each token, those at the tokens that it wrote."""
        pairs = zip(chain(*map(values, self.examples)), self.wrote, strict=True)
        return [value for value, wrote in pairs if wrote]


class Policy:
    """It computes in BF16. In a process group, FSDP2 shards it."""

    def __init__(
        self,
        model: Any,
        settings: "Train",
        device: str,
        *,
        offload: bool = False,
        vision: "Vision | None" = None,
    ):
        self.model, self._settings, self._device = model, settings, torch.device(device)
        self._algorithm = Algorithm.of(settings)
        sharded = dist.is_initialized() and dist.get_world_size() > 1
        self._rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if sharded else (0, 1)
        self.has_adapter = hasattr(model, "peft_config")
        if settings.layers is not None and not self.has_adapter:
            model.requires_grad_(False)
            decoder_layers(model)[-settings.layers :].requires_grad_(True)
        if sharded:
            mesh = init_device_mesh(device, (self._ranks,))
            precision = MixedPrecisionPolicy(reduce_dtype=torch.float32)
            for part in (*decoder_layers(model), model):
                fully_shard(part, mesh=mesh, mp_policy=precision)
            # A rank whose pass has no image must still add to the gradients of the vision tower.
            model.set_reduce_scatter_unused_params(True, recurse=False)
        else:
            model.to(device)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._trained, self.optimizer = [*trained.values()], Optimizer(trained, offload=offload)
        kept = self._trained if settings.kl_weight else []  # at first, an adapter adds nothing
        self._reference = [local(parameter).to("cpu", copy=True) for parameter in kept]
        self.logprobs = Logprobs(
            model,
            settings.temperature,
            replay=settings.replay_routing,
            sharded=sharded,
            vision=vision,
        )

    def update(self, examples: Sequence[Example], step: int) -> dict[str, float]:
        """Every rank is given the whole batch, and takes its share of each update."""
        if not examples:
            return {}
        count = min(self._settings.updates, len(examples))
        cuts = pairwise(len(examples) * index // count for index in range(count + 1))
        updates = [[*self._passes(examples[start:end])] for start, end in cuts]
        self._score_beforehand(updates)
        rate = learning_rate(self._settings, step)
        totals = torch.zeros(len(PER_TOKEN), device=self._device)
        norms = [self._step(passes, rate, totals) for passes in updates]
        means = self._summed(totals) / sum(example.written for example in examples)
        metrics = dict(zip(PER_TOKEN, means.tolist(), strict=True))
        if not self._reference:
            del metrics["reference_kl"]
        return metrics | {"grad_norm": fmean(norms), "learning_rate": rate}

    def save(self, checkpoint: Path, steps: int) -> None:
        """The optimizer, and the model or else its adapter alone. Every rank must call it."""
        self.optimizer.save(checkpoint, steps)
        weights = self._whole_adapter() if self.has_adapter else self._whole_weights()
        if not self._rank:
            # Left to decide, PEFT would ask the hub whether the vocabulary has grown.
            options = {"save_embedding_layers": False} if self.has_adapter else {}
            self.model.save_pretrained(checkpoint, state_dict=weights, **options)

    def restore(self, checkpoint: Path) -> int:
        """Returns the number of steps that it has had."""
        steps = self.optimizer.restore(checkpoint)
        self._load(self.optimizer.masters)
        return steps

    def _whole_weights(self) -> dict[str, Tensor]:
        """On rank 0, in host memory."""
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(self.model, options=options) if self._ranks > 1 else None
        return dict(self.model.state_dict() if weights is None else weights)

    def _whole_adapter(self) -> dict[str, Tensor]:
        return {
            name: (one.full_tensor() if isinstance(one, DTensor) else one).detach().cpu()
            for name, one in self.model.named_parameters()
            if one.requires_grad
        }

    def _passes(self, examples: Sequence[Example]) -> Iterator[Pass]:
        weights = self._algorithm.weights(examples, self._settings.max_tokens)
        for together in _packed(examples, self._settings, self._ranks):
            each = -(-len(together) // self._ranks)
            own = together[self._rank * each :][:each]  # neighbours may share their images
            yield Pass([examples[i] for i in own or together[-1:]], [weights[i] for i in own])

    @torch.no_grad()
    def _score_beforehand(self, updates: list[list[Pass]]) -> None:
        """The first update needs no old logprobs: they are its own."""
        for one in (one for passes in updates[1:] for one in passes):
            one.old, _ = self._written(one)
        if self._reference:  # it takes the policy's place, so the device needs no room for it
            self._load(self._reference)
            for one in (one for passes in updates for one in passes):
                one.reference, _ = self._written(one)
            self._load(self.optimizer.masters)

    def _step(self, passes: list[Pass], rate: float, totals: Tensor) -> float:
        """One optimizer step. Returns the gradient's norm, and adds to the sums of PER_TOKEN."""
        gradients = [torch.zeros_like(local(p), dtype=torch.float32) for p in self._trained]
        for one in passes:
            totals += self._backward(one)
            for parameter, gradient in zip(self._trained, gradients, strict=True):
                if parameter.grad is not None:
                    gradient += local(parameter.grad)
                    parameter.grad = None
        norm = self._summed(torch.nn.utils.get_total_norm(gradients) ** 2).sqrt()
        if not norm.isfinite():
            raise FleetError("the trainer's gradient is not finite")
        torch._foreach_mul_(gradients, (MAX_GRAD_NORM / (norm + 1e-6)).clamp(max=1))
        self.optimizer.step(gradients, rate)
        self._load(self.optimizer.masters)
        return norm.item()

    def _backward(self, one: Pass) -> Tensor:
        logprobs, entropies = self._written(one)
        sampled = logprobs.new_tensor(one.written(lambda example: example.rollout.logprobs))
        advantages = logprobs.new_tensor(one.written(_advantages))
        counts = torch.tensor([example.written for example in one.examples], device=self._device)
        of = torch.repeat_interleave(counts)  # each token's example
        old = logprobs.detach() if one.old is None else one.old
        tokens = Tokens(logprobs, old, sampled, advantages, of)

        cap = self._settings.importance_cap
        losses, is_clipped = self._algorithm.losses(tokens, cap)
        drift = (
            torch.zeros_like(old) if one.reference is None else divergence(logprobs, one.reference)
        )
        weights = logprobs.new_tensor(one.weights or [0.0])[of]
        loss = ((losses + self._settings.kl_weight * drift) * weights).sum()
        (loss * self._ranks).backward()  # FSDP averages over the ranks, where we want a sum

        gaps = divergence(tokens.sampled, old), (old - tokens.sampled).exp() > cap
        figures = torch.stack([*gaps, is_clipped, entropies, drift]).detach()
        return figures.sum(1) * bool(one.weights)

    def _written(self, one: Pass) -> tuple[Tensor, Tensor]:
        """The logprobs and entropies at the tokens that the model wrote."""
        logprobs, entropies = self.logprobs([example.rollout for example in one.examples])
        mask = torch.tensor(one.wrote, device=self._device)
        return logprobs[mask], entropies[mask]

    def _load(self, shards: Sequence[Tensor]) -> None:
        if self._ranks > 1:  # after a pass without a backward, FSDP keeps the embeddings gathered
            self.model.reshard()
        for parameter, shard in zip(self._trained, shards, strict=True):
            local(parameter).copy_(shard)

    def _summed(self, tensor: Tensor) -> Tensor:
        if self._ranks > 1:
            dist.all_reduce(tensor)
        return tensor


def _packed(examples: Sequence[Example], settings: "Train", ranks: int) -> Iterator[list[int]]:
    """The indices of each pass, for all ranks together. It is padded to its longest."""
    lengths, order = [*map(_length, examples)], [*range(len(examples))]
    if not settings.micro_batch:  # with which a group stays together, and shares its prompt
        order.sort(key=lengths.__getitem__, reverse=True)
        by_images = defaultdict(list)  # a pass runs the vision tower once for each of its images
        for index in order:
            by_images[examples[index].rollout.images].append(index)
        order = [*chain(*by_images.values())]
    together: list[int] = []
    longest = 0
    for index in order:
        rows, longest = len(together) // ranks + 1, max(longest, lengths[index])
        if rows > max(1, min(settings.micro_batch or rows, settings.pass_tokens // longest)):
            yield together
            together, longest = [], lengths[index]
        together.append(index)
    yield together


def _advantages(example: Example) -> list[float]:
    own = example.token_advantages or [0.0] * len(example.rollout.token_ids)
    return [example.advantage + advantage for advantage in own]


def _length(example: Example) -> int:
    return len(example.rollout.prompt_ids) + len(example.rollout.token_ids)
