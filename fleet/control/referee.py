"""The trainer's part in the canary. Nothing can call a trainer, so it fetches its questions."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fleet.engine.canary import Probe, Scores
from fleet.errors import PublishRejected

Answer = Sequence[Sequence[float]] | str
"""The logprobs of each sequence, or why the trainer has none."""


class Question(NamedTuple):
    sequences: list[tuple[int, ...]]
    jittered: bool
    """Whether to score them with the rounding disturbed."""


class Referee:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._scores: dict[bool, dict[tuple[int, ...], Sequence[float]]] = {False: {}, True: {}}
        self._questions: asyncio.Queue[Question | None] = asyncio.Queue()
        self._answers: asyncio.Queue[Answer] = asyncio.Queue()

    @property
    def known(self) -> Scores:
        return self._scores[False]

    async def scores(self, probes: Iterable[Probe], *, jittered: bool = False) -> Scores:
        known = self._scores[jittered]
        if unknown := sorted({s.sequence for probe in probes for s in probe} - known.keys()):
            self._questions.put_nowait(Question(unknown, jittered))
            try:
                answer = await asyncio.wait_for(self._answers.get(), self._deadline)
            except TimeoutError:
                answer = f"the trainer did not score the canary within {self._deadline:.3g} s"
            if isinstance(answer, str):
                raise PublishRejected(answer)
            known.update(zip(unknown, answer, strict=True))
        return known

    async def question(self) -> Question | None:
        """None once the publish has ended."""
        return await self._questions.get()

    def answer(self, answer: Answer) -> None:
        self._answers.put_nowait(answer)

    def dismiss(self) -> None:
        self._questions.put_nowait(None)
