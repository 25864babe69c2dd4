"""A user's own loop on a real replica, which goes wrong by stages and is killed in the end.

It keeps a copy of its run directory from before each stage. Its arguments are a model and a folder.
"""

import os
import shutil
import signal
import sys
from pathlib import Path
from statistics import fmean

from fleet import Fleet, Sampling
from jobs.faults import compute_nans
from tests.support.models import load, logprobs_of

PROMPTS, TOO_LONG = [[5 + index, 6] for index in range(5)], [5] * 64


def train(fleet, model, temperature=1.0):
    """It forgets the temperature when it scores what was sampled."""
    sampling = Sampling(n=8, max_tokens=4, temperature=temperature, stop_token_ids=range(128))
    rollouts = fleet.generate(PROMPTS, sampling).rollouts
    fleet.log_rewards(rollouts, [one.token_ids[0] for one in rollouts])
    sampled = [one.logprobs[0] for one in rollouts]
    own = [logprobs_of(model, one.prompt_ids + one.token_ids[:1])[-1] for one in rollouts]
    gaps = [(theirs - ours) ** 2 / 2 for theirs, ours in zip(sampled, own, strict=True)]
    fleet.log({"entropy": -fmean(sampled), "mismatch_kl": fmean(gaps), "cut_off_fraction": 0})


def main(checkpoint, root):
    model, folder = load(checkpoint), Path(root) / "killed"
    config = {"model": checkpoint, "run_dir": str(folder), "pools": {"rollout": {}}}
    fleet = Fleet.start(config | {"engine": {"max_model_len": 64}})

    def end_steps(count, name, temperature=1.0):
        for _ in range(count):
            train(fleet, model, temperature)
            fleet.publish(model)
        shutil.copytree(folder, folder.with_name(name), ignore=shutil.ignore_patterns(".*"))

    end_steps(5, "clean")
    end_steps(4, "drifting", temperature=0.01)
    fleet.generate([TOO_LONG])
    end_steps(1, "one error")
    train(fleet, model)
    fleet.generate([TOO_LONG] * 6)
    compute_nans(fleet, "rollout-0")
    fleet.generate(PROMPTS[:1], Sampling(n=8, max_tokens=4))
    fleet.publish(model)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
