"""A cluster as a `concurrent.futures.Executor`."""

import concurrent.futures
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client, Future


class ClusterExecutor(concurrent.futures.Executor):
    """Unlike Dask's own, it runs every call, and takes none of the keywords for itself."""

    def __init__(self, client: Client) -> None:
        self._client, self._is_shut_down = client, False
        self._pending: set[concurrent.futures.Future[Any]] = set()

    def submit(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> "concurrent.futures.Future[Any]":
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        own = self._client.submit(partial(fn, **kwargs) if kwargs else fn, *args, pure=False)
        outer: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._pending.add(outer)
        outer.add_done_callback(partial(self._note_end, [own]))
        own.add_done_callback(partial(_pass_on, outer))
        return outer

    def _note_end(self, held: "list[Future[Any]]", outer: "concurrent.futures.Future[Any]") -> None:
        own = held.pop()  # or its result would stay on the worker for as long as `outer` is held
        if outer.cancelled():
            outer.set_running_or_notify_cancel()
            with suppress(Exception):  # the cluster has ended
                own.cancel()
        self._pending.discard(outer)
        if self._is_shut_down and not self._pending:
            self._client.close()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        pending = self._pending.copy()
        for future in pending if cancel_futures else ():
            future.cancel()
        if wait:
            concurrent.futures.wait(pending)
        self._is_shut_down = True
        if wait or not self._pending:
            self._client.close()


def _pass_on(outer: "concurrent.futures.Future[Any]", own: "Future[Any]") -> None:
    with suppress(concurrent.futures.InvalidStateError):  # it has been cancelled
        try:
            value = own.result()
        except BaseException as error:
            outer.set_exception(error)
        else:
            outer.set_result(value)
