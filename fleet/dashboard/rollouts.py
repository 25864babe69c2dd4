"""A page of episodes, as the dashboard shows them."""

import base64
import io
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from tokenizers import Tokenizer

from fleet.dashboard import stored
from fleet.dashboard.records import Row
from fleet.dashboard.run import Run
from fleet.dashboard.search import (
    Search,
    group_of,
    grouped,
    paged,
    rewards_of,
    select,
    steps_to_search,
)
from fleet.dashboard.stored import Episode, Stored, Turn
from fleet.dashboard.verdict import by_kind
from fleet.errors import FleetError, describe
from fleet.models.images import decode
from fleet.runs import records
from fleet.runs.rewards import LAG
from fleet.types import ErrorKind

TOKENS_SHOWN = 2048
"""A prompt shows its last tokens, and a completion those around its first non-finite one."""
TOKENS_SHOWN_ALONE = 1 << 18
IMAGES_SHOWN, IMAGE_PIXELS = 16, 384
COLUMNS = "prompt_ids", "text", "weight_versions", "error_detail", "images"


def read_page(run: Run, rows: Sequence[Row], search: Search) -> dict[str, Any] | None:
    """`rows` are the run's steps. None if the one that is asked for has no stored rollouts."""
    files = Stored(run)
    showing = Showing(run, TOKENS_SHOWN_ALONE if search.rollout else TOKENS_SHOWN)
    steps, earlier = ([search.step], None) if search.step else steps_to_search(rows, search)
    if search.step and not files.files(search.step):
        return None
    episodes, total, notes = list[Episode](), 0, list[str]()
    for step in steps:
        try:
            episodes += files.episodes(step, search.tag or None)
            total += len(files.turns(step, search.tag or None))
        except FleetError as error:
            if search.step:
                raise
            notes.append(f"Step {step} was not searched: {error}")
    errors = Counter(filter(None, (episode.error for episode in episodes)))
    late, unexplained = _failed_late(files, rows, search, episodes)
    if unexplained:
        errors["reward_error"] += unexplained
        notes.append(f"Failed rewards that were counted without naming a rollout: {unexplained:,}.")
    if search.step and (
        begun := total - sum(t.step == search.step for e in episodes for t in e.turns)
    ):
        notes.append(
            f"Turns that are shown in the later step in which their episode ended: {begun:,}."
        )
    counts = {"total": total, "failed": errors.total(), "failed_by_kind": by_kind(errors)}
    groups = grouped([*late, *episodes])
    found = select(groups.values(), search, showing.prompts)
    pages = paged(found, whole_groups=search.whole_groups)
    page = pages[search.page - 1] if search.page <= len(pages) else []
    contents = stored.read((turn for episode in page for turn in episode.turns), COLUMNS)
    # The sampled ids are most of a file, and the text stands for them in all but these.
    some = (e for e in page if len(e.turns) > 1 or e.error == ErrorKind.NON_FINITE)
    for turn, ids in stored.read(
        (t for e in some for t in e.turns), ["token_ids", "logprobs"]
    ).items():
        contents[turn] |= ids
    shown = [showing.episode(episode, contents) for episode in page]
    for one, episode, before in zip(shown, page, [None, *page], strict=False):
        if not before or group_of(before) != group_of(episode):
            rewards = rewards_of(group := groups[group_of(episode)])
            one["group"] = {"size": len(group), "reward": fmean(rewards) if rewards else None}
            one["group"]["images"] = showing.images(contents[episode.turns[0]].get("images") or [])
    place = {"step": search.step, "page": search.page, "pages": len(pages), "earlier": earlier}
    notes += [*showing.notes, *files.damage[:1]]
    scope = {"steps": steps[:1] + steps[-1:], "matching": len(found), "failed_late": len(late)}
    return place | counts | scope | {"notes": notes, "rollouts": shown}


def _failed_late(
    files: Stored, rows: Sequence[Row], search: Search, own: list[Episode]
) -> tuple[list[Episode], int]:
    """Those of earlier steps whose rewards failed during this one, which is where that counts.

    And how many more failures the trainer has counted than it has logged rewards for.
    """

    def failed_now(episodes: list[Episode]) -> list[Episode]:
        return [e for e in episodes if e.reward.reward_error and e.reward.logged_in == search.step]

    if not (row := next((row for row in reversed(rows) if row.step == search.step), None)):
        return [], 0
    errors = {records.TRAIN_TAG: row.errors} | {tag: c.errors for tag, c in row.tags.items()}
    counted = sum(
        kinds.get("reward_error", 0) for tag, kinds in errors.items() if search.tag in ("", tag)
    )
    lacking, late = counted - len(failed_now(own)), list[Episode]()
    for step in range(row.step - 1, max(0, row.step - 1 - LAG), -1):
        if len(late) < lacking:
            late += failed_now(files.episodes(step, search.tag or None))
    return late, max(0, lacking - len(late))


class Showing:
    """Turns tokens into text, and images into small ones. What it cannot read, it notes."""

    def __init__(self, run: Run, tokens: int) -> None:
        self._run, self._tokens = run, tokens
        self._tokenizers: dict[str, Any] = {}
        self.notes: dict[str, None] = {}

    def prompts(self, turns: Iterable[Turn]) -> Iterator[tuple[Turn, str]]:
        for turn, row in stored.each(turns, ["prompt_ids"]):
            yield turn, self._decode(turn, row["prompt_ids"])

    def episode(self, episode: Episode, contents: dict[Turn, dict[str, Any]]) -> dict[str, Any]:
        (first, *_), last, reward = episode.turns, episode.turns[-1], episode.reward
        prompt, rows = contents[first]["prompt_ids"], [contents[turn] for turn in episode.turns]
        return {
            **{name: getattr(first, name) for name in ("prompt_index", "sample_index", "label")},
            **{name: getattr(last, name) for name in ("id", "step", "tag", "replica", "error")},
            **{name: getattr(reward, name) for name in ("reward", "parts", "advantage")},
            "reward_error": reward.reward_error,
            "error_detail": rows[-1]["error_detail"],
            "finish_reason": last.finish_reason,
            "prompt_hash": episode.prompt,
            "prompt": "…" * (len(prompt) > self._tokens)
            + self._decode(first, prompt[-self._tokens :]),
            "tokens": episode.length,
            "versions": sorted({version for row in rows for version in row["weight_versions"]}),
            "earlier_turns": [self._turn(last, *pair) for pair in pairwise(rows)],
            "text": self._cut(rows[-1]["text"]),
            "first_non_finite": self._first_non_finite(last, rows[-1]),
        }

    def images(self, names: list[str]) -> list[str]:
        shown = []
        for name in names[:IMAGES_SHOWN]:
            try:
                if not (file := self._run.file(str(records.image_path(self._run.folder, name)))):
                    raise FileNotFoundError("it is missing")
                shown.append(_thumbnail(file))
            except (OSError, ValueError) as error:
                self.notes[f"An image cannot be read: {describe(error)}"] = None
        if len(names) > IMAGES_SHOWN:
            self.notes[f"Only the first {IMAGES_SHOWN} images of a prompt are shown."] = None
        return shown

    def _turn(self, turn: Turn, row: dict[str, Any], following: dict[str, Any]) -> dict[str, str]:
        """What the model wrote, with its calls' special tokens, and what it was then given."""
        given = following["prompt_ids"][len(row["prompt_ids"]) + len(row["token_ids"]) :]
        parts = {"written": row["token_ids"], "given": given}
        return {name: self._cut(self._decode(turn, ids)) for name, ids in parts.items()}

    def _first_non_finite(self, turn: Turn, row: dict[str, Any]) -> dict[str, Any] | None:
        ids, logprobs = row.get("token_ids", []), row.get("logprobs", [])
        bad = next((i for i, value in enumerate(logprobs) if not math.isfinite(value)), None)
        if bad is None:
            return None
        first = max(0, bad - self._tokens // 2)
        end = min(len(ids), first + self._tokens)
        return {
            "index": bad,
            "id": ids[bad],
            "logprob": str(logprobs[bad]),
            "before": "…" * bool(first) + self._decode(turn, ids[first:bad]),
            "token": self._decode(turn, ids[bad : bad + 1]),
            "after": self._decode(turn, ids[bad + 1 : end]) + "…" * (end < len(ids)),
        }

    def _cut(self, text: str) -> str:
        """In the middle, since the answer is at the end."""
        half = 8 * self._tokens
        return text if len(text) <= 2 * half else f"{text[:half]}\n…\n{text[-half:]}"

    def _decode(self, turn: Turn, ids: list[int]) -> str:
        """A frozen pool has its own tokenizer, and is the tag of a row that reached no replica."""
        pool = turn.replica.rpartition("-")[0] if turn.replica else turn.tag
        if pool not in self._tokenizers:
            self._tokenizers[pool] = self._tokenizer_of(pool)
        if tokenizer := self._tokenizers[pool]:  # a refused prompt may hold any number
            return str(tokenizer.decode([token for token in ids if token >= 0], False))
        return " ".join(map(str, ids)) + " "

    def _tokenizer_of(self, pool: str) -> Any:
        file = self._run.file(records.tokenizer_name(pool)) or self._run.file(records.TOKENIZER)
        try:
            if not file:
                raise FileNotFoundError("it is missing")
            return _tokenizer(file, file.stat().st_mtime)
        except Exception as error:  # the library raises nothing narrower
            name = file.name if file else records.TOKENIZER
            self.notes[f"Tokens are shown as ids, since {name} cannot be read: {error}"] = None
            return None


@lru_cache(maxsize=8)
def _tokenizer(file: Path, _modified: float) -> Any:
    return Tokenizer.from_file(str(file))


@lru_cache(maxsize=1024)
def _thumbnail(file: Path) -> str:
    """Drawn anew, so that the browser never opens a file of the run's."""
    (image := decode(file.read_bytes())).thumbnail((IMAGE_PIXELS, IMAGE_PIXELS))
    image.save(small := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(small.getvalue()).decode()}"
