"""Plain torch in place of the GPU's kernels. The model runner's own run in Triton's interpreter."""

from types import SimpleNamespace

import flashinfer.fp4_quantization
import tokenspeed_mla
import torch
import xxhash
from torch.nn.functional import scaled_dot_product_attention
from triton.runtime.interpreter import InterpreterOptions, interpreter_builder
from vllm.model_executor.layers.fused_moe.experts import cutlass_moe, trtllm_nvfp4_moe
from vllm.model_executor.layers.fused_moe.experts import flashinfer_cutedsl_sm90_moe as hopper
from vllm.model_executor.layers.quantization.online import nvfp4
from vllm.models.kimi_k3.nvidia import latent_moe_runner
from vllm.models.kimi_k3.nvidia.model import KimiLinearModel
from vllm.models.kimi_k3.nvidia.ops.latent_moe_tail import KimiK3LatentMoETailOp
from vllm.v1.attention.backends import flash_attn
from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.metrics import logits
from vllm.v1.worker.utils import KVBlockZeroer

from tests.support import fp8
from tests.support.rehearsal.device import answer, gpu

WARM_UP_BYTES = 32 << 20


def embed_share(out, ids, weight, first, end, *_):
    own = (first <= ids) & (ids < end)
    out.zero_()[own] = weight[ids[own] - first]


def write_to_cache(key, value, key_cache, value_cache, slots, *_):
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    place = slots[tokens] // key_cache.shape[1], slots[tokens] % key_cache.shape[1]
    key_cache[place], value_cache[place] = key[tokens], value[tokens]


def paged_attention(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    ends = cu_seqlens_q.tolist()
    for start, end, length, blocks in zip(
        ends, ends[1:], seqused_k.tolist(), block_table, strict=False
    ):
        blocks = blocks[: -(-length // k.shape[1])]
        inputs = q[start:end], *(cache[blocks].flatten(0, 1)[:length] for cache in (k, v))
        causal = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        out[start:end] = scaled_dot_product_attention(
            *(one.transpose(0, 1).float() for one in inputs), causal, scale=softmax_scale
        ).transpose(0, 1)


def top_k_softmax(weights, ids, _, gating, renormalize, *__):
    chosen = gating.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(chosen.values / chosen.values.sum(-1, True) if renormalize else chosen.values)
    ids.copy_(chosen.indices)


def stirred(hidden, tensors):
    """For a kernel whose layout only the GPU knows: noise that every byte that it reads decides."""
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())
    generator = torch.Generator().manual_seed(digest.intdigest())
    return hidden * torch.randn(hidden.shape[-1], generator=generator).to(hidden)


def hopper_experts(*, x, w1_weight, w2_weight, moe_output, **_):
    moe_output.copy_(stirred(x, [w1_weight, w2_weight]))


def blackwell_experts(*, hidden_states, **given):
    read = (given[name] for name in given if name.startswith(("gemm", "output")))
    return [stirred(hidden_states, filter(torch.is_tensor, read))]


def quantize_rows(out, rows, scales, _):
    for place, found in zip((out, scales), fp8.oracle(rows), strict=True):
        place.copy_(found)


def scaled_product(out, a, b, a_scales, b_scales, bias):
    product = a.float() @ b.float() * a_scales * b_scales.t()
    out.copy_(product if bias is None else product + bias)


def fp8_experts(self, output, hidden_states, w1, w2, *_):
    read = w1, w2, self.w1_scale, self.w2_scale, self.ab_strides1, self.c_strides1
    output.copy_(stirred(hidden_states.float() / 448, read))


def k3_layers(self, input_ids, positions, intermediate_tensors, inputs_embeds):
    return stirred(self.embed_tokens(input_ids), [*self.parameters(), *self.buffers()])


def k3_tail(self, contract, group):
    self.contract = contract


def warm_up(worker):
    """It takes memory, as tuning and capture do. So the KV cache gets less than it has reserved."""
    gpu.free -= WARM_UP_BYTES


interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)  # a quarter quicker
gpu_worker.kernel_warmup = warm_up
logits.libdevice = SimpleNamespace(isnan=lambda x: x != x)  # which the interpreter lacks
topk_topp_triton.apply_top_k_top_p_triton = topk_topp_sampler.apply_top_k_top_p_pytorch

torch.library.impl("_C::vocab_parallel_embedding", "CPU", embed_share)
flash_attn.reshape_and_cache_flash = write_to_cache
flash_attn.flash_attn_varlen_func = paged_attention
flash_attn.get_scheduler_metadata = answer()

torch.library.impl("_moe_C::topk_softmax", "CPU", top_k_softmax)
hopper.flashinfer_cute_dsl_fused_moe_bf16 = hopper_experts
flashinfer.fused_moe.trtllm_bf16_moe = blackwell_experts
flashinfer.fused_moe.trtllm_fp4_block_scale_moe = blackwell_experts
flashinfer.nvfp4_block_scale_interleave = lambda scales: scales.flatten().flip(0)
flashinfer.fp4_quantization.nvfp4_block_scale_interleave = flashinfer.nvfp4_block_scale_interleave
trtllm_nvfp4_moe.quantize_nvfp4_per_token_input = lambda hidden: (hidden, hidden, None)
nvfp4.cutlass_fp4_supported = answer(False)  # so it quantizes with its own reference
torch.library.impl("_C::dynamic_per_token_scaled_fp8_quant", "CPU", quantize_rows)
torch.library.impl("_C::cutlass_scaled_mm", "CPU", scaled_product)
cutlass_moe.CutlassExpertsFp8.apply = fp8_experts

KVBlockZeroer.zero_block_ids = answer()  # too slow to interpret, and `k3_layers` reads no cache
tokenspeed_mla.warmup_compile_prefill = answer()
KimiLinearModel.forward = k3_layers
KimiK3LatentMoETailOp.__init__ = k3_tail
latent_moe_runner.get_symmetric_memory_topology = answer()
