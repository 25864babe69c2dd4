"""The trainer's part in the canary. Nothing can call a trainer, so it fetches its questions."""

import asyncio
from collections.abc import Iterable, Sequence

from fleet.engine.canary import Scores
from fleet.errors import PublishRejected

Question = list[tuple[int, ...]]
Answer = Sequence[Sequence[float]] | str
"""The logprobs of each sequence, or why the trainer has none."""


class Referee:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._scores: dict[tuple[int, ...], Sequence[float]] = {}
        self._questions: asyncio.Queue[Question | None] = asyncio.Queue()
        self._answers: asyncio.Queue[Answer] = asyncio.Queue()

    async def scores(self, sequences: Iterable[tuple[int, ...]]) -> Scores:
        if question := sorted(set(sequences) - self._scores.keys()):
            self._questions.put_nowait(question)
            try:
                answer = await asyncio.wait_for(self._answers.get(), self._deadline)
            except TimeoutError:
                answer = f"the trainer did not score the canary within {self._deadline:.3g} s"
            if isinstance(answer, str):
                raise PublishRejected(answer)
            self._scores.update(zip(question, answer, strict=True))
        return self._scores

    async def question(self) -> Question | None:
        """None once the publish has ended."""
        return await self._questions.get()

    def answer(self, answer: Answer) -> None:
        self._answers.put_nowait(answer)

    def dismiss(self) -> None:
        self._questions.put_nowait(None)
