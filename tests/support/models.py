"""Tiny random models, saved as real checkpoints, and transformers as the reference."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fleet.models.matmul import fast_products
from fleet.profiles.kimi_k3.miniature import byte_tokenizer

VOCABULARY = 320
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
EXTRA = {
    "llama": {"tie_word_embeddings": True},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 2, "head_dim": 32, "intermediate_size_mlp": 128},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64},
    "glm4_moe": {
        "head_dim": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "head_dim": 32,
    },
}


def tiny_model(kind="llama", seed=0, **sizes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **{**SIZES, **EXTRA[kind], **sizes})
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer(VOCABULARY).save_pretrained(folder)
    return folder


def load(name, dtype=torch.bfloat16):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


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
