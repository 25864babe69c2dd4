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
    "vllm_structured_outputs_regex": (None,),
}


def attach_trl(trainer: Any, fleet: Fleet, *, pool: str | None = None) -> None:
    """Call it before `trainer.train()`, on every rank."""
    for name, neutral in NEUTRAL.items():
        if getattr(trainer.args, name) not in neutral:
            raise ValueError(f"a fleet cannot sample with GRPOConfig's {name}")
    for name in ("use_vllm", "rollout_func", "tools", "environment_factories"):
        if getattr(trainer, name):
            raise ValueError(f"a trainer with {name} cannot be attached to a fleet")
    if trainer.vllm_importance_sampling_correction:
        # The trainer's logprobs cover the whole vocabulary, and the fleet's only what was kept.
        if trainer.top_p < 1 or (trainer.top_k or 0) > 0:
            raise ValueError("top_p and top_k need vllm_importance_sampling_correction=False")
        if trainer.loss_type == "vespo" and "token" not in trainer.vllm_importance_sampling_mode:
            raise ValueError("the vespo loss needs a vllm_importance_sampling_mode of tokens")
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
        self._published: int | None = None
        """The trainer's step whose weights the fleet serves. At first it may have any others."""
        self._version = 0
        self._rollouts: list[Rollout] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.sync_weights()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._published = None  # the best checkpoint may have been loaded

    def sync_weights(self) -> None:
        trainer = self._trainer
        if self._published != trainer.state.global_step:
            if trainer.accelerator.is_main_process or is_sharded(tensors_of(trainer.model)):
                self._fleet.publish(trainer.model)
            trainer.accelerator.wait_for_everyone()
            self._published, self._version = trainer.state.global_step, self._fleet.status().version

    def rollouts(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL repeats each prompt itself. It needs a completion even where one failed: one token,
        masked out of the loss."""
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if images:
            raise ValueError("a fleet takes no images")
        self.sync_weights()
        tag = "train" if trainer.model.training else "eval"
        batch = self._fleet.generate(prompt_ids, self._sampling, pool=self._pool, tag=tag)
        self._rollouts = rollouts = batch.rollouts
        if all(rollout.error for rollout in rollouts):
            first = rollouts[0]
            raise FleetError(
                f"every rollout failed, the first with {first.error}: {first.error_detail}"
            )
        versions = {v for r in rollouts if not r.error for v in r.weight_versions}
        if others := versions - {self._version}:
            raise FleetError(f"another client has published version {max(others)} to this fleet")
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
            weights = trainer.reward_weights.to(rewards.device)
            scored = weights * rewards[~rewards.isnan().all(dim=1)]
            name = "reward_mean" if trainer.model.training else "eval_reward_mean"
            self._fleet.log({name: scored.nansum(dim=1).mean()})
        return torch.as_tensor(rewards)
