"""The one set-up of each kind of process: patches, log filters and Dask's configuration."""

import asyncio
import ctypes
import io
import logging
import sys
from functools import cache, partial
from typing import Any

import dask
from distributed import Client, Worker
from distributed.client import AllExit
from distributed.core import Status

from ..base.notebook import latest_cell
from ..base.notices import from_head
from ..net.keys import TCP_TIMEOUT
from . import client_patches, compatibility, tls

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _is_no_closing_noise(entry: logging.LogRecord) -> bool:
    """Closing cuts off reconnections, handshakes and heartbeats, whose tracebacks would bury the
    cause of the end, or look like it."""
    error = entry.exc_info[1] if entry.exc_info else None
    if entry.name == "distributed.client":
        return not isinstance(error, asyncio.CancelledError)
    if "scheduler during heartbeat" in str(entry.msg):
        return not any(w.status in (Status.closing, Status.closed) for w in Worker._instances)
    return "non-started TCPListener" not in str(error)


@cache
def _in_any_process() -> None:
    tls.guard_streams()
    client_patches.install()
    dask.config.update_defaults({"distributed": {"comm": {"timeouts": {"tcp": TCP_TIMEOUT}}}})
    for name in ("distributed.client", "distributed.worker", "tornado.application"):
        logging.getLogger(name).addFilter(_is_no_closing_noise)


@cache
def in_driver() -> None:
    """The head sends its notices as prints, which any client shows. Here they are logged."""
    _in_any_process()
    handlers: dict[str, Any] = Client._default_event_handlers
    show, warn = handlers["print"], handlers["warn"]

    def log_or_show(event: tuple[float, Any]) -> None:
        notice = event[1].get("mpicluster") if isinstance(event[1], dict) else None
        from_head(notice, "event") if notice else show(event)

    handlers["print"] = partial(latest_cell.run, log_or_show)
    handlers["warn"] = partial(latest_cell.run, warn)
    # After an interrupt, a gather is still under way, and then fails once for each future.
    logging.getLogger("asyncio").addFilter(
        lambda entry: not (entry.exc_info and isinstance(entry.exc_info[1], AllExit))
    )


@cache
def in_job() -> None:
    compatibility.check()
    _in_any_process()
    tls.tune()
    if isinstance(sys.stdout, io.TextIOWrapper):  # or a killed worker's last prints would be lost
        sys.stdout.reconfigure(line_buffering=True)
    dask.config.set(
        {
            # The head adds its routes behind a token, when the dashboard is first opened.
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
            "distributed.scheduler.contact-address": None,
            # Ending is the supervisor's business; these would end or fail work in the queue.
            "distributed.scheduler.idle-timeout": None,
            "distributed.scheduler.no-workers-timeout": None,
        }
    )
    if not (dask.config.get("logging", None) or dask.config.get("distributed.logging", None)):
        # At INFO, each worker writes some twenty lines to the shared file system as it starts.
        # Those stay in its memory, for get_worker_logs() and the dashboard.
        for handler in logging.getLogger("distributed").handlers:
            handler.setLevel(logging.WARNING)


def keep_freed_memory() -> None:
    """For the head. The script tells glibc to hand memory back at once, which suits workers, but
    costs a scheduler page faults for every message."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**23)
        mallopt(_M_MMAP_THRESHOLD, 2**22)
