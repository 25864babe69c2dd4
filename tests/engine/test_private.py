"""Lists every private name of vLLM's that we use, and checks that vLLM has each of them."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import vllm
from vllm.model_executor.model_loader import reload

from fleet.engine import private

pytestmark = pytest.mark.contract

LAYERS = "vllm.model_executor.layers"

NAMES = {
    # Patched in private.py.
    f"{LAYERS}.fused_moe:UnquantizedFusedMoEMethod": ("_setup_kernel",),
    f"{LAYERS}.quantization.online.fp8:Fp8PtpcOnlineMoEMethod": ("_setup_kernel",),
    f"{LAYERS}.fused_moe.config:FusedMoEConfig": ("is_lora_enabled",),
    "vllm.lora.layers:FusedMoEWithLoRA": ("can_replace_layer",),
    "vllm.lora.layers:FusedMoE3DWithLoRA": ("can_replace_layer",),
    "vllm.v1.engine.logprobs:LogprobsProcessor": ("from_new_request",),
    "vllm.platforms.interface:Platform": ("ray_device_key",),
    "vllm.v1.executor.ray_executor_v2": ("RayWorkerProc",),
    "vllm.model_executor.model_loader.reload.layerwise": (
        "_get_original_loader",
        "_layerwise_process",
        "_place_kernel_tensors",
        "get_layer_tensors",
        "get_layerwise_info",
        "materialize_layer",
    ),
    "vllm.model_executor.model_loader.reload.types:LayerReloadingInfo": (
        "can_load",
        "kernel_tensors",
        "reset",
    ),
    # Patched in continuing.py.
    "vllm.v1.structured_output:StructuredOutputManager": ("_create_grammar",),
    "vllm.v1.worker.gpu.sample.sampler:Sampler": ("penalties_state",),
    "vllm.v1.worker.gpu.sample.penalties:PenaltiesState": (
        "add_request",
        "apply_staged_writes",
        "output_bin_counts",
    ),
    # Overridden in cpu/executors.py.
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor": ("_init_executor",),
    "vllm.v1.executor.ray_executor_v2:RayExecutorV2": (
        "_init_executor",
        "_build_runtime_env",
        "_get_actor_resource_kwargs",
    ),
    # Replaced in cpu/repairs.py.
    f"{LAYERS}.utils": ("cpu_linear", "dispatch_cpu_unquantized_gemm", "_cpu_unpacked_conv_weight"),
    # Read or counted by the audit, and named in the profiles' promises.
    f"{LAYERS}.attention.attention": ("_k_scale_cpu", "_v_scale_cpu"),
    f"{LAYERS}.fused_moe.experts.trtllm_nvfp4_moe:TrtLlmNvFp4ExpertsMonolithic": (
        "_compute_g1_scale_c",
    ),
    f"{LAYERS}.quantization.online.nvfp4:Nvfp4OnlineMoEMethod": ("_quantize_weights",),
    f"{LAYERS}.quantization.mxfp4:Mxfp4MoEMethod": ("_setup_kernel",),
    # Read by the kimi_k3 profile's audit, and overridden by its miniature.
    "vllm.models.kimi_k3.nvidia.latent_moe_runner:LatentMoERunner": (
        "_fused_output_is_reduced",
        "_k3_latent_moe_tail_op",
        "_quant_method",
        "_use_fused_path",
    ),
    f"{LAYERS}.quantization.mxfp4:Mxfp4Config": ("_make_moe_method",),
    f"{LAYERS}.fused_moe.modular_kernel:FusedMoEExpertsMonolithic": (
        "_supports_activation",
        "_supports_current_device",
        "_supports_no_act_and_mul",
        "_supports_parallel_config",
        "_supports_quant_scheme",
    ),
}
"""By the module, or the module:class, that has them."""

NAMES_IN_0_32 = {
    # cpu/repairs.py wraps the first and reads the second. 0.36 no longer has this runner.
    "vllm.v1.worker.cpu_model_runner:CPUModelRunner": ("sample_tokens", "discard_request_mask"),
    # Patched in private.py.
    "vllm.model_executor.kernels.linear.scaled_mm.cutlass": ("set_weight_attrs",),
}

NAMES_IN_0_36 = {"vllm.model_executor.model_loader.reload.lifecycle": ("_weight_update_active",)}

ON_0_32 = vllm.__version__.startswith("0.32")
NAMES |= NAMES_IN_0_32 if ON_0_32 else NAMES_IN_0_36
SOURCES = sorted(
    file for file in Path("fleet").rglob("*.py") if file.parts[1] in ("engine", "profiles")
)
NOT_VLLMS = {"_C", "_has_storage", "_len_torch_dispatch_stack", "_parameters", "_buffers"}  # torch
NOT_VLLMS |= {"_schema"}  # torch
NOT_VLLMS |= {"_from_config"}  # transformers
NOT_VLLMS |= {"_replace"}  # named tuples


def has(owner, name):
    """As a member, or as an attribute that its code gives to objects or asks them for."""
    parts = owner.__mro__ if inspect.isclass(owner) else [owner]
    ours = (part for part in parts if inspect.getmodule(part).__name__.startswith("vllm"))
    used = re.compile(rf'\.{name} = |attr\(\w+, "{name}"')
    return hasattr(owner, name) or any(used.search(inspect.getsource(part)) for part in ours)


@pytest.mark.parametrize(("owner", "name"), [(o, name) for o in NAMES for name in NAMES[o]])
def test_vllm_has_the_name(owner, name):
    assert has(pkgutil.resolve_name(owner), name)


def foreign_names(file):
    """The underscored names that a file uses and does not define, or that it overrides."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            sets_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if sets_own else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("vllm"):
            used.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
    return {name for name in used - defined | overridden(file) if re.fullmatch(r"_[^_\W]\w*", name)}


def overridden(file):
    if "from vllm" not in file.read_text():
        return set()
    module = pkgutil.resolve_name(".".join(file.with_suffix("").parts) + ":")
    return {
        name
        for _, ours in inspect.getmembers(module, inspect.isclass)
        for base in ours.__mro__
        if ours.__module__ == module.__name__ and base.__module__.startswith("vllm")
        for name in vars(ours).keys() & vars(base).keys() - {"_abc_impl", "_is_protocol"}
    }


def test_every_private_name_that_we_use_is_listed():
    listed = {name for names in (NAMES | NAMES_IN_0_36).values() for name in names} | NOT_VLLMS
    unlisted = {str(file): names for file in SOURCES if (names := foreign_names(file) - listed)}
    assert unlisted == {}


def test_each_version_is_recognized():
    """A renamed feature would otherwise pass for a missing one."""
    newer = [private._HAS_RELOAD_MODES, private.ADAPTS_KV_B_PROJ, bool(private.LORA_ON_EMBEDDINGS)]
    assert newer == [not ON_0_32] * 3
    assert hasattr(reload, "finalize_layerwise_reload" if ON_0_32 else "finish_reload")
