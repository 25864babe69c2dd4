"""Which of a run's episodes a view asks for, and in which order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from fleet.dashboard import stored
from fleet.dashboard.records import Counts, Row
from fleet.dashboard.stored import Episode, Turn
from fleet.runs.records import TRAIN_TAG

PAGE = 25
PAGE_OF_GROUPS = 32
MOST_STEPS, MOST_ROLLOUTS, MOST_TOKENS = 250, 1 << 16, 1 << 27
"""What one search across steps covers, so that it answers within seconds."""

Number = Annotated[int, Field(ge=1, le=10**12)]
Text = Annotated[str, Field(max_length=1000)]
Group = tuple[int, str, str, tuple[int, int] | None]
"""The step in which its episodes ended, and their tag, prompt and draw."""
Prompts = Callable[[Iterable[Turn]], Iterable[tuple[Turn, str]]]

SORTS: dict[str, Callable[[Episode], float | None]] = {
    "reward": lambda episode: episode.reward.reward,
    "advantage": lambda episode: episode.reward.advantage,
    "length": lambda episode: episode.length,
}


class Search(BaseModel):
    name: str
    step: Number | None = None
    """Without it, the latest steps up to `until`."""
    until: Number | None = None
    page: Number = 1
    whole_groups: bool = False
    sort: Literal["", "reward", "-reward", "advantage", "-advantage", "length", "-length"] = ""
    only: Literal["", "failed", "cut_off", "signal", "no_signal"] = ""
    tag: Text = ""
    replica: Text = ""
    text: Text = ""
    prompt: Text = ""
    rollout: Text = ""


def steps_to_search(rows: Sequence[Row], search: Search) -> tuple[list[int], int | None]:
    """And the latest of those that are left for another search."""
    steps, rollouts, tokens = list[int](), 0, 0
    for row in reversed(rows):
        tags = {TRAIN_TAG: Counts(row.rollouts, row.tokens), **row.tags}
        counts = [one for tag, one in tags.items() if search.tag in ("", tag) and one.rollouts]
        if counts and row.step <= (search.until or row.step):
            rollouts += sum(one.rollouts for one in counts)
            tokens += sum(one.tokens for one in counts)
            is_full = rollouts > MOST_ROLLOUTS or tokens > MOST_TOKENS or len(steps) == MOST_STEPS
            if steps and is_full:
                return steps[::-1], row.step
            steps.append(row.step)
    return steps[::-1], None


def group_of(episode: Episode) -> Group:
    return (last := episode.turns[-1]).step, last.tag, episode.prompt, episode.draw


def grouped(episodes: Iterable[Episode]) -> dict[Group, list[Episode]]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[group_of(episode)].append(episode)
    return groups


def rewards_of(group: Iterable[Episode]) -> list[float]:
    return [episode.reward.reward for episode in group if episode.reward.reward is not None]


def select(groups: Iterable[list[Episode]], search: Search, prompts_of: Prompts) -> list[Episode]:
    """Failed ones come first, unless a sort is asked for or one prompt is followed."""
    if search.only in ("signal", "no_signal"):
        sizes = ((group, len({*rewards_of(group)})) for group in groups)
        groups = (g for g, size in sizes if (size > 1 if search.only == "signal" else size == 1))
    episodes = [episode for group in groups for episode in group if _fits(episode, search)]
    if search.text:
        episodes = _containing(episodes, search.text, prompts_of)
    if value := SORTS.get(search.sort.removeprefix("-")):
        sign = -1 if search.sort.startswith("-") else 1
        return sorted(episodes, key=lambda one: (value(one) is None, sign * (value(one) or 0)))
    return episodes if search.prompt else sorted(episodes, key=lambda episode: not episode.error)


def _fits(episode: Episode, search: Search) -> bool:
    return (
        search.prompt in ("", episode.prompt)
        and (not search.rollout or any(turn.id == search.rollout for turn in episode.turns))
        and (not search.replica or any(turn.replica == search.replica for turn in episode.turns))
        and (search.only != "failed" or bool(episode.error))
        and (search.only != "cut_off" or episode.turns[-1].finish_reason == "length")
    )


def _containing(episodes: list[Episode], text: str, prompts_of: Prompts) -> list[Episode]:
    """In what the model wrote or was given, or in an error. Each prompt is decoded once."""
    wanted = text.casefold()
    turns = set(stored.containing((turn for episode in episodes for turn in episode.turns), text))
    lasts = {episode.turns[-1].prompt_hash: episode.turns[-1] for episode in episodes}
    texts = prompts_of(turn for name, turn in lasts.items() if name)
    prompts = {turn.prompt_hash for turn, said in texts if wanted in said.casefold()}
    return [
        episode
        for episode in episodes
        if (episode.turns[-1].prompt_hash or episode.prompt) in prompts
        or not turns.isdisjoint(episode.turns)
        or wanted in (episode.reward.reward_error or "").casefold()
    ]


def paged(episodes: list[Episode], *, whole_groups: bool) -> list[list[Episode]]:
    """With `whole_groups`, only a group that is larger than a page is cut."""
    size, pages = PAGE_OF_GROUPS if whole_groups else PAGE, [list[Episode]()]
    for run in ([*run] for _, run in groupby(episodes, group_of if whole_groups else id)):
        for start in range(0, len(run), size):
            if len(pages[-1]) + len(part := run[start : start + size]) > size:
                pages.append([])
            pages[-1] += part
    return pages
