"""An NVFP4 replica beside a BF16 one, on Granite: python -m benchmarks.nvfp4_replica

A publish reloads all of a fleet's replicas at once, so each profile has a fleet of its own.
"""

import tempfile
from contextlib import ExitStack

from transformers import AutoModelForCausalLM

from fleet import Fleet, Sampling
from fleet.bench.results import compare, paired, timed
from fleet.models.model import Model, fetch
from fleet.runs.reader import read_events

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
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
    load = paired(lambda: {p: f.publish(checkpoint).seconds["load"] for p, f in fleets.items()})

    def tokens_per_second(fleet):
        rollouts = []
        seconds = timed(lambda: rollouts.extend(fleet.generate(PROMPTS, SAMPLING).rollouts))
        return sum(len(r.token_ids) for r in rollouts if not r.error) / seconds

    speed = paired(lambda: {p: tokens_per_second(f) for p, f in fleets.items()})

    trainer = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="bfloat16")
    for profile, fleet in fleets.items():
        fleet.publish(trainer)
        *_, verified = (e for e in read_events(fleet.run_dir) if e["event"] == "verified")
        gap = verified["replicas"]["one-0"]["trainer_gap"]
        print(f"{profile}: the canary lies {gap:.3f} from the trainer")

print(compare("NVFP4 reload", load["nvfp4"], "s", load["bf16"], at_most=4))
print(compare("NVFP4 generation", speed["nvfp4"], "tokens/s", speed["bf16"], at_least=0.9))
