"""What the fleet adds to each vLLM worker."""

from fleet.engine import plugin

# `ray job submit --working-dir` installs no entry points. A worker always imports this module,
# and does so before it loads its model.
plugin.register()


class WorkerExtension:
    """vLLM mixes this into its worker class."""
