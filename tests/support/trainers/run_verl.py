"""verl's own managers and client, on a fleet. Two small actors stand in for its FSDP workers.

It runs in .venv-trainers, with: the server's address, its weights_root, and checkpoints to publish.
"""

import asyncio
import json
import os
import sys
from importlib import resources
from types import SimpleNamespace

import ray
from hydra import compose, initialize_config_dir


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, config, rank, rendezvous):
        import torch.distributed as dist
        from verl.utils.config import omega_conf_to_dataclass
        from verl.workers.rollout import get_rollout_class

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
        rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
        self._rollout = get_rollout_class(rollout.name, rollout.mode)(
            config=rollout, model_config=None, device_mesh=None
        )

    async def update_weights(self, checkpoint, global_steps):
        import torch.distributed as dist
        from safetensors.torch import load_file

        def gathered():
            for pair in load_file(f"{checkpoint}/model.safetensors").items():
                dist.barrier()  # as a gather would
                yield pair

        await self._rollout.resume(tags=["weights"])
        await self._rollout.update_weights(
            gathered(), peft_config=None, base_sync_done=True, global_steps=global_steps
        )


async def main(url, root, *checkpoints):
    from verl.checkpoint_engine import CheckpointEngineManager
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.rollout.llm_server import LLMServerManager

    settings = [
        "actor_rollout_ref.rollout.name=fleet",
        f"+actor_rollout_ref.rollout.engine_kwargs.fleet.url={url}",
        f"+actor_rollout_ref.rollout.engine_kwargs.fleet.weights_root={root}",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
        "actor_rollout_ref.rollout.enable_rollout_routing_replay=True",
        "actor_rollout_ref.rollout.ignore_eos=True",
        "data.max_response_length=12",
    ]
    with initialize_config_dir(str(resources.files("verl") / "trainer/config"), version_base=None):
        config = compose("ppo_trainer", settings)
    workers = [Worker.remote(config, rank, f"{root}/rendezvous") for rank in (0, 1)]
    group = SimpleNamespace(workers=workers, world_size=2)
    group.update_weights = lambda global_steps, mode: [
        worker.update_weights.remote(checkpoints[global_steps], global_steps) for worker in workers
    ]
    servers = await LLMServerManager.create(config=config, worker_group=group)
    engine = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
    manager = CheckpointEngineManager(engine, group, servers.get_replicas())
    client = servers.get_client()

    async def generate(prompt_ids, **more):
        sampling = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1.0}
        sampling |= {"logprobs": True, **more}
        try:
            output = await client.generate("a", prompt_ids=prompt_ids, sampling_params=sampling)
        except ray.exceptions.RayTaskError as error:
            return str(error)
        return output.model_dump() | {"routed_experts": output.routed_experts.shape}

    found = [await generate([5, 6])]
    for step in range(len(checkpoints)):
        await manager.sleep_replicas()
        await manager.update_weights(step)
        found.append(await generate([5, 6]))
    return [*found, await generate([5] * 600), await generate([5], prompt_logprobs=0)]


if __name__ == "__main__":
    # RAY_ADDRESS names the tests' cluster, whose own Python lacks verl.
    ray.init(os.environ["RAY_ADDRESS"], runtime_env={"py_executable": sys.executable})
    print(json.dumps(asyncio.run(main(*sys.argv[1:]))))
