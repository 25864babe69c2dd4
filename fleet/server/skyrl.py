"""The further routes that SkyRL calls on an external server."""

from typing import Any

import numpy as np
from fastapi import FastAPI, Request

from fleet.server.generate import GenerateReply
from fleet.server.protocol import ApiError, Json, read_body
from fleet.server.weights import NO_NCCL, Updates

OK = {"status": "ok"}
AROUND_AN_UPDATE = "skyrl_start_weight_update", "skyrl_finish_weight_update"


class RoutedReply(GenerateReply):
    def _routing(self, routed: Any) -> Json:
        """SkyRL insists on the smallest of its dtypes that holds these very values."""
        return super()._routing(routed.astype(np.uint8 if routed.max() < 256 else np.int16))


def add_routes(app: FastAPI, updates: Updates) -> None:
    @app.get("/get_world_size")
    async def receivers() -> Json:
        return {"world_size": 1}

    @app.post("/init_weight_transfer_engine")
    async def begin_run(request: Request) -> Json:
        """A trainer that starts, or resumes, numbers its deltas from the checkpoint again."""
        match await read_body(request):
            case {"init_info": {"base_model_path": _}}:
                await updates.in_turn(updates.forget_deltas)
                return OK
        raise ApiError(NO_NCCL)

    @app.post("/fetch_weights")
    async def fetch_weights(request: Request) -> Json:
        await updates.in_turn(updates.fetch_deltas, await read_body(request))
        return OK

    @app.post("/collective_rpc")
    async def around_an_update(request: Request) -> Json:
        """A publish does all that these two would. No method is ever run for a client."""
        if (await read_body(request)).get("method") not in AROUND_AN_UPDATE:
            raise ApiError(f"method: {NO_NCCL}", param="method")
        return OK

    @app.post("/reset_prefix_cache")
    @app.post("/finish_session")
    async def needless() -> Json:
        """No cache outlives its weights, and the router keeps nothing for a session."""
        return OK
