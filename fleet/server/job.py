"""`fleet serve`: a fleet, its dashboard and the routes, until a signal ends them."""

import socket
from contextlib import ExitStack
from pathlib import Path

from fleet import ConfigError, Fleet
from fleet.config import Config
from fleet.dashboard.companion import accompany
from fleet.errors import masked
from fleet.server import web


def serve_fleet(config: Config, listener: socket.socket) -> None:
    settings = config.serve
    if settings.pool is None and len({pool.profile for pool in config.pools.values()}) > 1:
        raise ConfigError("serve.pool: is required, since the pools differ in profile")
    root = Path(settings.weights_root).expanduser().resolve() if settings.weights_root else None
    if root and root.is_file():
        raise ConfigError(f"serve.weights_root: {root} is a file")
    with ExitStack() as last_to_end, Fleet.start(config) as fleet:
        last_to_end.enter_context(accompany(fleet.run_dir, config.dashboard))
        from fleet.server.app import make_app  # imports vLLM, so a bad config fails before it
        from fleet.server.service import Service

        app = make_app(Service(fleet, config, root))
        address = web.address(listener).partition("/?")[0]
        print(f"serving {masked(fleet.model)} at {address}", flush=True)
        web.serve(app, listener)
