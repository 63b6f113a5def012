"""Dask's pages, added to the head when the first is asked for: bokeh takes seconds to import,
and memory that most clusters never need to spend."""

import asyncio
import os
from importlib import import_module

import dask
from distributed import Scheduler
from distributed.http.routing import RoutingApplication
from distributed.http.utils import get_handlers

#: Dask's default, less the proxy to the workers' pages, which do not exist.
ROUTES = [
    "distributed.http.scheduler.prometheus",
    "distributed.http.scheduler.info",
    "distributed.http.scheduler.json",
    "distributed.http.health",
    "distributed.http.statics",
]
_BOKEH = "distributed.scheduler.dashboard.bokeh-application"


def _import(scheduler: Scheduler) -> None:
    for name in ROUTES:
        import_module(name)
    import_module("distributed.dashboard.scheduler").template_variables(scheduler)  # looks for GPUs


async def install(application: RoutingApplication, scheduler: Scheduler) -> None:
    await asyncio.to_thread(_import, scheduler)  # the scheduler goes on meanwhile
    from distributed.dashboard.scheduler import connect

    from ...engine import info_pages

    info_pages.keep_statics_below_prefix()
    # Behind a proxy any Origin may be right. A foreign page cannot read a session that we signed,
    # and so cannot open a websocket with the user's cookie.
    options = {"allow_websocket_origin": ["*"], "sign_sessions": True, "secret_key": os.urandom(32)}
    with dask.config.set({_BOKEH: dask.config.get(_BOKEH) | options}):
        connect(application, scheduler.http_server, scheduler)
    application.add_handlers(r".*", get_handlers(scheduler, ROUTES))
