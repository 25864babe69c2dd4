"""An event loop whose clock jumps to the next timer, so that deadlines cost no real time."""

import asyncio
import selectors

LIFETIME = 100_000


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if timeout is None or loop.now > LIFETIME:
                    loop.now = 0.0  # lets the clean-up run
                    raise AssertionError("something waits for ever")
                loop.now += timeout
                return super().select(0)

        super().__init__(Selector())

    def run_in_executor(self, _, function, *args):
        """At once, or the clock would run on while the thread works."""
        (done := self.create_future()).set_result(function(*args))
        return done

    def time(self):
        return self.now
