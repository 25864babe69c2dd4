"""A checkpoint that vLLM's real Kimi K3 loads: a dense KDA layer, and an MoE layer with MLA.

It has K3's own heads, since those choose the kernels, and with them the copies that loaders make.
"""

import json

import torch
from safetensors.torch import save_file

from fleet.models.shape import PACKED, PACKED_MXFP4, SCALE
from fleet.profiles.kimi_k3 import mxfp4
from fleet.profiles.kimi_k3.miniature import byte_tokenizer
from tests.support.models import VOCABULARY

HIDDEN, LATENT, WIDTH, EXPERTS = 128, 256, 1024, 8
HEADS, HEAD, ROPE, Q_RANK, KV_RANK = 96, 128, 64, 64, 512

CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "tie_word_embeddings": False,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "attn_res_block_size": 12,
    "num_attention_heads": HEADS,
    "q_lora_rank": Q_RANK,
    "kv_lora_rank": KV_RANK,
    "qk_nope_head_dim": HEAD,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": HEAD,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": HEADS,
        "head_dim": HEAD,
        "short_conv_kernel_size": 4,
        "use_full_rank_gate": True,
        "gate_lower_bound": -5.0,
    },
    "num_experts": EXPERTS,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": WIDTH,
    "routed_expert_hidden_size": LATENT,
    "latent_moe_use_norm": True,
    "quantization_config": {"quant_method": "compressed-tensors", "format": PACKED_MXFP4},
}


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _mlp(hidden, gate="gate_proj", up="up_proj", down="down_proj"):
    inward = WIDTH, hidden
    return {f"{gate}.weight": inward, f"{up}.weight": inward, f"{down}.weight": inward[::-1]}


def _residual(name):
    return {f"{name}_res_norm.weight": (HIDDEN,), f"{name}_res_proj.weight": (1, HIDDEN)}


KDA = {
    **{f"{name}_proj.weight": (HEADS * HEAD, HIDDEN) for name in "qkvg"},
    **{f"{name}_conv1d.weight": (HEADS * HEAD, 1, 4) for name in "qkv"},
    "b_proj.weight": (HEADS, HIDDEN),
    "f_a_proj.weight": (HEAD, HIDDEN),
    "f_b_proj.weight": (HEADS * HEAD, HEAD),
    "dt_bias": (HEADS * HEAD,),
    "A_log": (HEADS,),
    "o_norm.weight": (HEAD,),
    "o_proj.weight": (HIDDEN, HEADS * HEAD),
}
MLA = {
    "q_a_proj.weight": (Q_RANK, HIDDEN),
    "q_a_layernorm.weight": (Q_RANK,),
    "q_b_proj.weight": (HEADS * (HEAD + ROPE), Q_RANK),
    "kv_a_proj_with_mqa.weight": (KV_RANK + ROPE, HIDDEN),
    "kv_a_layernorm.weight": (KV_RANK,),
    "kv_b_proj.weight": (HEADS * 2 * HEAD, KV_RANK),
    "g_proj.weight": (HEADS * HEAD, HIDDEN),
    "o_proj.weight": (HIDDEN, HEADS * HEAD),
}
MOE = {
    "gate.weight": (EXPERTS, HIDDEN),
    "gate.e_score_correction_bias": (EXPERTS,),
    "routed_expert_down_proj.weight": (LATENT, HIDDEN),
    "routed_expert_norm.weight": (LATENT,),
    "routed_expert_up_proj.weight": (HIDDEN, LATENT),
    **_under("shared_experts", _mlp(HIDDEN)),
}
for _expert in range(EXPERTS):
    MOE |= _under(f"experts.{_expert}", _mlp(LATENT, "w1", "w3", "w2"))
NORMS = {"input_layernorm.weight": (HIDDEN,), "post_attention_layernorm.weight": (HIDDEN,)}
NORMS |= _residual("self_attention") | _residual("mlp")
SHAPES = {
    "model.embed_tokens.weight": (VOCABULARY, HIDDEN),
    **_under("model.layers.0", NORMS | _under("self_attn", KDA) | _under("mlp", _mlp(HIDDEN))),
    **_under("model.layers.1", NORMS | _under("self_attn", MLA) | _under("block_sparse_moe", MOE)),
    **_residual("model.output_attn"),
    "model.norm.weight": (HIDDEN,),
    "lm_head.weight": (VOCABULARY, HIDDEN),
}


def save(seed, folder):
    torch.manual_seed(seed)
    stored = {"vision_tower.patch_embed.proj.weight": torch.ones(4, 3, 14, 14).bfloat16()}
    for name, shape in _under("language_model", SHAPES).items():
        tensor = (0.1 * (1 + seed) * torch.randn(shape)).bfloat16()
        if ".experts." in name:
            stored[name + PACKED], stored[name + SCALE] = mxfp4.quantize(tensor)
        else:
            stored[name] = tensor
    byte_tokenizer(VOCABULARY).save_pretrained(folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    outer = {"model_type": "kimi_k3", "architectures": ["KimiK3ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": CONFIG}))
    return folder
