"""This process's Dask clients. Holds the driver's every use of a Client's private names."""

import asyncio
import os
import sys
from collections.abc import Iterable
from typing import Any

from ..base.notices import logger
from ..store.record import Record

_CLIENT_CONSTRUCTOR = ("distributed.client", "__init__")


def _all() -> list[Any]:
    """Return this process's clients, without importing `distributed` if nobody has."""
    client_class = getattr(sys.modules.get("distributed.client"), "Client", None)
    return list(client_class._instances) if client_class else []


def of(record: Record) -> list[Any]:
    """Return the cluster's open clients, however they were given its address."""
    open_clients = [c for c in _all() if c.scheduler and c.status in ("running", "connecting")]
    if not open_clients:
        return []
    addresses = {endpoint.address for endpoint in record.head().endpoints}
    # One that has closed meanwhile has no scheduler.
    return [c for c in open_clients if getattr(c.scheduler, "address", None) in addresses]


def _loop_here() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def on_io_thread() -> bool:
    """Return whether a client's loop runs here. In a notebook, the user's code has a loop too."""
    loop = _loop_here()
    return loop is not None and any(
        client.status != "closed" and getattr(client.loop, "asyncio_loop", None) is loop
        for client in _all()
    )


def asking() -> tuple[Any, bool]:
    """The client, if it is one that has called the member of a cluster that calls this; and
    whether that client is asynchronous."""
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") != _CLIENT_CONSTRUCTOR[0]:
        return None, False
    client = frame.f_locals["self"]
    is_new = frame.f_code.co_name == _CLIENT_CONSTRUCTOR[1]
    return client, bool(frame.f_locals["asynchronous"] if is_new else client._asynchronous)


def hand_over_futures(clients: Iterable[Any]) -> list[str]:
    """Returns marks, which the head knows once it has all that was submitted before."""
    marks = []
    for client in clients:
        marks.append(os.urandom(8).hex())
        client._send_to_scheduler({"op": "mpicluster-hold", "mark": marks[-1]})
    return marks


def close(clients: Iterable[Any]) -> None:
    """Close them, or they would try to reconnect, and log that they cannot."""
    for client in clients:
        if client.asynchronous:
            client.loop.add_callback(client._close)
        elif client.status in ("running", "connecting"):
            try:
                client.close(timeout=2)
            except (TimeoutError, asyncio.TimeoutError):
                continue  # its scheduler is past answering, and is about to be stopped
            except Exception as error:  # which must not keep the job from being stopped
                if client.status != "closed":  # else its owner has closed it at the same moment
                    logger.warning(f"a client did not close: {error!r}")


def end(clients: Iterable[Any], cause: str) -> None:
    """Make them raise the cause from now on."""
    for client in clients:
        from . import client_patches

        client.loop.add_callback(client_patches.end, client, cause)


def dismiss_ended(record: Record) -> None:
    """Let Dask compute without this cluster again."""
    if patches := sys.modules.get(f"{__package__}.client_patches"):
        patches.dismiss_ended(record.folder)
