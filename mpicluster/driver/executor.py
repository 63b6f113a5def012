"""A cluster as a `concurrent.futures.Executor`."""

import concurrent.futures
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client, Future

from ..engine.client_patches import tell_unhandled


class _Call(concurrent.futures.Future[Any]):
    """Says when its caller has dealt with its error, which until then counts against the run."""

    def __init__(self, on_handled: Callable[["_Call"], None]) -> None:
        super().__init__()
        self._on_handled = on_handled

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._on_handled(self)
        return error

    def cancel(self) -> bool:
        """`map` cancels the other calls once it has raised the error of one."""
        self._on_handled(self)
        return super().cancel()


class ClusterExecutor(concurrent.futures.Executor):
    """Unlike Dask's own, it runs every call, and takes none of the keywords for itself."""

    def __init__(self, client: Client) -> None:
        self._client, self._is_shut_down = client, False
        self._pending: dict[_Call, Future[Any]] = {}
        self._unhandled: dict[_Call, Future[Any]] = {}

    def submit(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> "concurrent.futures.Future[Any]":
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        own = self._client.submit(partial(fn, **kwargs) if kwargs else fn, *args, pure=False)
        call = _Call(self._note_handled)
        self._pending[call] = own
        call.add_done_callback(self._note_end)
        own.add_done_callback(partial(self._pass_on, call))
        return call

    def _pass_on(self, call: _Call, own: "Future[Any]") -> None:
        with suppress(concurrent.futures.InvalidStateError):  # it has been cancelled
            try:
                value = own.result()
            except BaseException as error:
                if own.status == "error" and not call.cancelled():
                    self._unhandled[call] = own
                    with suppress(Exception):  # the cluster has ended
                        self._client.sync(tell_unhandled, self._client, [own.key])
                call.set_exception(error)
            else:
                call.set_result(value)

    def _note_handled(self, call: _Call) -> None:
        if own := self._unhandled.pop(call, None):
            with suppress(Exception):  # the cluster has ended
                own.exception()
            self._close_if_done()

    def _note_end(self, call: Any) -> None:
        own = self._pending.pop(call)
        if call.cancelled():
            call.set_running_or_notify_cancel()
            with suppress(Exception):  # the cluster has ended
                own.cancel()
        self._close_if_done()

    def _close_if_done(self) -> None:
        if self._is_shut_down and not (self._pending or self._unhandled):
            self._client.close()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        pending = list(self._pending)
        for call in pending if cancel_futures else ():
            call.cancel()
        if wait:
            concurrent.futures.wait(pending)
        self._is_shut_down = True
        self._close_if_done()
