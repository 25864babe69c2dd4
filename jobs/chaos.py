"""Train-like steps on real engines while faults are planted, with every rollout rescored.

python jobs/chaos.py [--profile nvfp4] [--clean] [--steps 100]

The model is a small random MoE, and each version is a large random step from the last, so a
rollout from any other version than the one it names stands out. docs/speed.md has the results.
"""

import argparse
import copy
import os
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial
from itertools import cycle
from statistics import fmean, median

import faults
import psutil
import torch

from fleet import Fleet, PublishRejected, Sampling
from fleet.bench.faults import small_moe
from fleet.runs.records import read_events, read_steps

PROMPTS = ["One", "Two", "Three"]
SAMPLING = Sampling(n=8, max_tokens=16, ignore_eos=True)
STEPS_PER_FAULT = 4
RECOVERY_SECONDS = 600
MEMORY_GROWTH = 1.1
ALARMS = {
    "check_failed",
    "replica_restarting",
    "publish_rejected",
    "store_failed",
    "transport_failed",
}


def publish_in_vain(fleet, weights):
    try:
        fleet.publish(weights)
    except PublishRejected:
        return
    sys.exit("a bad publish was committed")


def flipped_in_transit(fleet, model):
    with faults.a_bit_flipped_in_transit():
        publish_in_vain(fleet, model)


BEFORE_GENERATING = {
    "kill -9 of an actor": faults.kill_the_actor,
    "kill -9 of a rank, generating": partial(
        faults.signal_a_rank_in_generation, number=signal.SIGKILL
    ),
    "SIGSTOP of a rank, generating": partial(
        faults.signal_a_rank_in_generation, number=signal.SIGSTOP
    ),
    "NaN in live weights": faults.plant_a_nan,
}
BEFORE_PUBLISHING = {
    "kill -9 of a rank, reloading": partial(
        faults.signal_a_rank_in_a_reload, number=signal.SIGKILL
    ),
    "SIGSTOP of a rank, reloading": partial(
        faults.signal_a_rank_in_a_reload, number=signal.SIGSTOP
    ),
    "dropped tensor": faults.drop_a_tensor,
    "flipped bit in a worker": faults.flip_a_bit,
    "wrong conversion": faults.spoil_next_load,
    "kill -9 of the store": lambda *_: faults.kill_the_store(),
}
BAD_PUBLISHES = {
    "flipped bit in transit": flipped_in_transit,
    "weights that overflow": lambda fleet, model: publish_in_vain(fleet, faults.overflowing(model)),
}
FAULTS = [*BEFORE_GENERATING, *BEFORE_PUBLISHING, *BAD_PUBLISHES]


@torch.no_grad()
def stepped(model):
    """Every matrix turns a long way, and keeps its size."""
    model = copy.deepcopy(model)
    for matrix in (parameter for parameter in model.parameters() if parameter.dim() > 1):
        matrix.copy_(0.8 * matrix + 0.6 * matrix.float().std() * torch.randn(matrix.shape))
    return model


@torch.no_grad()
def gap(model, rollout):
    """Mean absolute difference between the rollout's logprobs and the model's."""
    ids = torch.tensor([rollout.prompt_ids + rollout.token_ids])
    logprobs = model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return (logprobs[-len(rollout.logprobs) :] - torch.tensor(rollout.logprobs)).abs().mean().item()


def await_recovery(fleet):
    deadline = time.monotonic() + RECOVERY_SECONDS
    while any(replica.state != "serving" for replica in fleet.status().replicas):
        if time.monotonic() > deadline:
            sys.exit(f"the fleet did not recover: {fleet.status()}")
        time.sleep(0.2)


def gibibytes():
    """The proportional set size of everything under this process, none of which is restarting."""
    processes = psutil.Process().children(recursive=True)
    return sum(p.memory_full_info().pss for p in processes if p.status() != "zombie") / 2**30


def run(fleet, model, steps, clean):
    planted, own, other, errors, memory = [], [], [], Counter(), []
    kinds, older = cycle(FAULTS), stepped(model)
    for step in range(1, steps + 1):
        kind, victim = None, f"rollout-{(len(planted) + len(planted) // len(FAULTS)) % 2}"
        if step % STEPS_PER_FAULT == 0:
            await_recovery(fleet)
            memory.append(gibibytes())
            kind = None if clean or step == steps else next(kinds)

        def plant(table, *arguments, kind=kind):
            if kind in table:
                planted.append((kind, time.time()))
                table[kind](fleet, *arguments)

        plant(BEFORE_GENERATING, victim)
        rollouts = fleet.generate(PROMPTS, SAMPLING).rollouts
        errors.update(str(rollout.error) for rollout in rollouts if rollout.error)
        errors["missing"] += len(PROMPTS) * SAMPLING.n - len(rollouts)
        good = [rollout for rollout in rollouts if rollout.error is None]
        errors["mislabelled"] += sum(set(r.weight_versions) != {step - 1} for r in good)
        newer = stepped(model)
        own += (gap(model, rollout) for rollout in good)
        other += (min(gap(older, rollout), gap(newer, rollout)) for rollout in good)

        plant(BAD_PUBLISHES, newer)
        plant(BEFORE_PUBLISHING, victim)
        older, model = model, newer
        report = fleet.publish(model)
        print(f"step {step}: {len(report.replicas)} replica(s)  {kind or ''}", flush=True)
    return planted, own, other, +errors, memory


def report_faults(planted, events):
    """Returns how many went unnoticed."""
    times, unnoticed = defaultdict(list), 0
    ends = [at for _, at in planted[1:]] + [float("inf")]
    for (kind, began), end in zip(planted, ends, strict=False):
        since = [(e["time"] - began, e["event"]) for e in events if began <= e["time"] < end]
        alarms = [at for at, event in since if event in ALARMS]
        if alarms:
            back = max([alarms[-1], *(at for at, event in since if event == "replica_readmitted")])
            times[kind].append((alarms[0], back))
        unnoticed += not alarms
    for kind, pairs in times.items():
        detected, recovered = map(fmean, zip(*pairs, strict=True))
        print(f"{kind}, {len(pairs)}x: detected in {detected:.1f} s, over in {recovered:.1f} s")
    return unnoticed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--profile", choices=["bf16", "nvfp4"], default="bf16")
    parser.add_argument("--clean", action="store_true", help="plant nothing, and expect no alarm")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.steps < STEPS_PER_FAULT:
        parser.error(f"--steps must be at least {STEPS_PER_FAULT}")
    os.environ.pop("RAY_ADDRESS", None)  # it signals processes, so the cluster must be its own
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the engines have the cores

    with tempfile.TemporaryDirectory() as folder:
        model = small_moe(folder)
        config = {
            "model": folder,
            "pools": {
                "rollout": {"profile": arguments.profile, "replicas": 2, "tensor_parallel": 2}
            },
            "engine": {"max_model_len": 128},
            "timeouts": {"heartbeat": 15, "reload": 15, "stall": 15},
            "recovery": {"max_restarts": arguments.steps},
        }
        with Fleet.start(config) as fleet:
            planted, own, other, errors, memory = run(
                fleet, model, arguments.steps, arguments.clean
            )

    events, steps = read_events(fleet.run_dir), read_steps(fleet.run_dir)
    unnoticed = report_faults(planted, events)
    alarms = sum(event["event"] in ALARMS for event in events)
    wrong = sum(a >= b for a, b in zip(own, other, strict=True))
    lost = errors.total() - errors["non_finite"] * (not arguments.clean)
    retried = sum(sum(step["retried"].values()) for step in steps)
    print(f"{len(planted)} faults, {unnoticed} unnoticed, {alarms} alarms; see {fleet.run_dir}")
    print(f"{len(own)} rollouts rescored, {wrong} wrong; {retried} retried; errors {dict(errors)}")
    print(f"gap to the version named: median {median(own):.3f}, most {max(own):.3f}")
    print(f"gap to the nearer neighbour: median {median(other):.3f}, least {min(other):.3f}")
    canaries = [one for e in events if e["event"] == "verified" for one in e["replicas"].values()]
    for kind in ("trainer_gap", "peer_gap"):
        print(f"the canary's largest {kind}: {max(one.get(kind, 0) for one in canaries):.3f}")
    print(f"memory, GiB: {' '.join(f'{size:.2f}' for size in memory)}")
    grew = memory[-1] > MEMORY_GROWTH * max(memory[:3])
    sys.exit(bool(grew or unnoticed or wrong or lost or (arguments.clean and alarms)))


if __name__ == "__main__":
    main()
