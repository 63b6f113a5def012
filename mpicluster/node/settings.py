"""Dask's configuration inside a job."""

import logging

import dask

from . import tls


def apply() -> None:
    tls.tune()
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
