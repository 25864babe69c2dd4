"""An NVFP4 replica beside a BF16 one, on Granite: python -m benchmarks.nvfp4_replica

A publish reloads all of a fleet's replicas at once, so each profile has a fleet of its own.
"""

import tempfile
from contextlib import ExitStack
from statistics import median

from transformers import AutoModelForCausalLM

from benchmarks.measure import medians, report
from fleet import Fleet, Sampling
from fleet.fetch import fetch
from fleet.model import Model
from fleet.runs.reader import read_events

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUNDS = 3
SAMPLING = Sampling(n=4, max_tokens=12, ignore_eos=True, seed=0)
PROMPTS = [f"Tell me about {topic}." for topic in ("the sea", "chess", "bread", "the moon")]

with ExitStack() as stack:
    fleets = {}
    for profile in ("bf16", "nvfp4"):
        config = {
            "model": MODEL,
            "run_dir": stack.enter_context(tempfile.TemporaryDirectory()),
            "weights": {"store_dir": "/var/tmp"},
            "pools": {"one": {"profile": profile, "engine": {"max_model_len": 256}}},
        }
        fleets[profile] = stack.enter_context(Fleet.start(config))

    checkpoint = fetch(Model.find(MODEL))
    loads = {profile: [] for profile in fleets}
    for _ in range(ROUNDS + 1):
        for profile, fleet in fleets.items():
            loads[profile].append(fleet.publish(checkpoint).seconds["load"])
    load = {profile: median(seconds[1:]) for profile, seconds in loads.items()}

    def generating(fleet):
        def generate():
            assert not any(r.error for r in fleet.generate(PROMPTS, SAMPLING).rollouts)

        return generate

    generate = medians(ROUNDS, **{profile: generating(fleet) for profile, fleet in fleets.items()})

    trainer = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="bfloat16")
    for profile, fleet in fleets.items():
        fleet.publish(trainer)
        *_, verified = (e for e in read_events(fleet.run_dir) if e["event"] == "verified")
        gap = verified["replicas"]["one-0"]["trainer_gap"]
        print(f"{profile}: the canary lies {gap:.3f} from the trainer")

tokens = len(PROMPTS) * SAMPLING.n * SAMPLING.max_tokens
for profile in fleets:
    print(f"{profile}: reload {load[profile]:.2f} s, {tokens / generate[profile]:.0f} tokens/s")
report("NVFP4 reload time", load["nvfp4"] / load["bf16"], at_most=4)
report("NVFP4 generation speed", generate["bf16"] / generate["nvfp4"], at_least=0.9)
