"""Runs the head's work in the background. Commands and files stay off the scheduler's loop."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ...base.passing import Backoff
from ...errors import ClusterError

T = TypeVar("T")


async def until_set(event: asyncio.Event, seconds: float) -> None:
    waiting = asyncio.ensure_future(event.wait())
    await asyncio.wait([waiting], timeout=seconds)
    waiting.cancel()


class Background:
    def __init__(
        self, announce: Callable[[str], None], crash: Callable[[BaseException], None]
    ) -> None:
        self.announce, self._crash = announce, crash
        self._threads = ThreadPoolExecutor(16, "mpicluster")
        self._routines: set[asyncio.Task[Any]] = set()

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def patiently(self, what: str, function: Callable[..., T], *arguments: Any) -> T:
        """As `in_thread`, but waits out a fault that passes."""
        backoff = Backoff()
        while True:
            try:
                return await self.in_thread(function, *arguments)
            except (ClusterError, OSError) as error:
                if (pause := backoff.pause_after(error)) is None:
                    raise
                if backoff.failures == 1:
                    self.announce(f"The head cannot {what} just now, and keeps trying: {error}")
            await asyncio.sleep(pause)

    def spawn(self, routine: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        """Start a routine. If it fails, the cluster is ended, or it might never end."""

        def done(task: "asyncio.Task[Any]") -> None:
            self._routines.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._crash(error)

        task = asyncio.ensure_future(routine)
        self._routines.add(task)
        task.add_done_callback(done)
        return task
