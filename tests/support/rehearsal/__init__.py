"""vLLM's GPU worker on CPU tensors, with stand-ins for only the calls that need hardware.

device.py, memory.py and kernels.py hold the stand-ins, llm.py replaces AsyncLLM, and script.py
drives the fleet's `Engine` over them. They patch the whole process, and vLLM chooses its platform
once, so each rehearsal has a process of its own.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

SCRIPT = f"{__name__}.script"


def rehearse(scene, *arguments):
    """Run a function of script.py, in a fork of a process that has imported it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([SCRIPT])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_play, scene, *arguments).result()


def _play(scene, *arguments):
    script = import_module(SCRIPT)
    return script.play(getattr(script, scene), *arguments)
