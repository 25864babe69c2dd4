"""`fleet drill`: prove that a model reloads correctly on this hardware.

It reloads strongly changed weights, and compares the result with reference engines that started
cold on them. Those run the same kernels, so the limit is far tighter than a trainer would allow.
"""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import save_file

from fleet import Fleet, PublishRejected, Rollout, Sampling
from fleet.cluster import connection
from fleet.config import Config, Recovery
from fleet.engine.canary import PROMPTS
from fleet.errors import FleetError
from fleet.models.model import fetch
from fleet.models.shape import PACKED, SCALE
from fleet.plan import make_plan
from fleet.runs.records import read_events, run_folder
from fleet.sync.checklist import is_plain_float

GREEDY = Sampling(temperature=0, max_tokens=16, ignore_eos=True)
NOISE = 0.3
"""What is added to each tensor, as a share of its root mean square."""
LEAST_CHANGE = 0.1
TOLERATED_SHARE = {"cpu": 0.0001, "cuda": 0.01}
"""Of the change that the new weights make to the logprobs. GPUs may tune kernels at each start."""
GUARDS = ("digests", "ledger", "audit", "canary")

logger = logging.getLogger(__name__)


class Verdict(NamedTuple):
    pool: str
    check: str
    passed: bool
    detail: str


class Reading(NamedTuple):
    """One pool's greedy rollouts, and its scores of the reference's."""

    rollouts: list[Rollout]
    scores: list[float]


def drill(config: Config) -> list[Verdict]:
    pools = {name: replace(pool, replicas=1) for name, pool in config.policy_pools.items()}
    config = replace(
        config, pools=pools, guards="record", recovery=Recovery(), train=None, resume=False
    )
    plan = make_plan(config)
    with connection.connect(plan):
        folder, original = run_folder(config.run_dir), fetch(plan.model)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="drill-", dir=folder))
            with tempfile.TemporaryDirectory(prefix="changed-", dir=folder) as changed:
                logger.info("writing changed weights to %s", changed)
                write_changed(original, Path(changed))
                return _drill(config, folder, original, changed, TOLERATED_SHARE[plan.device])
        except OSError as error:
            raise FleetError(f"cannot write the changed weights to {folder}: {error}") from error


def _drill(
    config: Config, folder: Path, original: Path, changed: str, share: float
) -> list[Verdict]:
    with Fleet.start(replace(config, model=changed, run_dir=str(folder / "reference"))) as fleet:
        reference = {pool: _read(fleet, pool, None) for pool in config.pools}
    with Fleet.start(replace(config, run_dir=str(folder / "reloaded"))) as fleet:

        def read() -> dict[str, Reading]:
            return {pool: _read(fleet, pool, reference[pool]) for pool in config.pools}

        cold = read()
        try:
            fleet.publish(changed)
            reloaded = read()
            fleet.publish(original)
        except PublishRejected as rejection:
            return [Verdict(pool, "reload", False, str(rejection)) for pool in config.pools]
        restored = read()
    verdicts: list[Verdict] = []
    for pool in config.pools:
        change = _gap(cold[pool].scores, reference[pool].scores)
        limit = share * change
        verdicts += [
            Verdict(pool, "the change shows", change >= LEAST_CHANGE, f"by {change:.3g} a token"),
            *_compare(pool, "changed", reloaded[pool], reference[pool], limit),
            *_compare(pool, "restored", restored[pool], cold[pool], limit),
            *_guards(pool, fleet.run_dir),
        ]
    return verdicts


def _read(fleet: Fleet, pool: str, reference: Reading | None) -> Reading:
    """A request at a time, since batching adds noise."""
    rollouts = [fleet.generate([prompt], GREEDY, pool=pool).rollouts[0] for prompt in PROMPTS]
    scores = []
    for rollout in reference.rollouts if reference else rollouts:
        if rollout.error:
            raise FleetError(f"{pool}: the reference failed: {rollout.error_detail}")
        (scored,) = fleet.score([rollout.prompt_ids + rollout.token_ids], pool=pool)
        scores += scored[-len(rollout.token_ids) :]
    return Reading(rollouts, scores)


def _compare(pool: str, stage: str, got: Reading, want: Reading, limit: float) -> Iterator[Verdict]:
    decoded = [
        gap for pair in zip(got.rollouts, want.rollouts, strict=True) for gap in _gaps(*pair)
    ]
    for phase, gap in ("prefill", _gap(got.scores, want.scores)), ("decode", fmean(decoded)):
        detail = f"{gap:.3g} from a cold start, and {limit:.3g} is allowed"
        yield Verdict(pool, f"{stage} weights, {phase}", gap <= limit, detail)


def _gap(first: list[float], second: list[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))


def _gaps(got: Rollout, want: Rollout) -> Iterator[float]:
    """Through the first token on which they part."""
    if got.error or want.error:
        yield float("inf")
    for index, (a, b) in enumerate(zip(got.logprobs, want.logprobs, strict=False)):
        yield abs(a - b)
        if got.token_ids[index] != want.token_ids[index]:
            return


def _guards(pool: str, run_dir: Path) -> Iterator[Verdict]:
    failures = [event for event in read_events(run_dir) if event["event"] == "check_failed"]
    for check in GUARDS:
        found = [
            e["detail"] for e in failures if (e["check"], e["replica"]) == (check, f"{pool}-0")
        ]
        yield Verdict(pool, check, not found, found[0] if found else "")


def write_changed(original: Path, folder: Path) -> None:
    """Copy a checkpoint, a shard at a time, with every tensor strongly changed."""
    for file in original.iterdir():
        if file.suffix == ".safetensors":
            with safe_open(file, framework="pt") as shard:
                tensors = {n: _changed(n, shard.get_tensor(n)) for n in shard.offset_keys()}
                save_file(tensors, folder / file.name, shard.metadata())
        elif file.is_file():
            shutil.copyfile(file, folder / file.name)


def _changed(name: str, tensor: torch.Tensor) -> torch.Tensor:
    # Seeded by the values, so that tied tensors stay equal.
    seed = xxhash.xxh3_64_intdigest(tensor.view(-1).view(torch.uint8).numpy().data)
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
    if is_plain_float(tensor.dtype):
        values = tensor.float()
        size = values.square().mean().sqrt().item() or 0.01  # a bias may be all zeros
        return values.add(noise, alpha=NOISE * size).to(tensor.dtype)
    rare = (noise > 1.5).to(tensor.dtype)
    if name.endswith(PACKED):
        return tensor ^ (rare * 0x88)  # the signs of two FP4 values
    if name.endswith(SCALE) and tensor.dtype == torch.uint8:
        return tensor - rare * (tensor > 0)  # halves a block
    return tensor
