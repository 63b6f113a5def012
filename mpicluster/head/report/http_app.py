"""The head's one HTTP application: behind mutual TLS, and a token for every route."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Scheduler
from distributed.http.routing import RoutingApplication
from tornado import web
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest

from ...base import records
from ...base.notices import logger
from ...dashboard.access import PARAMETER, REFUSAL, Access, is_same
from ...errors import ClusterError
from ...net import control, keys
from ...net.messages import FromDriver, Reply
from ...store.record import Record
from . import dashboard_pages

Answer = Callable[[FromDriver], Awaitable[Reply]]


class _Control(web.RequestHandler):
    def initialize(self, answer: Answer) -> None:
        self._answer = answer

    async def post(self) -> None:
        try:
            source = "The call is from a newer version than this head, or"
            message: FromDriver = records.check(json.loads(self.request.body), FromDriver, source)
            self.write(records.plain(await self._answer(message)))
        except ClusterError as error:
            self.write(records.plain(Reply(str(error))))


class _Refuse(web.RequestHandler):
    def initialize(self, status: int, text: str) -> None:
        self._refusal = status
        self._text = text

    def prepare(self) -> None:
        self.set_status(self._refusal)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(self._text)


class _Deferred(HTTPMessageDelegate):
    """Holds a request until there is a handler for it."""

    def __init__(self, handler: Awaitable[HTTPMessageDelegate]) -> None:
        self._coming = handler
        self._handler = HTTPMessageDelegate()

    async def headers_received(self, start_line: Any, headers: Any) -> None:
        self._handler = await self._coming
        preparing = self._handler.headers_received(start_line, headers)
        if preparing is not None:
            await preparing

    def data_received(self, chunk: bytes) -> Awaitable[None] | None:
        return self._handler.data_received(chunk)

    def finish(self) -> None:
        self._handler.finish()

    def on_connection_close(self) -> None:
        self._handler.on_connection_close()


class HttpApp(RoutingApplication):
    def __init__(self, scheduler: Scheduler, record: Record, answer: Answer) -> None:
        super().__init__([(control.ROUTE, _Control, {"answer": answer})])
        self._scheduler = scheduler
        self._access = Access(record)
        self._owner = f"token {keys.token(record)}"
        self._installing: asyncio.Future[str | None] | None = None

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> Any:
        is_owner = is_same(request.headers.get("Authorization", ""), self._owner)
        if request.path == control.ROUTE:
            return super().find_handler(request) if is_owner else self._refuse(request)
        if not (is_owner or self._access.admits(request)):
            return self._refuse(request)
        # bokeh would copy these into its page, and tornado the address into the job's log.
        for name in ("Cookie", "Authorization"):
            request.headers.pop(name, None)
        for arguments in (request.arguments, request.query_arguments):
            arguments.pop(PARAMETER, None)
        request.uri = request.path
        return _Deferred(self._find_page(request))

    def log_request(self, handler: web.RequestHandler) -> None:
        """No access log: a refused address may hold a token, and faults are logged anyway."""

    def _refuse(self, request: HTTPServerRequest, status: int = 403, text: str = REFUSAL) -> Any:
        return self.get_handler_delegate(request, _Refuse, {"status": status, "text": text})

    async def _find_page(self, request: HTTPServerRequest) -> Any:
        if self._installing is None:
            self._installing = asyncio.ensure_future(self._install())
        failure = await self._installing
        if failure:
            return self._refuse(request, 503, failure)
        return super().find_handler(request)

    async def _install(self) -> str | None:
        """Add Dask's pages, or return why they cannot be added."""
        try:
            await dashboard_pages.install(self, self._scheduler)
        except Exception as error:  # the work can go on
            logger.exception("The dashboard cannot be loaded")
            return f"The head cannot load the dashboard, which needs bokeh: {error!r}\n"
        return None
