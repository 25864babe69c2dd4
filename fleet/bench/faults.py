"""Damage the weights of real engines in ways that no canary could see, and count what is caught.

Each fault is planted by a function that runs in a vLLM worker. No config can select one.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import ray
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fleet import Fleet, PublishRejected, Sampling
from fleet.bench.measure import Result, scratch, step
from fleet.cluster.hardware import actor_name
from fleet.profiles.kimi_k3.miniature import byte_tokenizer
from fleet.runs.records import read_events

TRIALS, VOCABULARY, SECONDS = 25, 320, 120


@torch.inference_mode()
def flip_a_live_bit(worker: Any, draws: Random) -> None:
    """Any bit of any parameter."""
    data = draws.choice([*worker.get_model().parameters()]).data.view(-1).view(torch.uint8)
    data[draws.randrange(len(data))] ^= 1 << draws.randrange(8)


@torch.inference_mode()
def swap_two_live_experts(worker: Any, draws: Random) -> None:
    experts = draws.choice(_expert_layers(worker)).w2_weight.data
    pair = draws.sample(range(len(experts)), 2)
    experts[pair] = experts[pair[::-1]]


def load_another_ranks_shard(worker: Any, draws: Random) -> None:
    """In the next load, one parameter gets the values that belong to the rank before."""
    from fleet.engine.replay import Replay

    layers, fill = worker.weight_transfer_engine.recording.layers, Replay.fill
    places = ((layer, *item) for layer in layers for item in layers[layer].items())
    layer, name, copies = draws.choice([p for p in places if any(at for at, _ in p[2][0].box)])

    def fill_wrongly(replay: Replay, parameter: torch.Tensor, image: Any) -> None:
        fill(replay, parameter, image)
        for copy in copies if parameter is getattr(layer, name) else ():
            tensor = image.tensor(copy.name)
            index = tuple(
                slice(max(0, 2 * start - stop), start or stop) for start, stop in copy.box
            )
            copy.place_in(parameter).copy_(tensor[index])

    until_the_next_load_ends(worker, _replaced(Replay, fill=fill_wrongly))


def keep_a_stale_expert(worker: Any, draws: Random) -> None:
    """In the next load, a conversion passes over one expert of a tensor that its kernel reads."""
    from fleet.engine import private

    victim, kept = draws.choice(_expert_layers(worker)), list[torch.Tensor]()
    kernel = victim.quant_method.moe_kernel.fused_experts
    tensor = getattr(kernel, "_w2", victim.w2_weight.data)  # the miniature's keeps its own copy
    expert, materialize, convert = draws.choice(tensor), private.materialize, private.convert

    def remember(layer: torch.nn.Module) -> None:
        if layer is victim:
            kept.append(expert.clone())
        materialize(layer)

    def pass_over(layer: torch.nn.Module) -> None:
        convert(layer)
        if layer is victim:
            expert.copy_(kept.pop())

    until_the_next_load_ends(worker, _replaced(private, materialize=remember, convert=pass_over))


def until_the_next_load_ends(worker: Any, fault: AbstractContextManager[Any]) -> None:
    stack, transfer = ExitStack(), worker.weight_transfer_engine
    faults = transfer.faults

    def end() -> Any:
        stack.close()
        return faults()

    stack.enter_context(fault)
    stack.enter_context(_replaced(transfer, faults=end))


FAULTS = {
    "one flipped bit in a live weight": (flip_a_live_bit, "live"),
    "two swapped experts": (swap_two_live_experts, "live"),
    "a shard on the wrong rank": (load_another_ranks_shard, "digests"),
    "a stale copy in a kernel": (keep_a_stale_expert, "conversion"),
}
"""With the check that must catch each."""


def measure() -> Iterator[Result]:
    """One replica, so that no peer can help. A fault is in the second of its two ranks."""
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    torch.manual_seed(0)
    with scratch() as folder:
        model, pools = small_moe(folder), {"a": {"tensor_parallel": 2}}
        config = {"model": folder, "run_dir": folder / "run", "pools": pools}
        with Fleet.start(config | {"engine": {"max_model_len": 128}}) as fleet:
            for name, (fault, check) in FAULTS.items():
                trials = [_trial(fleet, model, fault, check, seed) for seed in range(TRIALS)]
                caught, leaked = map(sum, zip(*trials, strict=True))
                met, profile = (caught, leaked) == (TRIALS, 0), {"returned_as_sound": float(leaked)}
                target = "all caught, and none of their rollouts returned as sound"
                yield Result(f"planted, {name}", caught, "caught", TRIALS, target, met, profile)


def _trial(
    fleet: Fleet, model: Any, fault: Callable[[Any, Random], None], check: str, seed: int
) -> tuple[bool, int]:
    """Whether the check caught it, and how many of the damaged replica's rollouts got through."""
    step(model)
    version, earlier = fleet.publish(model).version, len(read_events(fleet.run_dir))
    plant = partial(_plant, fault=fault, seed=seed, marked=check == "live")
    actor = ray.get_actor(actor_name(fleet.run_dir, "a-0", 0))
    ray.get(actor.bypass.remote(lambda llm: llm.collective_rpc(plant)), timeout=SECONDS)
    if check != "live":
        step(model)
        with suppress(PublishRejected):
            fleet.publish(model)
    rollouts = fleet.generate(["One", "Two"], Sampling(n=4, max_tokens=4)).rollouts
    uniform = -math.log(VOCABULARY)
    leaked = sum(
        not r.error
        and (r.weight_versions[0] != version or math.isclose(r.logprobs[0], uniform, rel_tol=1e-5))
        for r in rollouts
    )
    events = read_events(fleet.run_dir)[earlier:]
    return [e["check"] for e in events if e["event"] == "check_failed"] == [check], leaked


def _plant(worker: Any, fault: Callable[[Any, Random], None], seed: int, marked: bool) -> None:
    """If `marked`, all tokens are equally likely until the next load, which tells its rollouts."""
    if marked:
        hook = worker.get_model().model.norm.register_forward_hook
        until_the_next_load_ends(worker, hook(lambda _, __, out: (0 * out[0], out[1])))
    if worker.rank == 1:
        fault(worker, Random(seed))


def small_moe(folder: Path | str) -> Any:
    """With random weights, which it also saves."""
    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=4,
        initializer_range=0.08,
        **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 128),
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    byte_tokenizer(VOCABULARY).save_pretrained(folder)
    return model


def _expert_layers(worker: Any) -> list[Any]:
    return [layer for layer in worker.get_model().modules() if hasattr(layer, "w2_weight")]


@contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    with ExitStack() as restore:
        for name, value in attributes.items():
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
