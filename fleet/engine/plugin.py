"""The fleet's vLLM plugin. vLLM runs it in every process of every engine on the machine.

It does nothing unless a replica of the fleet started that engine, and then it registers only the
classes that the replica's profile asks for.
"""

import os
from importlib import import_module

MODULES = "FLEET_VLLM_PLUGINS"
"""The variable through which a replica passes `Profile.plugins` on to its engine's processes."""


def register() -> None:
    if MODULES in os.environ:
        from fleet.engine import continuing

        continuing.advance_grammars()
        for module in os.environ[MODULES].split():
            import_module(module)
