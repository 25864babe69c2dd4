"""Reloads a tiny copy of each family on vLLM, and holds it to transformers and a cold start."""

import copy
import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor
from transformers.utils.logging import disable_progress_bar

from fleet import Fleet, Sampling
from fleet.bench import tiny
from fleet.errors import ConfigError, FleetError, describe, suggest
from fleet.models.matmul import fast_products

FAMILIES = [*tiny.TEXT, *tiny.VISION]
NOISE = 0.05
"""The most that rounding explains of a gap."""
TEXT = list(range(10, tiny.FIRST_MARKER, 4))
SAMPLING = Sampling(max_tokens=16, ignore_eos=True, seed=0)
HEADER = """\
| Family | At the start | After a publish | Sampled | Old weights | Text-only trainer | Result |
|---|---|---|---|---|---|---|"""


class Row(NamedTuple):
    """Each gap is to transformers' logprobs: the median, since rounding can change an expert."""

    family: str
    cold: float | None = None
    reloaded: float | None = None
    sampled: float | None = None
    """Of tokens that were sampled after the publish. Decoding has kernels of its own."""
    to_old: float | None = None
    """Between the reloaded engine and the first weights, which shows what a stale one would."""
    text_only: float | None = None
    """After a publish from a trainer without the vision tower, which is then the first again."""
    fault: str | None = None
    refusal: str | None = None

    def __str__(self) -> str:
        gaps = ("" if gap is None else f"{gap:.3f}" for gap in self[1:6])
        result = "Equals its cold start"
        if self.fault or self.refusal:
            result = f"**Failed:** {self.fault}" if self.fault else f"Refused: {self.refusal}"
        cells = f"`{self.family}`", *gaps, " ".join(result.replace("|", "/").split())
        return f"| {' | '.join(cells)} |"


def measure(*families: str) -> Iterator[Row]:
    """Prints as a Markdown table. A family that fails has its row, and fails the command later."""
    for name in families:
        if name not in FAMILIES:
            raise ConfigError(
                f"{name} is not one of {', '.join(FAMILIES)}.{suggest(name, FAMILIES)}"
            )
    disable_progress_bar()
    print(HEADER)
    failed = []
    for family in families or FAMILIES:
        folder = Path(mkdtemp(prefix=f"fleet-{family}-"))
        try:
            row = reload(family, folder)
        except ConfigError as error:
            row = Row(family, refusal=str(error).removeprefix("model: "))
        except Exception as error:  # of any library, and the other families should still run
            row = Row(family, fault=describe(error))
        if row.fault:
            failed.append(f"{family} (see {folder})")
        else:
            shutil.rmtree(folder)
        yield row
    if failed:
        raise FleetError(f"these failed: {', '.join(failed)}")


def reload(family: str, folder: Path, ranks: int = 1) -> Row:
    """On one engine: publish other weights, and then the checkpoint's again."""
    first, second = tiny.tiny_model(family, seed=0), tiny.tiny_model(family, seed=1)
    probe = Probe(tiny.save_as_released(first, folder / "model"), family in tiny.VISION)
    config = {
        "model": folder / "model",
        "run_dir": folder / "run",
        "pools": {"rollout": {"tensor_parallel": ranks}},
        "engine": {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 25},
    }
    with Fleet.start(config) as fleet:
        cold = probe.score(fleet), probe.sample(fleet)
        fleet.publish(second)
        scores, (tokens, logprobs) = probe.score(fleet), probe.sample(fleet)
        row = Row(
            family,
            cold=probe.gap(first, TEXT, cold[0]),
            reloaded=probe.gap(second, TEXT, scores),
            sampled=probe.gap(second, tokens, logprobs),
            to_old=probe.gap(first, TEXT, scores),
        )
        if family in tiny.VISION and (text_only := tiny.language_model_of(second)):
            fleet.publish(text_only)
            whole = tiny.copy_language_model(second, into=copy.deepcopy(first))
            row = row._replace(text_only=probe.gap(whole, TEXT, probe.score(fleet)))
        fleet.publish(first)
        return row._replace(fault=_fault(row, cold == (probe.score(fleet), probe.sample(fleet))))


class Probe:
    """One prompt for the fleet and for transformers. A vision model's has an image."""

    def __init__(self, folder: Path, with_image: bool) -> None:
        self._images: list[Image.Image] = []
        self._inputs = {"input_ids": torch.tensor([[7, 8, 9]])}
        if with_image:
            pixels = np.random.default_rng(0).integers(256, size=(tiny.PIXELS, tiny.PIXELS, 3))
            self._images = [Image.fromarray(pixels.astype(np.uint8))]
            chat = [{"role": "user", "content": [{"type": "image", "image": self._images[0]}]}]
            self._inputs = AutoProcessor.from_pretrained(folder).apply_chat_template(
                chat, tokenize=True, return_dict=True, return_tensors="pt"
            )
        self._ids: list[int] = self._inputs["input_ids"][0].tolist()

    def score(self, fleet: Fleet) -> list[float]:
        return fleet.score([self._ids + TEXT], images=[self._images])[0][-len(TEXT) :]

    def sample(self, fleet: Fleet) -> tuple[list[int], list[float]]:
        """As far as the first token that transformers might take for a part of an image."""
        (rollout,) = fleet.generate([self._ids], SAMPLING, images=[self._images]).rollouts
        if rollout.error:
            raise FleetError(f"a rollout failed: {rollout.error_detail}")
        tokens = rollout.token_ids
        ends = (n + 1 for n, token in enumerate(tokens) if token >= tiny.FIRST_MARKER)
        end = next(ends, None) if self._images else None
        return tokens[:end], rollout.logprobs[:end]

    @torch.no_grad()
    def gap(self, model: Any, tokens: list[int], served: list[float]) -> float:
        """For tokens that follow the prompt."""
        inputs = {
            name: torch.nn.functional.pad(tensor, (0, len(tokens) - 1))  # text is of type 0
            if tensor.shape == self._inputs["input_ids"].shape
            else tensor
            for name, tensor in self._inputs.items()
            if name != "attention_mask"
        }
        inputs["input_ids"] = torch.tensor([self._ids + tokens[:-1]])
        with fast_products(model.device):
            logits = model(**inputs, use_cache=False).logits[0, -len(tokens) :].float()
        expected = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
        return float(median(abs(a - b) for a, b in zip(served, expected, strict=True)))


def _fault(row: Row, equals_cold_start: bool) -> str | None:
    if not all((gap or 0) < NOISE for gap in (row.cold, row.reloaded, row.sampled, row.text_only)):
        return "it differs from transformers"
    if not (row.to_old or 0) > 2 * NOISE:
        return "the other weights made no difference"
    return None if equals_cold_start else "it differs from its cold start"
