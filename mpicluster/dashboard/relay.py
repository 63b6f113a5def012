"""Carries a browser's connections from this host's loopback to the head, over our TLS."""

import asyncio
import re
import socket
import time
from contextlib import closing, suppress
from http import HTTPStatus
from urllib.parse import urlencode

from tornado.httputil import (
    HTTPHeaders,
    HTTPInputError,
    HTTPServerRequest,
    parse_request_start_line,
)

from ..base.notices import logger
from ..base.states import JobState
from ..errors import ClusterError
from ..jobs.tracker import HEARTBEAT, Tracker
from ..net import control, keys
from ..store.formats import Endpoint
from ..store.record import Record
from .access import PARAMETER, REFUSAL, Access

#: For a caller to show its token. Until then it costs the head nothing.
GREETING_SECONDS = 30
WATCH_PERIOD = 1.0
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def parse(greeting: bytes) -> HTTPServerRequest | None:
    line, _, headers = greeting.decode("latin1").partition("\r\n")
    with suppress(HTTPInputError, ValueError):
        start = parse_request_start_line(line)
        return HTTPServerRequest(start_line=start, headers=HTTPHeaders.parse(headers))
    return None


def _page(status: HTTPStatus, text: str, more_headers: str = "") -> bytes:
    body = text.encode(errors="replace")
    return (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n{more_headers}\r\n"
    ).encode("latin1") + body


def _redirection(access: Access, request: HTTPServerRequest, page: str | None) -> str | None:
    """Relative, so that it fits the prefix that a proxy has stripped."""
    if page is None and "text/html" in request.headers.get("Accept", ""):
        up = "../" * (request.path.count("/") - 1)
        return f"./{up}{access.folder}{request.uri}"
    return {"": f"./{access.folder}/status", "/": "./status", None: None}.get(page)


def _for_head(access: Access, request: HTTPServerRequest, page: str) -> bytes:
    """The connection serves this one request, so that each is checked and has its folder cut."""
    page = re.sub(r"^/status(?=/(?!ws$).)", "", page)  # the sidebar takes the link for a folder
    rest = {key: values for key, values in request.query_arguments.items() if key != PARAMETER}
    target = f"{page}?{urlencode(rest, doseq=True)}".removesuffix("?")
    headers = request.headers.copy()
    headers.pop("Referer", None)  # bokeh would copy it into its page
    headers["Authorization"] = f"token {access.token}"
    if headers.get("Upgrade", "").lower() != "websocket":
        headers["Connection"] = "close"
    lines = [f"{request.method} {target} HTTP/1.1", *map(": ".join, headers.get_all()), "", ""]
    return "\r\n".join(lines).encode("latin1")


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError):  # either side may hang up at any time
        while data := await source.read(2**16):
            sink.write(data)
            await sink.drain()


class Relay:
    def __init__(self, record: Record) -> None:
        self._record, self._access = record, Access(record)
        self._context = keys.context(record, server=False)
        self._endpoint: Endpoint | None = None
        # The loop holds a task only weakly.
        self._visits: set[asyncio.Task[None]] = set()

    def welcome(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._visits.add(visit := asyncio.create_task(self._serve(reader, writer)))
        visit.add_done_callback(self._visits.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            try:
                greeting = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), GREETING_SECONDS)
            except (OSError, EOFError, asyncio.TimeoutError, asyncio.LimitOverrunError):
                return
            access, request = self._access, parse(greeting)
            page = access.page_below_folder(request) if request else None
            if request is None or (page is None and not access.admits(request)):
                writer.write(_page(HTTPStatus.FORBIDDEN, REFUSAL))
                return
            if location := _redirection(access, request, page):
                writer.write(_page(HTTPStatus.FOUND, "", f"Location: {location}\r\n"))
                return
            try:
                from_head, to_head = await self._connect()
            except (OSError, ClusterError, asyncio.TimeoutError) as error:
                self._endpoint = None
                why = str(error) or "it is busy"
                writer.write(_page(HTTPStatus.BAD_GATEWAY, f"The head does not answer: {why}\n"))
                return
            to_head.write(_for_head(access, request, page or request.path))
            await asyncio.gather(_copy(reader, to_head), _copy(from_head, writer))

    def _find_head(self) -> Endpoint:
        return control.reachable(self._record, self._record.head().endpoints, 30)

    async def _connect(self) -> Streams:
        self._endpoint = endpoint = self._endpoint or await asyncio.to_thread(self._find_head)
        opening = asyncio.open_connection(endpoint.host, endpoint.http_port, ssl=self._context)
        return await asyncio.wait_for(opening, 30)


def _outlast_head(record: Record) -> None:
    """Its files tell of most ends. Only a head that falls silent costs a batch command."""
    launch, tracker = record.launches()[0], Tracker(record)
    beat, heard_at, complaint = None, time.monotonic(), None
    while True:
        try:
            if launch.exit() or launch.verdict() or not record.folder.exists():
                return
            if (head := record.head()).beat != beat:
                beat, heard_at = head.beat, time.monotonic()
            is_silent = time.monotonic() - heard_at > 3 * HEARTBEAT
            if is_silent and all(view.state is JobState.ENDED for view in tracker.look().jobs[:1]):
                return
        except (OSError, ClusterError) as error:  # the file system may come back
            if time.monotonic() - heard_at > 600:
                raise
            if str(error) != complaint:
                logger.warning(complaint := str(error))
        time.sleep(WATCH_PERIOD)


async def serve(record: Record, listener: socket.socket) -> None:
    """Until the head's job has ended."""
    with closing(await asyncio.start_server(Relay(record).welcome, sock=listener)):
        await asyncio.to_thread(_outlast_head, record)
