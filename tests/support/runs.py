"""Run directories from the real writer, with scripted rollouts."""

import io
import math

from fleet import ErrorKind, Rollout
from fleet.packed import Packed
from fleet.profiles.kimi_k3.miniature import byte_tokenizer
from fleet.runs.records import reward_lines
from fleet.runs.writer import RunWriter

REPLICAS = ["rollout-0", "rollout-1"]
KERNEL = {"method": "Nvfp4MoEMethod", "experts": "CPUExperts", "builds": 1, "conversions": 1}
TOKENIZER = byte_tokenizer(320)
GOOD = Rollout(prompt_ids=[1], token_ids=[2], logprobs=[-1.0], weight_versions=[0], replica="a-0")
BAD = Rollout(
    prompt_ids=[1], token_ids=[0], logprobs=[math.nan], replica="a-1", error=ErrorKind.NON_FINITE
)
GOOD, BAD = map(Packed.of, (GOOD, BAD))


class ScriptedRun:
    def __init__(self, folder, steps=0, config="model: m"):
        self.folder, self.writer = folder, RunWriter(folder, config)
        TOKENIZER.backend_tokenizer.save(str(folder / "tokenizer.json"))
        self.writer.current_version = lambda: self.writer.step - 1
        self.event("run_opened", config="config.yaml")
        kernel = KERNEL | {"deferral": {"on": False, "reason": "the hidden size is padded"}}
        for name in REPLICAS:
            self.event("replica_started", replica=name, profile="nvfp4", node="10.0.0.7")
            self.event("audited", replica=name, version=0, kernel=kernel)
        for _ in range(steps):
            self.step()

    def event(self, kind, /, **details):
        self.writer.event(kind, **details)
        self.writer.flush()

    def generate(self, failing=0, text="fine", error=ErrorKind.NON_FINITE, tag="train"):
        """144 rollouts. The last few fail, on rollout-0, from their third token."""
        ids, version = TOKENIZER(text).input_ids, self.writer.step - 1
        call = self.writer.next_call()
        for index in range(144):
            bad = index >= 144 - failing
            rollout = Rollout(
                prompt_ids=TOKENIZER(f"<b>prompt</b> {index}").input_ids,
                token_ids=ids,
                logprobs=[math.nan if bad and i >= 2 else -1.0 for i in range(len(ids))],
                text=text,
                weight_versions=[version] * len(ids),
                replica=REPLICAS[index < 72],
                error=error if bad else None,
            )
            self.writer.add(
                Packed.of(rollout), tag=tag, call=call, prompt_index=index, sample_index=0, seed=0
            )
        return self

    def group(self, prompt, texts, tag="train", images=(), **fields):
        """One call for one prompt. Returns its rollouts."""
        call, rollouts = self.writer.next_call(), []
        for index, text in enumerate(texts):
            ids = TOKENIZER(text).input_ids
            rollout = Rollout(
                prompt_ids=TOKENIZER(prompt).input_ids,
                token_ids=ids,
                logprobs=[-1.0] * len(ids),
                text=text,
                weight_versions=[self.writer.step - 1] * len(ids),
                **{"replica": REPLICAS[index % 2], "finish_reason": "stop", **fields},
            )
            origin = {"call": call, "prompt_index": 0, "sample_index": index, "seed": 0}
            rollouts.append(self.writer.add(Packed.of(rollout), tag=tag, images=images, **origin))
        return [rollout.unpack() for rollout in rollouts]

    def reward(self, rollouts, rewards):
        self.writer.log_rewards(reward_lines(rollouts, rewards))
        self.writer.flush()
        return self

    def step(self, *arguments, **keywords):
        version = self.generate(*arguments, **keywords).writer.step - 1
        return self.end(reward_mean=version / 10, mismatch_kl=0.002)

    def end(self, **metrics):
        version = self.writer.step - 1
        self.writer.log(metrics)
        figures = {"peer_gap": 0.0, "trainer_gap": 0.25, "builds": 1, "conversions": version + 2}
        self.event("verified", version=version + 1, replicas=dict.fromkeys(REPLICAS, figures))
        self.event("published", version=version + 1, replicas=REPLICAS)
        self.writer.end_step({"stage": 0.1, "load": 0.2}, published=True)
        return self

    def close(self, **how):
        self.writer.close(**how)
        return self


def optimizer_state(checkpoint):
    """As the docs tell a user to read it."""
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(checkpoint / "optimizer", file := io.BytesIO())
    file.seek(0)
    return torch.load(file)
