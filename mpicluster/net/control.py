"""Speaks to a running head. An order is stored first, so this only spares the wait for a file to
show on another host, and gives an answer."""

import json
import os
import queue
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPException, HTTPSConnection

from ..base import records
from ..errors import ClusterError, Unanswered
from ..store.formats import Endpoint, Order
from ..store.record import Record
from . import keys, openssl
from .messages import Delivery, FromDriver, Reply

ROUTE = "/mpicluster"
CONNECT_TIMEOUT = 5.0


def _connect(record: Record, endpoint: Endpoint, timeout: float) -> HTTPSConnection:
    context = keys.context(record, server=False)
    connection = HTTPSConnection(
        endpoint.host, endpoint.http_port, timeout=timeout, context=context
    )
    connection.connect()
    return connection


def reachable(
    record: Record, endpoints: Sequence[Endpoint], timeout: float = CONNECT_TIMEOUT
) -> Endpoint:
    """The first of the head's addresses to prove that it is our head. All are tried at once, as
    packets to a fabric that this host lacks may just vanish."""
    results: queue.SimpleQueue[Endpoint | str] = queue.SimpleQueue()

    def attempt(endpoint: Endpoint) -> None:
        try:
            _connect(record, endpoint, timeout).close()
            results.put(endpoint)
        except OSError as error:
            results.put(f"{endpoint.host} ({endpoint.interface}): {error}")

    for endpoint in endpoints:
        threading.Thread(target=attempt, args=(endpoint,), daemon=True).start()
    failures = []
    for _ in endpoints:
        if not isinstance(result := results.get(), str):
            return result
        failures.append(result)
    tried = "; ".join(failures) or "it has not started"
    raise Unanswered(f"The head cannot be reached from {os.uname().nodename}: {tried}")


def call(record: Record, message: FromDriver, timeout: float = 10) -> Reply:
    endpoints = record.head().endpoints
    if len(endpoints) != 1:
        endpoints = [reachable(record, endpoints, min(timeout, CONNECT_TIMEOUT))]
    headers = {"Authorization": f"token {keys.token(record)}"}
    try:
        with closing(_connect(record, endpoints[0], timeout)) as connection:
            connection.request("POST", ROUTE, records.to_json(message).encode(), headers)
            reply: Reply = records.check(json.load(connection.getresponse()), Reply, "Its reply")
    except (OSError, HTTPException, ValueError) as error:
        openssl.forget_errors()
        raise Unanswered(f"The head did not answer: {error}") from None
    if reply.error:
        raise ClusterError(reply.error)
    return reply


def deliver(record: Record, name: str, order: Order, timeout: float = 10) -> bool:
    """Whether the head has it now. Otherwise it reads the stored order when it can."""
    with suppress(Unanswered):
        call(record, Delivery(name, records.plain(order)), timeout)
        return True
    return False


def renew_lease(record: Record) -> None:
    """By a call if the file cannot be written, as on a full disk."""
    try:
        record.renew_lease()
    except OSError:
        if not deliver(record, "lease", Order()):
            raise
