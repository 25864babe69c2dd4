"""SkyRL's own client, on a fleet. Its release cannot write deltas, so the test has written them.

It runs in .venv-trainers, with: the server's address, its model, the deltas' folder, their number.
"""

import asyncio
import json
import sys
import typing
from types import SimpleNamespace

import typing_extensions

typing.TypedDict = typing_extensions.TypedDict  # or SkyRL would need Python 3.12


async def main(url, model, sync_dir, deltas):
    from skyrl.backends.skyrl_train.inference_servers import engine_utils, remote_inference_client
    from skyrl.train.config import SamplingParams

    client = remote_inference_client.RemoteInferenceClient(url, [url], 1, model)
    settings = SamplingParams(max_generate_length=12, logprobs=1, stop=["never said"])
    sampling = engine_utils.get_vllm_sampling_params(settings)

    async def generate():
        batch = {"prompt_token_ids": [[5, 6]], "sampling_params": sampling, "session_ids": ["a"]}
        output = await client.generate(batch)
        await client.finish_session("a")
        return output

    async with client:
        server = SimpleNamespace(to_api_payload=lambda: {"base_model_path": model})
        info = SimpleNamespace(for_servers=lambda *_, **__: [server])
        await client.init_weight_update_communicator(info)
        found = [await generate()]
        for version in range(1, int(deltas) + 1):
            update = {"target_version": version, "sync_dir": sync_dir}
            await client._call_all_servers("/fetch_weights", update)
            await client.pause_generation()
            await client.reset_prefix_cache(reset_running_requests=True)
            await client.start_weight_update()
            await client.update_named_weights(update)
            await client.finish_weight_update()
            await client.resume_generation()
            found.append(await generate())
        return {"outputs": found, "tokens": await client.tokenize(["Hi"], add_special_tokens=False)}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(*sys.argv[1:]))))
