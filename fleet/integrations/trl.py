"""Lets TRL's GRPOTrainer draw its rollouts from a fleet, and publish to it at each step."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from transformers import TrainerCallback

from fleet import Fleet, FleetError, Reward, Rollout, Sampling
from fleet.models.prompts import Template, is_unfinished
from fleet.sync.modules import tensors_of
from fleet.sync.sharded import is_sharded

NEUTRAL: dict[str, tuple[Any, ...]] = {
    "min_p": (None, 0),
    "repetition_penalty": (1,),
    "generation_kwargs": (None, {}),
    "vllm_structured_outputs_regex": (None,),
}
UNSCORED = "no reward function gave it a finite number"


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
    if any(replica.frozen and replica.pool == pool for replica in fleet.status().replicas):
        raise ValueError(f"the pool {pool} is frozen, and does not serve the policy")
    adapter = Adapter(trainer, fleet, pool)
    trainer.add_callback(adapter)
    trainer.rollout_func, trainer._calculate_rewards = adapter.rollouts, adapter.rewards
    trainer.compute_loss, trainer._generate_and_score_completions = adapter.loss, adapter.batch
    trainer._get_per_token_logps_and_entropies = adapter.logprobs
    # As with a vLLM of its own, TRL then corrects for the engine's logprobs by importance sampling.
    trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, adapter, -1


class Adapter(TrainerCallback):
    def __init__(self, trainer: Any, fleet: Fleet, pool: str | None) -> None:
        self._trainer, self._fleet, self._pool = trainer, fleet, pool
        self._calculate_rewards = trainer._calculate_rewards
        self._compute_loss = trainer.compute_loss
        self._batch = trainer._generate_and_score_completions
        self._logprobs = trainer._get_per_token_logps_and_entropies
        self._scored: torch.Tensor | None = None
        """The trainer's logprobs in its last forward pass."""
        self._turn: ExitStack | None = None
        """The trainer's turn on colocated GPUs: from its rollouts, or a loss, to its next call."""
        self._sampling = Sampling(
            max_tokens=trainer.max_completion_length or fleet.status().max_model_len(pool),
            temperature=trainer.temperature,
            top_p=trainer.top_p,
            top_k=max(0, trainer.top_k or 0),
            stop_token_ids=trainer.eos_token_ids,
        )
        self._published: int | None = None
        """The trainer's step whose weights the fleet serves. None until the first publish."""
        self._version, self._began = 0, 0.0
        self._rollouts: list[Rollout] = []
        self._rewards: list[Reward] = []
        """Of those rollouts, which are this rank's."""
        self._template = Template(
            trainer._tokenizer, chat_template=trainer.chat_template, **trainer.chat_template_kwargs
        )
        self._totals: defaultdict[str, Any] = defaultdict(Counter)
        """The figures of the step or the evaluation in progress, which may take several batches."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """TRL's own log comes after this publish, and so would be a step late."""
        totals = self._totals[""]
        metrics = {"train_seconds": time.monotonic() - self._began - totals["batch_seconds"]}
        if tokens := totals["tokens"]:
            metrics |= {name: totals[name] / tokens for name in ("entropy", "mismatch_kl")}
        if self._trainer.accelerator.is_main_process:
            self._fleet.log(metrics)
        self.sync_weights()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._totals.pop("eval_", None)
        self._end_turn()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._published = None  # the best checkpoint may have been loaded
        self._end_turn()

    def loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self._take_turn()
        self._scored = None
        loss, trainer = self._compute_loss(model, inputs, *args, **kwargs), self._trainer
        if trainer.model.training and self._scored is not None:  # a subclass may score otherwise
            own = inputs.get("old_per_token_logps", self._scored)
            kl, tokens = trainer.accelerator.reduce(_mismatch(own, inputs), "sum").tolist()
            entropy = trainer._metrics["train"]["entropy"][-1]
            self._totals[""].update(mismatch_kl=kl, entropy=entropy * tokens, tokens=tokens)
        return loss

    def logprobs(self, *args: Any, **kwargs: Any) -> Any:
        self._scored = (scored := self._logprobs(*args, **kwargs))[0].detach()
        return scored

    def batch(self, inputs: Any) -> Any:
        """Only at its end are the advantages known."""
        began, batch, training = time.monotonic(), self._batch(inputs), self._trainer.model.training
        rewards = [
            replace(reward, advantage=advantage if training and not rollout.error else None)
            for rollout, reward, advantage in zip(
                self._rollouts, self._rewards, batch["advantages"].tolist(), strict=True
            )
        ]
        self._fleet.log_rewards(self._rollouts, rewards)
        if training:
            self._totals[""].update(batch_seconds=time.monotonic() - began)
        return batch

    def sync_weights(self) -> None:
        trainer = self._trainer
        self._end_turn()
        if self._published != trainer.state.global_step:
            if trainer.accelerator.is_main_process or is_sharded(tensors_of(trainer.model)):
                self._fleet.publish(trainer.model)
            trainer.accelerator.wait_for_everyone()
            self._totals.clear()
            self._published, self._version = trainer.state.global_step, self._fleet.status().version

    def rollouts(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL repeats each prompt itself. It needs a completion even where one failed: one token,
        masked out of the loss."""
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        images = [one or () for one in images or [None] * len(prompts)]
        prompt_ids = list(map(self._encoded, prompts, prompt_ids, images))
        self.sync_weights()
        tag = "train" if trainer.model.training else "eval"
        batch = self._fleet.generate(
            prompt_ids, self._sampling, pool=self._pool, tag=tag, images=images
        )
        self._rollouts = rollouts = batch.rollouts
        if all(rollout.error for rollout in rollouts):
            first = rollouts[0]
            raise FleetError(
                f"every rollout failed, the first with {first.error}: {first.error_detail}"
            )
        versions = {v for r in rollouts if not r.error for v in r.weight_versions}
        if others := versions - {self._version}:
            raise FleetError(f"another client has published version {max(others)} to this fleet")
        self._take_turn()
        end = trainer.eos_token_ids[:1]
        asked = zip(rollouts, prompt_ids, images, strict=True)
        return {
            # TRL gives the model even a failed row's images, which need their tokens.
            "prompt_ids": [end if r.error and not shown else ids for r, ids, shown in asked],
            "completion_ids": [end if r.error else r.token_ids for r in rollouts],
            "logprobs": [[None] if r.error else r.logprobs for r in rollouts],
            "env_mask": [[0] if r.error else [1] * len(r.token_ids) for r in rollouts],
        }

    def rewards(self, *args: Any) -> torch.Tensor:
        """One column for each reward function. TRL leaves a row of NaN out of its group."""
        trainer, began, rewards = self._trainer, time.monotonic(), self._calculate_rewards(*args)
        training, weights = trainer.model.training, trainer.reward_weights.to(rewards.device)
        failed = rewards.new_tensor([bool(r.error) for r in self._rollouts], dtype=torch.bool)
        failed = trainer.accelerator.gather(failed)
        unscored = (rewards.isnan().all(dim=1) | rewards.isinf().any(dim=1)) & ~failed
        rewards[failed | unscored] = torch.nan
        least = _least(rewards, weights, trainer.num_generations if training else len(rewards))
        earned = torch.where((failed | unscored)[:, None], least, rewards)
        totals = (weights * earned).nansum(dim=1).masked_fill(failed & training, torch.nan)
        if trainer.accelerator.is_main_process:
            self._log(totals, int(unscored.sum()), time.monotonic() - began)
        count, names = len(self._rollouts), _distinct(trainer.reward_func_names)
        own = slice(first := trainer.accelerator.process_index * count, first + count)
        rows = zip(totals[own].tolist(), rewards[own].tolist(), unscored[own].tolist(), strict=True)
        self._rewards = [
            Reward(
                total, parts=dict(zip(names, parts, strict=True)), error=UNSCORED if lacks else None
            )
            for total, parts, lacks in rows
        ]
        rewards[unscored] = earned[unscored]
        return torch.as_tensor(rewards)

    def _take_turn(self) -> None:
        if not self._turn:
            self._trainer.accelerator.wait_for_everyone()  # a rank may not have drawn its rollouts
            self._turn = ExitStack()
            self._turn.enter_context(self._fleet.trainer_turn())

    def _end_turn(self) -> None:
        if turn := self._turn:
            self._turn = None
            torch.cuda.empty_cache()
            turn.close()
            self._trainer.accelerator.wait_for_everyone()

    def _encoded(self, prompt: Any, by_trl: list[int], images: Sequence[Any]) -> list[int]:
        """TRL would add a second BOS, close an unfinished message, or template text twice."""
        template = self._template
        if images:
            if is_unfinished(prompt):
                raise ValueError("under TRL, a prompt with images cannot begin the reply")
            return by_trl
        if isinstance(prompt, str) or is_unfinished(prompt) or template.applied_in(prompt):
            return template.encode(prompt)
        return by_trl

    def _log(self, rewards: torch.Tensor, errors: int, seconds: float) -> None:
        """A reward is NaN if it does not count."""
        training = self._trainer.model.training
        totals = self._totals[prefix := "" if training else "eval_"]
        totals.update(sum=rewards.nansum().item(), count=int(rewards.isfinite().sum()))
        totals.update(errors=errors, seconds=seconds)
        metrics = {
            "reward_mean": totals["sum"] / totals["count"],
            "reward_errors": totals["errors"],
        }
        if training:
            groups = rewards.view(-1, self._trainer.num_generations)
            varies = groups.nan_to_num(-torch.inf).amax(1) > groups.nan_to_num(torch.inf).amin(1)
            totals.update(groups=len(groups), equal=int((~varies).sum()))
            metrics["no_signal_fraction"] = totals["equal"] / totals["groups"]
            metrics["scoring_seconds"] = totals["seconds"]
        self._fleet.log({prefix + name: value for name, value in metrics.items()})


def _mismatch(own: torch.Tensor, batch: dict[str, Any]) -> torch.Tensor:
    """The sum of the k3 estimates over the sampled tokens, and their number."""
    sampled = (batch["completion_mask"] * batch["tool_mask"]).bool()
    gaps = (own - batch["sampling_per_token_logps"])[sampled].float()
    return torch.stack([(gaps.expm1() - gaps).sum(), sampled.sum()])


def _distinct(names: Sequence[str]) -> list[str]:
    """TRL gives two lambdas, or two objects of one class, the same name."""
    return [f"{name} {n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


def _least(rewards: torch.Tensor, weights: torch.Tensor, size: int) -> torch.Tensor:
    """For each row and function: 0, or the worst in its group of `size` if that is worse."""
    signed = (rewards * weights.sign()).nan_to_num(0).view(-1, size, len(weights))
    return signed.amin(dim=1).clamp(max=0).repeat_interleave(size, dim=0) * weights.sign()
