"""A step's stored rollouts as episodes, with their rewards. Tokens and text are read on demand."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fleet.dashboard.records import JsonlReader
from fleet.dashboard.run import Run
from fleet.errors import FleetError, describe
from fleet.packed import pack
from fleet.runs import records
from fleet.runs.parts import step_files
from fleet.runs.rewards import DECODER, LAG, RewardRecord

THREADS = 4


class Turn(NamedTuple):
    """One stored rollout."""

    file: Path
    row: int
    step: int
    tag: str
    call: int
    prompt_index: int
    sample_index: int
    prompt_hash: str | None
    label: str | None
    length: int
    finish_reason: str | None
    replica: str | None
    error: str | None

    @property
    def id(self) -> str:
        return records.rollout_id(self.step, self.call, self.prompt_index, self.sample_index)

    @property
    def draw(self) -> tuple[int, int]:
        return self.call, self.prompt_index


COLUMNS = Turn._fields[2:]


class Episode(NamedTuple):
    """One rollout, unless its reward names earlier turns."""

    turns: list[Turn]
    reward: RewardRecord
    prompt: str
    """Names the prompt of its first turn."""
    draw: tuple[int, int] | None = None
    """The call and the prompt's index in it, if that call drew several samples."""

    @property
    def error(self) -> str | None:
        return self.turns[-1].error or ("reward_error" if self.reward.reward_error else None)

    @property
    def length(self) -> int:
        return sum(turn.length for turn in self.turns)


class Stored:
    """For one request. It reads each step once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._turns: dict[tuple[int, str | None], dict[str, Turn]] = {}
        self._rewards: dict[int, dict[str, RewardRecord]] = {}
        self.damage: list[str] = []

    def files(self, step: int) -> list[Path]:
        named = (self._run.file(str(file)) for file in step_files(self._run.folder, step))
        return [*filter(None, named)]

    def episodes(self, step: int, tag: str | None = None) -> list[Episode]:
        """Those that ended in this step, in the order in which they were asked for."""
        turns, rewards = self.turns(step, tag), self._rewards_of(step)
        unrewarded, continued = turns.keys() - rewards.keys(), set[str]()
        for later in range(step, step + LAG + 1):  # an episode may span a publish
            if not unrewarded <= continued:
                continued.update(*(one.earlier_turns for one in self._rewards_of(later).values()))
        # A prompt that was refused has its ids only in its first sample.
        prompts = {t.draw: t.prompt_hash for t in turns.values() if t.prompt_hash}
        episodes = []
        for name, last in turns.items():
            if name in continued and name not in rewards:
                continue
            reward = rewards.get(name) or RewardRecord(name)
            earlier = (self._turn(one, tag) for one in reward.earlier_turns)
            first, *rest = *filter(None, earlier), last
            prompt = first.prompt_hash or prompts.get(first.draw) or "{}-{}".format(*first.draw)
            episodes.append(Episode([first, *rest], reward, prompt))
        draws = {first.draw for (first, *_), *_ in episodes if first.sample_index}
        episodes = [
            one._replace(draw=draw) if (draw := one.turns[0].draw) in draws else one
            for one in episodes
        ]
        return sorted(
            episodes, key=lambda episode: (*episode.turns[0].draw, episode.turns[0].sample_index)
        )

    def _rewards_of(self, step: int) -> dict[str, RewardRecord]:
        if step not in self._rewards:
            file = self._run.file(str(records.rewards_path(self._run.folder, step)))
            reader = JsonlReader(DECODER.decode)
            self._rewards[step] = {record.id: record for record in reader.read(file)}
            self.damage += (f"A reward cannot be read: {line}" for line in reader.damage[:1])
        return self._rewards[step]

    def _turn(self, name: str, tag: str | None) -> Turn | None:
        step = name.partition("-")[0]
        return self.turns(int(step), tag).get(name) if step.isdecimal() else None

    def turns(self, step: int, tag: str | None) -> dict[str, Turn]:
        if (step, tag) not in self._turns:
            turns = self._turns[step, tag] = {}
            for file in self.files(step):
                found = _turns_in(file, file.stat().st_mtime_ns)
                turns.update((turn.id, turn) for turn in found if tag in (None, turn.tag))
        return self._turns[step, tag]


def read(turns: Iterable[Turn], columns: Sequence[str]) -> dict[Turn, dict[str, Any]]:
    """A column that their release did not write is left out."""

    with ThreadPoolExecutor(THREADS) as threads:
        files = threads.map(lambda some: [*each(some, columns)], _by_file(turns))
        return {turn: row for pairs in files for turn, row in pairs}


def each(turns: Iterable[Turn], columns: Sequence[str]) -> Iterator[tuple[Turn, dict[str, Any]]]:
    """The same, for more than memory would hold at once."""
    for some in _by_file(turns):
        with _opened(some[0].file) as parquet:
            table = parquet.read(columns)
        for turn in some:  # `take` would import pandas, which takes longer than all the rest
            yield turn, table.slice(turn.row, 1).to_pylist()[0]


def containing(turns: Iterable[Turn], text: str) -> Iterator[Turn]:
    """Those that have it, in any case, in their text, their label or their error's detail."""
    has_text = partial(pc.match_substring, pattern=text, ignore_case=True)
    for some in _by_file(turns):
        with _opened(some[0].file) as parquet:
            columns = parquet.read(["text", "label", "error_detail"]).columns
        found = [has_text(column).to_pylist() for column in columns]
        yield from (turn for turn in some if any(column[turn.row] for column in found))


def _by_file(turns: Iterable[Turn]) -> list[list[Turn]]:
    files = defaultdict(list)
    for turn in turns:
        files[turn.file].append(turn)
    return [*files.values()]


@lru_cache(maxsize=64)
def _turns_in(file: Path, _modified: int) -> list[Turn]:
    with _opened(file) as parquet:
        columns = parquet.read(COLUMNS).to_pydict()
        if "prompt_hash" not in columns:  # 0.1.0 wrote it
            prompts, sampled = parquet.read(["prompt_ids", "token_ids"]).columns
            columns["prompt_hash"] = [records.prompt_hash(pack(ids)) for ids in prompts.to_pylist()]
            columns["length"] = pc.list_value_length(sampled).to_pylist()
            columns.setdefault("label", [None] * len(prompts))
        rows = zip(*(columns[name] for name in COLUMNS), strict=True)
        return [Turn(file, place, *row) for place, row in enumerate(rows)]


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file) as parquet:
            yield parquet
    except (pa.ArrowException, OSError, KeyError) as error:
        raise FleetError(f"cannot read {file.name}: {describe(error)}") from error
