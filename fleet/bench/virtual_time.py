"""An event loop whose clock jumps to the next timer, so that deadlines cost no real time."""

import asyncio
import selectors
from collections.abc import Callable
from typing import Any


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, lifetime: float = 100_000) -> None:
        self.now = 0.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout: float | None = None) -> Any:
                if timeout is None or loop.now > lifetime:
                    loop.now = 0.0  # lets the clean-up run
                    raise AssertionError("something waits for ever")
                loop.now += timeout
                return super().select(0)

        super().__init__(Selector())

    def run_in_executor(self, _: Any, function: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        """At once, or the clock would run on while the thread works."""
        (done := self.create_future()).set_result(function(*args))
        return done

    def time(self) -> float:
        return self.now
