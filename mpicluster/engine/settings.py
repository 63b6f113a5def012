"""Dask's configuration inside a job."""

import ctypes
import logging

import dask

from . import tls

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _is_no_late_handshake(entry: logging.LogRecord) -> bool:
    """One that ends after its listener has closed would look like the cause of the job's end."""
    return not (entry.exc_info and "non-started TCPListener" in str(entry.exc_info[1]))


def apply() -> None:
    tls.tune()
    logging.getLogger("tornado.application").addFilter(_is_no_late_handshake)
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
        logging.getLogger("distributed").setLevel(logging.WARNING)


def keep_freed_memory() -> None:
    """For the head. The script tells glibc to hand memory back at once, which suits workers, but
    costs a scheduler page faults for every message."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**23)
        mallopt(_M_MMAP_THRESHOLD, 2**22)
