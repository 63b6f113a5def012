"""The head's one HTTP application: behind mutual TLS, and a token for every route."""

import hmac
import json
from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Scheduler
from distributed.http.routing import RoutingApplication
from tornado import web
from tornado.httputil import HTTPServerRequest

from .. import control, keys
from ..errors import ClusterError
from ..record import Record

Answer = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


class _Control(web.RequestHandler):
    def initialize(self, answer: Answer) -> None:
        self._answer = answer

    async def post(self) -> None:
        try:
            self.write(await self._answer(json.loads(self.request.body)))
        except ClusterError as error:
            self.write({"error": str(error)})


class Gate(RoutingApplication):
    def __init__(self, scheduler: Scheduler, record: Record, answer: Answer) -> None:
        super().__init__([(control.ROUTE, _Control, {"answer": answer})])
        self._expected = f"token {keys.token(record)}".encode()

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> Any:
        if hmac.compare_digest(request.headers.get("Authorization", "").encode(), self._expected):
            return super().find_handler(request, **kwargs)
        return self.get_handler_delegate(request, web.ErrorHandler, {"status_code": 403})
