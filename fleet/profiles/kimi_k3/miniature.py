"""A miniature of Kimi K3, to rehearse on a CPU: K3's MoE block between ordinary attention layers.

It has random weights, and says nothing about the speed or the quality of the real model.

This file has its checkpoint, and its twin: the transformers model that a trainer holds. The twin
keeps its experts in BF16, and rounds them to MXFP4 in the forward pass. It shares no computation
with the model in miniature_vllm.py but the codec, so it can serve as that one's reference.
"""

import hashlib
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaRMSNorm

from fleet.models.shape import PACKED, SCALE
from fleet.profiles.kimi_k3 import MINIATURE, MINIATURE_CONFIG, MINIATURE_TYPE, mxfp4

LOCK_SECONDS = 300
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content + '' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


class MiniatureConfig(LlamaConfig):
    """Llama's keys, and K3's for the MoE block."""

    model_type = MINIATURE_TYPE


def situ(gate: torch.Tensor, up: torch.Tensor, config: MiniatureConfig) -> torch.Tensor:
    beta, limit = config.activation_situ_beta, config.activation_situ_linear_beta
    g, u = gate.float(), up.float()
    product: torch.Tensor = beta * (g / beta).tanh() * g.sigmoid() * limit * (u / limit).tanh()
    return product.to(gate.dtype)


class RoundedLinear(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rounded = mxfp4.dequantize(mxfp4.quantize(self.weight.bfloat16())).to(self.weight)
        straight_through = self.weight - self.weight.detach()
        return nn.functional.linear(x, rounded + straight_through)


class Expert(nn.Module):
    def __init__(self, config: MiniatureConfig) -> None:
        super().__init__()
        self.config = config
        latent, width = config.routed_expert_hidden_size, config.moe_intermediate_size
        self.w1 = RoundedLinear(latent, width, bias=False)
        self.w3 = RoundedLinear(latent, width, bias=False)
        self.w2 = RoundedLinear(width, latent, bias=False)

    def forward(self, x: torch.Tensor) -> Any:
        return self.w2(situ(self.w1(x), self.w3(x), self.config))


class SharedExperts(nn.Module):
    def __init__(self, config: MiniatureConfig) -> None:
        super().__init__()
        self.config = config
        hidden, width = config.hidden_size, config.num_shared_experts * config.moe_intermediate_size
        self.gate_proj = nn.Linear(hidden, width, bias=False)
        self.up_proj = nn.Linear(hidden, width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)

    def forward(self, x: torch.Tensor) -> Any:
        return self.down_proj(situ(self.gate_proj(x), self.up_proj(x), self.config))


class Router(nn.Linear):
    def __init__(self, config: MiniatureConfig) -> None:
        super().__init__(config.hidden_size, config.num_experts, bias=False)
        self.top_k = config.num_experts_per_token
        self.e_score_correction_bias = nn.Buffer(0.1 * torch.randn(config.num_experts).float())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Each expert's weight for each token. The bias only chooses the experts."""
        scores = super().forward(x).float().sigmoid()
        chosen = (scores + self.e_score_correction_bias).topk(self.top_k).indices
        weights = torch.zeros_like(scores).scatter(-1, chosen, scores.gather(-1, chosen))
        return weights / weights.sum(-1, keepdim=True)


class LatentMoE(nn.Module):
    def __init__(self, config: MiniatureConfig) -> None:
        super().__init__()
        hidden, latent = config.hidden_size, config.routed_expert_hidden_size
        self.gate = Router(config)
        self.routed_expert_down_proj = nn.Linear(hidden, latent, bias=False)
        self.experts = nn.ModuleList(Expert(config) for _ in range(config.num_experts))
        self.routed_expert_norm = LlamaRMSNorm(latent, config.rms_norm_eps)
        self.routed_expert_up_proj = nn.Linear(latent, hidden, bias=False)
        self.shared_experts = SharedExperts(config)

    def forward(self, x: torch.Tensor) -> Any:
        latent = self.routed_expert_down_proj(x)
        outputs = torch.stack([expert(latent) for expert in self.experts], dim=-1)
        routed = (outputs * self.gate(x)[..., None, :]).sum(-1).to(x.dtype)
        return self.routed_expert_up_proj(self.routed_expert_norm(routed)) + self.shared_experts(x)


class KimiK3MiniatureForCausalLM(LlamaForCausalLM):
    """It saves and loads a checkpoint like K3's, in which the experts are packed."""

    config_class = MiniatureConfig

    def __init__(self, config: MiniatureConfig) -> None:
        super().__init__(config)
        for layer in self.model.layers[config.first_k_dense_replace :]:
            del layer.mlp
            layer.block_sparse_moe = LatentMoE(config)
            # Llama looks for it there. A plain assignment would make it a second submodule.
            object.__setattr__(layer, "mlp", layer.block_sparse_moe)

    @classmethod
    def from_pretrained(cls, folder: Path, *, dtype: Any = torch.bfloat16, **_: Any) -> Self:
        stored = load_file(Path(folder, "model.safetensors"))
        for name in [name for name in stored if name.endswith(PACKED)]:
            name = name.removesuffix(PACKED)
            encoded = mxfp4.Mxfp4(stored.pop(name + PACKED), stored.pop(name + SCALE))
            stored[name] = mxfp4.dequantize(encoded)
        model: Self = cls._from_config(MiniatureConfig.from_pretrained(folder), dtype=dtype)
        model.load_state_dict({name.removeprefix(mxfp4.LANGUAGE): t for name, t in stored.items()})
        model.eval()
        return model

    def save_pretrained(self, folder: Path, state_dict: dict[str, Any] | None = None) -> None:
        stored = {mxfp4.LANGUAGE + name: t for name, t in (state_dict or self.state_dict()).items()}
        for name in [name for name in stored if ".experts." in name]:
            encoded = mxfp4.quantize(stored.pop(name).bfloat16())
            stored[name + PACKED], stored[name + SCALE] = encoded
        # Not by transformers, which writes nothing on any but the first rank of a process group.
        self.config.architectures = [type(self).__name__]
        self.config.save_pretrained(folder)
        self.generation_config.save_pretrained(folder)
        save_file(stored, Path(folder, "model.safetensors"), {"format": "pt"})


def cached() -> Path:
    """The checkpoint's folder on this node. Every node makes the same bytes."""
    recipe = hashlib.sha256(MINIATURE_CONFIG.read_bytes() + Path(__file__).read_bytes())
    cache = cached_assets_path("fleet", MINIATURE)
    folder = cache / recipe.hexdigest()[:16]
    with FileLock(cache / ".lock", timeout=LOCK_SECONDS):
        if not folder.exists():
            partial = Path(tempfile.mkdtemp(dir=cache))
            model = random_twin(seed=0)
            model.save_pretrained(partial)
            byte_tokenizer(model.config.vocab_size).save_pretrained(partial)
            partial.rename(folder)
    return folder


def random_twin(seed: int) -> KimiK3MiniatureForCausalLM:
    config = MiniatureConfig.from_json_file(MINIATURE_CONFIG)
    with torch.random.fork_rng(devices=[]):
        model: KimiK3MiniatureForCausalLM = KimiK3MiniatureForCausalLM._from_config(config)
    random = np.random.RandomState(seed)  # its stream is frozen, which torch's is not
    for name, tensor in model.state_dict().items():
        noise = config.initializer_range * random.standard_normal(tensor.shape)
        tensor.copy_(torch.from_numpy(noise + name.endswith("norm.weight")))
    model.eval()
    return model


def byte_tokenizer(size: int) -> PreTrainedTokenizerFast:
    alphabet = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    alphabet += [f"<{index}>" for index in range(len(alphabet), size)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )


AutoConfig.register(MINIATURE_TYPE, MiniatureConfig)
AutoModelForCausalLM.register(MiniatureConfig, KimiK3MiniatureForCausalLM)
