"""Lets TRL's GRPOTrainer draw its rollouts from a fleet, and publish to it at each step."""

from typing import Any

import torch
from transformers import TrainerCallback

from fleet import Fleet, FleetError, Rollout, Sampling
from fleet.sharded import is_sharded
from fleet.weights.modules import tensors_of

NEUTRAL: dict[str, tuple[Any, ...]] = {
    "min_p": (None, 0),
    "repetition_penalty": (1,),
    "generation_kwargs": (None, {}),
}


def attach_trl(trainer: Any, fleet: Fleet, *, pool: str | None = None) -> None:
    """Call it before `trainer.train()`, on every rank."""
    for name, neutral in NEUTRAL.items():
        if getattr(trainer.args, name) not in neutral:
            raise ValueError(f"a fleet cannot sample with GRPOConfig's {name}")
    for name in ("use_vllm", "rollout_func", "tools", "environment_factories"):
        if getattr(trainer, name):
            raise ValueError(f"a trainer with {name} cannot be attached to a fleet")
    adapter = Adapter(trainer, fleet, pool)
    trainer.add_callback(adapter)
    trainer.rollout_func, trainer._calculate_rewards = adapter.rollouts, adapter.rewards
    # As with a vLLM of its own, TRL then corrects for the engine's logprobs by importance sampling.
    trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, adapter, -1


class Adapter(TrainerCallback):
    def __init__(self, trainer: Any, fleet: Fleet, pool: str | None) -> None:
        self._trainer, self._fleet, self._pool = trainer, fleet, pool
        self._calculate_rewards = trainer._calculate_rewards
        self._sampling = Sampling(
            max_tokens=trainer.max_completion_length or fleet.status().max_model_len(pool),
            temperature=trainer.temperature,
            top_p=trainer.top_p,
            top_k=max(0, trainer.top_k or 0),
            stop_token_ids=trainer.eos_token_ids,
        )
        untouched = trainer.model.name_or_path == fleet.model and not fleet.status().version
        self._published = 0 if untouched else None
        """The trainer's step whose weights the fleet serves."""
        self._rollouts: list[Rollout] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.sync_weights()

    def sync_weights(self) -> None:
        """TRL calls it before it generates, which matters for a trainer that was resumed."""
        trainer = self._trainer
        if self._published != trainer.state.global_step:
            if trainer.accelerator.is_main_process or is_sharded(tensors_of(trainer.model)):
                self._fleet.publish(trainer.model)
            trainer.accelerator.wait_for_everyone()
            self._published = trainer.state.global_step

    def rollouts(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL repeats each prompt itself. It needs a completion even where one failed: one token,
        masked out of the loss."""
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if images:
            raise ValueError("a fleet takes no images")
        tag = "train" if trainer.model.training else "eval"
        batch = self._fleet.generate(prompt_ids, self._sampling, pool=self._pool, tag=tag)
        self._rollouts = rollouts = batch.rollouts
        if all(rollout.error for rollout in rollouts):
            first = rollouts[0]
            raise FleetError(
                f"every rollout failed, the first with {first.error}: {first.error_detail}"
            )
        end = trainer.eos_token_ids[:1]
        return {
            "prompt_ids": [end if r.error else r.prompt_ids for r in rollouts],
            "completion_ids": [end if r.error else r.token_ids for r in rollouts],
            "logprobs": [[None] if r.error else r.logprobs for r in rollouts],
            "env_mask": [[0] if r.error else [1] * len(r.token_ids) for r in rollouts],
        }

    def rewards(self, *args: Any) -> torch.Tensor:
        """TRL leaves a completion whose rewards are all NaN out of its group's baseline."""
        trainer, rewards = self._trainer, self._calculate_rewards(*args)
        failed = rewards.new_tensor([bool(r.error) for r in self._rollouts], dtype=torch.bool)
        rewards[trainer.accelerator.gather(failed)] = torch.nan
        if trainer.accelerator.is_main_process:
            scored = rewards[~rewards.isnan().all(dim=1)] * trainer.reward_weights.to(
                rewards.device
            )
            name = "reward_mean" if trainer.model.training else "eval_reward_mean"
            self._fleet.log({name: scored.nansum(dim=1).mean()})
        return torch.as_tensor(rewards)
