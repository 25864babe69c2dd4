"""The YAML schema, and reading it."""

from fleet.config.load import DEFAULT_CONFIG, dump_config, load_config
from fleet.config.schema import Config, Dashboard, Pool, Recovery, Serve, Task, Timeouts, Train
