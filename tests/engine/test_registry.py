"""`fleet check` reads vLLM's models from its source, and must see what importing them gives."""

from importlib import import_module

import pytest

from fleet.models import sources
from fleet.plan import architectures, installed


@pytest.mark.engine
@pytest.mark.contract
def test_the_source_reads_as_vllm_imports_it():
    registry = import_module(architectures.REGISTRY)
    for name in architectures.GENERATING:
        assert sources.table(architectures.REGISTRY, name) == getattr(registry, name)
    if installed.device_of(installed.vllm_version()) == "cpu":  # no other build is asked
        assert all(map(sources.text_of, architectures.GPU_ONLY))
    for module, name in ("gpt2", "GPT2LMHeadModel"), ("qwen3_5", "Qwen3_5ForCausalLM"):
        module = f"vllm.model_executor.models.{module}"
        read = {base for _, base in sources.ancestry(module, name)}
        bases = getattr(import_module(module), name).__mro__
        assert read == {base.__name__ for base in bases if base.__module__.startswith("vllm.")}
