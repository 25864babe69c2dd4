"""Tiny random models, saved as real checkpoints, and transformers as the reference."""

import torch
from transformers import AutoConfig

from fleet.bench.tiny import SIZES, VOCABULARY, save, tiny_model  # noqa: F401
from fleet.models.architecture import model_class
from fleet.models.matmul import fast_products


def load(name, dtype=torch.bfloat16):
    return model_class(AutoConfig.from_pretrained(name)).from_pretrained(name, dtype=dtype)


@torch.no_grad()
def perturbed(model, scale, seed=1):
    """Add noise to every tensor, in proportion to its size."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter += scale * parameter.float().pow(2).mean().sqrt() * torch.randn_like(parameter)
    return model


@torch.no_grad()
def adapted(model, config):
    """With a PEFT adapter that has learned something."""
    from peft import get_peft_model

    model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.normal_(0, 0.05) if "lora_" in name else parameter.mul_(1.5)
    return model


@torch.no_grad()
def nudged(model):
    """As an optimizer step leaves it: one value in 50 moves by a unit in the last place."""
    for parameter in model.parameters():
        parameter.view(torch.int16).add_(torch.rand(parameter.shape) < 0.02)
    return model


@torch.no_grad()
def logprobs_of(model, sequence, temperature=1.0):
    ids = torch.tensor(sequence)
    with fast_products(ids.device):
        logits = model(ids[None]).logits[0, :-1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()


def distance(first, second):
    """Mean absolute difference."""
    return sum(abs(a - b) for a, b in zip(first, second, strict=True)) / len(first)


def taught(sequence, learned):
    """A model that writes these places of one sequence."""
    model, ids = tiny_model("qwen3_moe").float(), torch.tensor([sequence])
    labels = torch.full_like(ids, -100)
    labels[0, learned] = ids[0, learned]
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(600):
        (loss := model(ids, labels=labels).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if loss * len(learned) < 0.5:  # in all, so that each token is the likeliest
            return model.bfloat16()
    raise AssertionError(f"the loss is still {loss}")


def version(number):
    """One of a series of unrelated MoEs. The fixture `weights_root` has the first six on disk."""
    return tiny_model("qwen3_moe", seed=number)
