"""Refuses a model that the installed vLLM or transformers cannot run, by reading their source.

Where the source does not tell, the model is let through, and the engine's start decides.
"""

import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from fleet.errors import ConfigError
from fleet.models import sources
from fleet.models.model import Model
from fleet.models.shape import Shape
from fleet.plan import installed

REGISTRY = "vllm.model_executor.models.registry"
GENERATING = ["_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS"]
GENERATES = re.compile("(ForCausalLM|ForConditionalGeneration|ChatModel|LMHeadModel)$")
"""How vLLM tells whether a class that it does not list has an output head."""
QUANTIZATION = "vllm.model_executor.layers.quantization"
OTHER_SPELLINGS = {"", "auto-round", "compressed_tensors"}
"""Of `quant_method`, which vLLM turns into one that it lists."""
NEEDS_TRUST = "it needs the checkpoint's own code. Set engine.trust_remote_code"
TRAINABLE = ["MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"]
OTHER_CLASS = {"hf_overrides", "hf_config_path", "model_class_overrides", "model_impl"}
"""Engine arguments with which config.json no longer tells what vLLM will run."""
GPU_ONLY = {
    "vllm.model_executor.layers.mamba.mamba_mixer": "Mamba 1",
    "vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn": "Kimi's delta attention",
    "vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn": "OLMo's linear attention",
    "vllm.model_executor.layers.mamba.linear.bailing_linear_attn": "lightning attention",
}
"""Layers that have only CUDA or Triton kernels. Mamba 2 and Qwen's gated delta rule run on CPUs."""
GPU_FORMATS = re.compile(r"(nv|mx)?fp\d|w[238]a16")
GPU_METHODS = {"fbgemm_fp8", "fp_quant", "humming"}


def check_served(
    key: str, model: Model, engine: Mapping[str, Any], device: str, *, lora: bool
) -> None:
    """For a pool with these engine arguments. `key` is where the config names its model."""
    shape, name = model.shape, model.shape.architecture
    classes = {n: at for table in GENERATING for n, at in sources.table(REGISTRY, table).items()}
    if not (name and classes) or model.loader or OTHER_CLASS & engine.keys():
        return
    methods = sources.literals(QUANTIZATION, "QuantizationMethods")
    if methods and shape.quant_method not in methods | OTHER_SPELLINGS and not _has_plugins():
        raise ConfigError(
            f"{key}: vLLM cannot read weights that {shape.quant_method} quantized. "
            "Use a checkpoint in FP8, AWQ, GPTQ or compressed-tensors"
        )
    if device == "cpu" and shape.quant_method:
        _check_format_on_cpu(key, shape)
    if _needs_own_config(shape) and not engine.get("trust_remote_code"):
        raise ConfigError(f"{key}: vLLM cannot generate with {name}: {NEEDS_TRUST}")
    if name not in classes:
        reason = _why_unserved(shape, classes, bool(engine.get("trust_remote_code")))
        if reason and not _has_plugins():
            raise ConfigError(f"{key}: vLLM cannot generate with {name}: {reason}")
        return
    module, own = classes[name]
    module = module if module.startswith("vllm.") else f"vllm.model_executor.models.{module}"
    ancestors = sources.ancestry(module, own)
    if lora and ancestors and "SupportsLoRA" not in {base for _, base in ancestors}:
        raise ConfigError(f"lora: vLLM serves no adapters on {name}. Train it in full")
    imported = {source for module, _ in ancestors for source, *_ in sources.imports(module)}
    if device == "cpu" and (layers := sorted(imported & GPU_ONLY.keys())):
        raise ConfigError(f"{key}: {name} needs a GPU: vLLM has no {GPU_ONLY[layers[0]]} for CPUs")


def check_trainable(model: Model) -> None:
    kind = model.shape.model_type
    known = {
        n for table in TRAINABLE for n in sources.table(f"{sources.AUTO}.modeling_auto", table)
    }
    if kind and known and kind not in known and not model.loader:
        raise ConfigError(
            "train: the built-in trainer cannot load this model, since transformers has no "
            f"language model of the type '{kind}'. Set train: null, and use your own trainer"
        )


def _check_format_on_cpu(key: str, shape: Shape) -> None:
    """The method `mxfp4` quantizes only experts, for which there is a kernel."""
    weights = f"{shape.number_format or shape.quant_method} weights"
    in_linear_layers = shape.number_format if shape.quant_method != "mxfp4" else ""
    if shape.quant_method in GPU_METHODS or GPU_FORMATS.fullmatch(in_linear_layers):
        needs = "a GPU"
    elif installed.is_x86_without_amx() and (
        shape.experts or shape.quant_method == "fp8" or shape.number_format == "block fp8"
    ):
        needs = "a GPU, or a CPU with AMX"
    else:
        return
    raise ConfigError(f"{key}: to run its {weights}, vLLM needs {needs}. Use a BF16 checkpoint")


def _why_unserved(shape: Shape, classes: Mapping[str, Any], trusted: bool) -> str | None:
    """Of a class that vLLM does not list. Its Transformers backend may still run it."""
    name = shape.architecture
    if not GENERATES.search(name):
        return "it is an encoder, a classifier or a base model, with no head that predicts tokens"
    if GENERATES.sub("", name) in {GENERATES.sub("", listed) for listed in classes}:
        return None
    code = sources.text_of(sources.transformers_module(shape.model_type, "modeling"))
    if f"class {name}(" in code:
        own_attention = re.search(r"^class \w*Attention\w*\(nn\.Module\):", code, re.MULTILINE)
        if own_attention and "ALL_ATTENTION_FUNCTIONS" not in code:
            return "it has no such class, and transformers' own cannot take vLLM's attention"
        return None
    if not shape.has_own_code:
        return "neither it nor transformers has such a class. A newer version may"
    return None if trusted else NEEDS_TRUST


def _needs_own_config(shape: Shape) -> bool:
    """vLLM has its own class for the configs of some types that transformers lacks."""
    if not shape.has_own_code:
        return False
    known = sources.table(f"{sources.AUTO}.auto_mappings", "CONFIG_MAPPING_NAMES")
    in_vllm = shape.model_type in sources.text_of("vllm.transformers_utils.config")
    return bool(known) and not (shape.model_type in known or in_vllm)


def _has_plugins() -> bool:
    """Of other packages, which may register models."""
    plugins = metadata.entry_points(group="vllm.general_plugins")
    return any(plugin.module.partition(".")[0] not in ("vllm", "fleet") for plugin in plugins)
