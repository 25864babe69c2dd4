"""A vLLM plugin under which the CPU backend keeps the defaults that a GPU would run with."""

import os
from pathlib import Path
from types import SimpleNamespace

# vLLM uses its V2 model runner if Triton has a backend named cpu. The interpreter never calls it.
ENTRY_POINTS = f"""
[vllm.general_plugins]
gpu_defaults = {__name__}:register
[triton.backends]
cpu = triton.backends.nvidia
"""


def install(folder, monkeypatch):
    """For every process started from now on. vLLM finds plugins only through entry points."""
    info = Path(folder, "gpu_defaults-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Name: gpu_defaults\nVersion: 0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{os.getcwd()}", prepend=":")


def register():
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.gpu.metrics import logits

    lower = CpuPlatform.check_and_update_config

    def keep(config):
        compilation = config.compilation_config
        kept = [
            (owner, name, getattr(owner, name))
            for owner, name in [
                (compilation, "mode"),
                (compilation, "ir_enable_torch_wrap"),
                (config.scheduler_config, "async_scheduling"),
                (config.parallel_config, "distributed_executor_backend"),
            ]
        ]
        lower(config)
        for setting in kept:
            setattr(*setting)
        compilation.post_init_cudagraph_sizes()  # as on a platform that can capture graphs

    CpuPlatform.check_and_update_config = staticmethod(keep)
    FixFunctionalizationPass.__call__ = lambda *_: None  # it saves copies around CUDA's kernels
    logits.libdevice = SimpleNamespace(isnan=lambda x: x != x)  # which the interpreter lacks
