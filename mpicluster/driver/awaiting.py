"""Keeps a handle's waits off the event loop from which it is used."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from ..engine import clients
from ..errors import ClusterError
from .waiting import Goal

T = TypeVar("T")


class Done:
    """What is done already, for code that awaits it, as `Client.shutdown()` does with `close()`.
    A notebook shows nothing for it."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()

    def _ipython_display_(self) -> None:
        pass

    def __repr__(self) -> str:
        return ""


def in_thread(function: Callable[[], T]) -> Awaitable[T]:
    """Start the function in a thread at once, whether or not its result is awaited."""
    return asyncio.get_running_loop().run_in_executor(None, function)


async def wait_in_thread(wait: Callable[[Goal], object], goal: Goal) -> None:
    """Wait for the goal in a thread of its own, until the caller is cancelled.

    A wait for a queue may take days, so it holds neither a thread of the loop's small pool nor the
    interpreter's exit.
    """
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()
    given_up = threading.Event()

    def run() -> None:
        try:
            wait(lambda *seen: given_up.is_set() or goal(*seen))
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="mpicluster", daemon=True).start()
    try:
        await asyncio.wrap_future(outcome)
    finally:
        given_up.set()


class Loops:
    """Knows where a handle must not block: on a client's loop, and on one that has awaited it. A
    running loop is not enough to tell, since in a notebook all code runs in one."""

    def __init__(self) -> None:
        self._awaited_on: Any = None
        self._looking: threading.Thread | None = None
        #: For each asynchronous client that connects: its timeout, and then why it cannot.
        self.timeouts: weakref.WeakKeyDictionary[Any, float | None] = weakref.WeakKeyDictionary()
        self.errors: weakref.WeakKeyDictionary[Any, Exception] = weakref.WeakKeyDictionary()

    def note(self) -> None:
        """Remember that the running loop has awaited the handle."""
        self._awaited_on = asyncio.get_running_loop()

    def is_here(self) -> bool:
        """Whether the caller runs on a loop that must not be blocked."""
        with suppress(RuntimeError):
            return asyncio.get_running_loop() is self._awaited_on or clients.on_io_thread()
        return False

    def look_aside(self, look: Callable[[], object]) -> None:
        """Look in a thread, so that the next look on this loop finds a fresh answer."""

        def run() -> None:
            with suppress(ClusterError, OSError):  # that next look meets it too
                look()

        if not (self._looking and self._looking.is_alive()):
            self._looking = threading.Thread(target=run, name="mpicluster", daemon=True)
            self._looking.start()

    async def connect(self, client: Any, find: Callable[[float | None], Awaitable[None]]) -> None:
        """Wait for an asynchronous client, and keep any error for when it next reads the address.

        A client swallows what this raises, but not what the address does.
        """
        if client in self.timeouts:
            try:
                await find(self.timeouts.pop(client))
            except Exception as error:
                self.errors[client] = error
                await client.close()
