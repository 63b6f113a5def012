"""What Dask's clients do differently when their scheduler is a head of ours.

They tell it which errors their user has fetched, keep their futures when the connection is cut, and
once it has ended they raise the cause.
"""

import asyncio
import concurrent.futures
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import dask
import distributed.client
from dask.typing import Key
from distributed import Client, Future, as_completed
from distributed.cfexecutor import ClientExecutor
from distributed.client import FutureCancelledError, futures_of

from ..checkpoints.outcomes import MARK
from ..errors import ClusterError, ClusterFailed
from ..jobs import ends, outcome
from ..net.messages import (
    FETCHED,
    GRACE,
    GREETING,
    HEAD_FOLDER,
    IS_CALL,
    KEPT_KEYS,
    TAKE_KEPT,
    UNHANDLED,
)
from ..store.record import Launch
from . import compatibility, needed_names

#: For a head that does not answer to turn out to have ended, or to come back.
CAUSE_SECONDS = 90.0
_CONNECT_SECONDS = 10.0
#: A call may notice a lost connection so long before its client does.
_NOTICE_SECONDS = 0.1
_UNKNOWN_CAUSE = "The head no longer answers, and why is not yet known. See `mpicluster status`."
#: An error that one of these clients fetches is not handled until it calls `tell_handled`.
fetching_for_others: "WeakSet[Client]" = WeakSet()
#: Dask's own executor fetches the errors of these only to pass them on.
_of_executors: "WeakSet[Future[Any]]" = WeakSet()
#: The folder of each client's head, as the head names it.
_heads: "WeakKeyDictionary[Client, str]" = WeakKeyDictionary()
_ends: "WeakKeyDictionary[Client, _EndedDefault]" = WeakKeyDictionary()
#: Dask holds its default clients only weakly.
_defaults: list["_EndedDefault"] = []


class ClusterEnded(ClusterFailed, FutureCancelledError):
    """The cause of a cluster's end. It is also the error that Dask would have raised."""

    def __init__(self, cause: str) -> None:
        self.args = (cause,)
        self.key, self.reason, self.msg = "", "scheduler-connection-lost", cause

    def __str__(self) -> str:
        return str(self.msg)

    def __reduce__(self) -> tuple[Any, ...]:
        return ClusterEnded, (self.msg,)


class _EndedDefault:
    """Stays Dask's default client, or `.compute()` would use the threads of the login host."""

    asynchronous = False

    def __init__(self, client: Client, cause: str) -> None:
        self.cause, self.folder = cause, _heads.get(client, "")
        self.is_dismissed, self._place = False, -1
        if distributed.client._get_global_client() is client:
            self._place = distributed.client._global_client_index[0]
            distributed.client._set_global_client(self)  # type: ignore[arg-type]
            _defaults[:] = [self]
            with suppress(AttributeError), client._set_config:  # as its close would have
                pass

    @property
    def status(self) -> str:
        has_successor = distributed.client._global_client_index[0] > self._place + 1
        return "closed" if self.is_dismissed or has_successor else "failed"

    def close(self, *_: object, **__: object) -> None:
        self.is_dismissed = True

    def get(self, *_: object, **__: object) -> NoReturn:
        raise ClusterEnded(self.cause)

    def __getattr__(self, name: str) -> Any:
        if name in ("loop", "scheduler"):
            self.get()
        if not callable(getattr(Client, name, None)):
            raise AttributeError(name)
        return self.get


class ExecutorFuture(concurrent.futures.Future[Any]):
    """Its error counts against the run until it has been read from here."""

    def note_handled(self) -> None:
        raise NotImplementedError

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error is not None:
            self.note_handled()
        return error


class _OfDasksExecutor(ExecutorFuture):
    source: "Future[Any]"

    def note_handled(self) -> None:
        client, keys = self.source.client, [self.source.key]
        if client.asynchronous:  # in a callback, on the client's loop
            _tell(client, FETCHED, keys)
        else:
            with suppress(RuntimeError):  # the client's loop has closed
                client.loop.add_callback(_tell, client, FETCHED, keys)


def dismiss_ended(cluster_folder: Path) -> None:
    for default in _defaults:
        if Path(default.folder).parent == cluster_folder:
            default.close()
    # Of several clients, the last to close restores what it found, which may be another's setting.
    is_left_over = dask.config.get("scheduler", None) == "dask.distributed"
    if is_left_over and distributed.client._get_global_client() is None:
        dask.config.set(scheduler=None)


async def end(client: Client, cause: str) -> None:
    if client in _ends or client.status in ("closing", "closed"):
        return
    _ends[client] = _EndedDefault(client, cause)
    for state in client.futures.values():
        state.cancel()
        state.exception = ClusterEnded(cause)
    client.futures.clear()
    await client._close(fast=True)


def _tell_fetched(client: Client | None, keys: Iterable[Key]) -> None:
    if client is not None and client not in fetching_for_others:
        _tell(client, FETCHED, keys)


def _tell(client: Client, op: str, keys: Iterable[Key]) -> None:
    if client in _heads and client.status == "running":
        # At once, so that it is before the release of these futures, and before the client's end.
        client._send_to_scheduler_safe({"op": op, "keys": list(keys)})


async def tell_handled(client: Client, keys: list[Key]) -> None:
    _tell(client, FETCHED, keys)


# Each takes the method that it replaces.


async def _ensure_connected(method: Any, client: Client, *args: Any, **kwargs: Any) -> None:
    await method(client, *args, **kwargs)
    if client.status == "running" and (folder := client._scheduler_identity.get(HEAD_FOLDER)):
        _heads[client] = folder
        client._send_to_scheduler_safe({"op": GREETING})


async def _reconnect(method: Any, client: Client) -> None:
    """Connect again and take the futures back from the head. Dask would cancel them all."""
    if client not in _heads:
        await method(client)
        return
    client.scheduler_comm, began = None, time.monotonic()
    patience = max(CAUSE_SECONDS, client._scheduler_identity.get(GRACE) or 0)
    while client.status == "connecting":
        cause, answers = None, True  # as far as can be told with no sight of its files
        with suppress(ClusterError, OSError):
            look = getattr(client, "look_at_head", ends.of_head)  # a laptop's has its own
            cause, answers = await asyncio.to_thread(look, Path(_heads[client]))
        if not cause and answers and await _resume(client):
            return
        waited = time.monotonic() - began
        if cause or waited > patience:
            await end(client, cause or _UNKNOWN_CAUSE)
        await asyncio.sleep(min(5.0, 0.1 + waited / 20))


async def _resume(client: Client) -> bool:
    try:
        await client._ensure_connected(timeout=_CONNECT_SECONDS)
    except (OSError, asyncio.TimeoutError):
        return False
    keys = [key for key, state in client.futures.items() if state.status != "cancelled"]
    # Not at once, but after what was submitted during the cut, or the head would call that lost.
    client._send_to_scheduler({"op": TAKE_KEPT, "keys": keys, "is_back": True})
    for topic in client._event_handlers:
        client._send_to_scheduler_safe(
            {"op": "subscribe-topic", "topic": topic, "client": client.id}
        )
    return True


def recover(client: Client) -> Any:
    async def take() -> "dict[Key, Future[Any]]":
        keys = await getattr(client.scheduler, KEPT_KEYS)()
        futures: dict[Key, Future[Any]] = {key: Future(key, client) for key in keys}
        client._send_to_scheduler_safe({"op": TAKE_KEPT, "keys": list(keys), "is_back": False})
        return futures

    return client.sync(take)


async def _gather_across_cuts(method: Any, client: Client, *args: Any, **kwargs: Any) -> Any:
    while True:
        connection = client.scheduler_comm
        try:
            return await method(client, *args, **kwargs)
        except distributed.comm.CommClosedError:
            if client not in _heads:
                raise
            await asyncio.sleep(_NOTICE_SECONDS)
            while client.status == "connecting":
                await asyncio.sleep(_NOTICE_SECONDS)
            if client.status != "running" or client.scheduler_comm is connection:
                raise


async def _gather(method: Any, client: Client, futures: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return await _gather_across_cuts(method, client, futures, *args, **kwargs)
    finally:
        if client in _heads:
            given = [future for future in futures_of(futures) if future.status != "finished"]
            if any(future.status == "error" for future in given):
                _tell_fetched(client, (future.key for future in given))


def _raise_if_ended(future: "Future[Any]") -> None:
    if future.client in _ends and future.cancelled():
        raise ClusterEnded(_ends[future.client].cause)


def _next_completed(method: Any, completed: Any) -> Any:
    """Raise the cause of the cluster's end, or the loop would end as if all had been done."""
    found = method(completed)
    _raise_if_ended(found[0] if completed.with_results else found)
    return found


def _shutdown(method: Any, client: Client) -> Any:
    verdict = outcome.of_error(sys.exc_info()[1], "its driver")
    if verdict and client in _heads and client.status == "running":
        with suppress(ClusterError):  # its files cannot be seen from here
            Launch.open(Path(_heads[client])).declare(verdict)
    return method(client)


async def _fetching(method: Any, future: "Future[Any]", *args: Any, **kwargs: Any) -> Any:
    try:
        found = await method(future, *args, **kwargs)
        _raise_if_ended(future)
        return found
    finally:
        if future.status == "error" and future not in _of_executors:
            _tell_fetched(future.client, [future.key])


def _wrap_future(method: Any, executor: ClientExecutor, future: "Future[Any]") -> Any:
    if future.client not in _heads:
        return method(executor, future)
    _of_executors.add(future)
    wrapped = method(executor, future)
    wrapped.source, wrapped.__class__ = future, _OfDasksExecutor
    return wrapped


async def _retry(method: Any, client: Client, futures: Any) -> None:
    """It is a call of its own, and may overtake the word that the earlier error was fetched."""
    await method(client, futures)
    _tell(client, UNHANDLED, (future.key for future in futures_of(futures)))


def _sync(method: Any, client: Client, /, *args: Any, **kwargs: Any) -> Any:
    try:
        if client not in _ends:
            return method(client, *args, **kwargs)
    except (OSError, RuntimeError, distributed.client.CancelledError) as error:
        if isinstance(error, distributed.comm.CommClosedError) and client in _heads:
            time.sleep(_NOTICE_SECONDS)
            while client.status == "connecting":
                time.sleep(0.1)
        if client not in _ends:
            raise
    raise ClusterEnded(_ends[client].cause) from None


def _send(method: Any, client: Client, message: Any) -> None:
    if client in _ends and client.status == "closed":
        raise ClusterEnded(_ends[client].cause)
    method(client, message)


def _close(method: Any, client: Client, *args: Any, **kwargs: Any) -> Any:
    if client in _ends:
        _ends[client].close()
    return method(client, *args, **kwargs)


def _submit(method: Any, client: Client, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Dask would answer a checkpointed call with an earlier future that is still held, though an
    input file has changed since, or though its token merely cannot tell the arguments apart."""
    if getattr(getattr(func, "func", func), MARK, None) is True:
        kwargs.setdefault("pure", False)
    if client in _heads and not isinstance(kwargs.get("key"), str | None):
        with dask.annotate(**{IS_CALL: True}):
            return method(client, func, *args, **kwargs)
    return method(client, func, *args, **kwargs)


def _patch(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(method, *args, **kwargs)

    setattr(owner, name, patched)


def install() -> None:
    compatibility.require(needed_names.FOR_CLIENTS)
    _patch(Client, "_ensure_connected", _ensure_connected)
    _patch(Client, "_reconnect", _reconnect)
    _patch(Client, "_gather", _gather)
    _patch(Client, "_retry", _retry)
    _patch(Client, "_send_to_scheduler", _send)
    _patch(Client, "sync", _sync)
    _patch(Client, "close", _close)
    _patch(Client, "shutdown", _shutdown)
    _patch(ClientExecutor, "_wrap_future", _wrap_future)
    _patch(as_completed, "_get_and_raise", _next_completed)
    for name in ("submit", "map"):
        _patch(Client, name, _submit)
    for name in ("_result", "_exception", "_traceback"):
        _patch(Future, name, _fetching)
