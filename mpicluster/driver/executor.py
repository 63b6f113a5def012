"""A cluster as a `concurrent.futures.Executor`."""

import atexit
import concurrent.futures
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client, Future

from ..engine import client_patches, clients


class _Call(client_patches.ExecutorFuture):
    def __init__(self, on_handled: Callable[["_Call"], None]) -> None:
        super().__init__()
        self._on_handled = on_handled
        #: It is done, and its callbacks have run.
        self.is_over = threading.Event()

    def note_handled(self) -> None:
        self._on_handled(self)

    def cancel(self) -> bool:
        """`map` cancels the other calls once it has raised the error of one."""
        self.note_handled()
        return super().cancel()


class ClusterExecutor(concurrent.futures.Executor):
    """Unlike Dask's own, it runs every call, and takes none of the keywords for itself."""

    def __init__(self, client: Client) -> None:
        self._client, self._is_shut_down = client, False
        self._pending: dict[_Call, Future[Any]] = {}
        self._unhandled: dict[_Call, Future[Any]] = {}
        client_patches.fetching_for_others.add(client)
        atexit.register(self._close)  # or its last word to the head may stay unsent

    def submit(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> "concurrent.futures.Future[Any]":
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        own = self._client.submit(partial(fn, **kwargs) if kwargs else fn, *args, pure=False)
        call = _Call(self._note_handled)
        self._pending[call] = own
        call.add_done_callback(self._note_cancel)
        own.add_done_callback(partial(self._pass_on, call))
        return call

    def _pass_on(self, call: _Call, own: "Future[Any]") -> None:
        with suppress(concurrent.futures.InvalidStateError):  # it has been cancelled
            try:
                value = own.result()
            except BaseException as error:
                if own.status == "error" and not call.cancelled():
                    self._unhandled[call] = own
                call.set_exception(error)
            else:
                call.set_result(value)
        self._note_end(call)

    def _note_handled(self, call: _Call) -> None:
        if own := self._unhandled.get(call):
            with suppress(Exception):  # the cluster has ended
                self._client.sync(client_patches.tell_handled, self._client, [own.key])
            self._unhandled.pop(call, None)
            self._close_if_done()

    def _note_cancel(self, call: Any) -> None:
        if call.cancelled():
            call.set_running_or_notify_cancel()
            with suppress(Exception):  # the cluster, or the call, has ended
                self._pending[call].cancel()
            self._note_end(call)

    def _note_end(self, call: _Call) -> None:
        self._pending.pop(call, None)
        call.is_over.set()
        self._close_if_done()

    def _close_if_done(self) -> None:
        if self._is_shut_down and not (self._pending or self._unhandled):
            self._close()

    def _close(self) -> None:
        atexit.unregister(self._close)
        clients.close([self._client])

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        pending = list(self._pending)
        for call in pending if cancel_futures else ():
            call.cancel()
        for call in pending if wait else ():
            call.is_over.wait()
        self._is_shut_down = True
        self._close_if_done()
