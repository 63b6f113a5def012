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
    split_host_and_port,
)

from ..base.notices import logger
from ..base.states import JobState
from ..errors import ClusterError
from ..jobs.tracker import HEARTBEAT, Tracker
from ..net import control, keys
from ..store.formats import Endpoint
from ..store.record import Record
from . import peers
from .access import PARAMETER, REFUSAL, Access

#: For a caller to show its token. Until then it costs the head nothing.
GREETING_SECONDS = 30
WATCH_PERIOD = 1.0
OWNER_ONLY = (
    "This link is from a notebook, so it opens only from the account that owns the cluster. "
    "In a terminal, `mpicluster dashboard` gives one that opens from any.\n"
)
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


def _redirection(access: Access, request: HTTPServerRequest) -> str | None:
    """Return where to send a browser that is not yet at a page below the token's folder.

    The address is relative, so that it fits the prefix that a proxy has stripped.
    """
    page = access.page_below_folder(request)
    if page is None and "text/html" in request.headers.get("Accept", ""):
        up = "../" * (request.path.count("/") - 1)
        return f"./{up}{access.folder}{request.uri}"
    if page == "":
        return f"./{access.folder}/status"
    if page == "/":
        return "./status"
    return None


async def _is_from_owner(request: HTTPServerRequest, writer: asyncio.StreamWriter) -> bool:
    listener = writer.get_extra_info("sockname")
    name, port = split_host_and_port(request.host)
    if port == listener[1] and name not in ("localhost", listener[0]):
        return False  # a foreign page in the owner's browser, whose name now points here
    peer = writer.get_extra_info("peername")
    if peer is None:  # it has hung up
        return False
    return await asyncio.to_thread(peers.is_own_account, peer, listener)


def _for_head(access: Access, request: HTTPServerRequest, page: str) -> bytes:
    """Rewrite a request for the head, which then closes, so that the next is checked here too."""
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
        self._record = record
        self._anyones = Access(record)
        self._owners = Access(record, owner_only=True)
        self._context = keys.context(record, server=False)
        self._endpoint: Endpoint | None = None
        # The loop holds a task only weakly.
        self._visits: set[asyncio.Task[None]] = set()

    def welcome(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        visit = asyncio.create_task(self._serve(reader, writer))
        self._visits.add(visit)
        visit.add_done_callback(self._visits.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            try:
                greeting = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), GREETING_SECONDS)
            except (OSError, EOFError, asyncio.TimeoutError, asyncio.LimitOverrunError):
                return
            request = parse(greeting)
            access = self._offered(request) if request else None
            if request is None or access is None:
                writer.write(_page(HTTPStatus.FORBIDDEN, REFUSAL))
                return
            if access is self._owners and not await _is_from_owner(request, writer):
                writer.write(_page(HTTPStatus.FORBIDDEN, OWNER_ONLY))
                return
            location = _redirection(access, request)
            if location:
                writer.write(_page(HTTPStatus.FOUND, "", f"Location: {location}\r\n"))
                return
            page = access.page_below_folder(request) or request.path
            await self._carry(_for_head(self._anyones, request, page), reader, writer)

    def _offered(self, request: HTTPServerRequest) -> Access | None:
        for access in (self._anyones, self._owners):
            if access.admits(request):
                return access
        return None

    async def _carry(
        self, greeting: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            from_head, to_head = await self._connect()
        except (OSError, ClusterError, asyncio.TimeoutError) as error:
            self._endpoint = None
            why = str(error) or "it is busy"
            writer.write(_page(HTTPStatus.BAD_GATEWAY, f"The head does not answer: {why}\n"))
            return
        to_head.write(greeting)
        await asyncio.gather(_copy(reader, to_head), _copy(from_head, writer))

    def _find_head(self) -> Endpoint:
        return control.reachable(self._record, self._record.head().endpoints, 30)

    async def _connect(self) -> Streams:
        if self._endpoint is None:
            self._endpoint = await asyncio.to_thread(self._find_head)
        endpoint = self._endpoint
        opening = asyncio.open_connection(endpoint.host, endpoint.http_port, ssl=self._context)
        return await asyncio.wait_for(opening, 30)


def _outlast_head(record: Record) -> None:
    """Return once the head's job has ended. Only a head that falls silent costs a batch command."""
    launch = record.launches()[0]
    tracker = Tracker(record)
    beat = None
    heard_at = time.monotonic()
    complaint = None
    while True:
        try:
            if launch.exit() or launch.verdict() or not record.folder.exists():
                return
            head = record.head()
            if head.beat != beat:
                beat, heard_at = head.beat, time.monotonic()
            is_silent = time.monotonic() - heard_at > 3 * HEARTBEAT
            if is_silent and all(view.state is JobState.ENDED for view in tracker.look().jobs[:1]):
                return
        except (OSError, ClusterError) as error:  # the file system may come back
            if time.monotonic() - heard_at > 600:
                raise
            if str(error) != complaint:
                complaint = str(error)
                logger.warning(complaint)
        time.sleep(WATCH_PERIOD)


async def serve(record: Record, listener: socket.socket) -> None:
    """Relay the listener's connections until the head's job has ended."""
    with closing(await asyncio.start_server(Relay(record).welcome, sock=listener)):
        await asyncio.to_thread(_outlast_head, record)
