"""The way to the head's dashboard from the login host: one detached relay for each cluster and
host, so that a link and its ssh tunnel outlive the kernel that asked for them."""

import os
import re
import socket
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec import Struct

from ..base import files, notebook, records
from ..base.processes import identity
from ..errors import ClusterError
from ..store.record import Record
from .access import PARAMETER, Access

#: Not "localhost", which may mean ::1, where another user could listen on the same port.
HOST = "127.0.0.1"
RELAYS = "dashboard.json"
LOG = "dashboard.log"
PLAIN_LINK = "{scheme}://{host}:{port}/status"


class _Relay(Struct):
    port: int = 0
    pid: int = 0
    identity: str | None = None


def has_head(record: Record) -> bool:
    if not record.head().endpoints:
        return False
    return not any(job.outcome() or job.exit() or job.verdict() for job in record.launches()[:1])


def _listen(earlier_port: int) -> socket.socket:
    with suppress(OSError):  # taken since
        return socket.create_server((HOST, earlier_port))
    return socket.create_server((HOST, 0))


def _start_relay(record: Record, listener: socket.socket) -> "subprocess.Popen[bytes]":
    log = os.open(record.folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        relay = subprocess.Popen(
            [sys.executable, "-m", __name__, str(record.folder), str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            cwd="/",
            env=os.environ | {"MPICLUSTER_HOME": str(files.home())},
            start_new_session=True,
        )
    finally:
        os.close(log)
    threading.Thread(target=relay.wait, name="mpicluster", daemon=True).start()  # no zombie
    return relay


def relay_port(record: Record) -> int:
    """Return the port of this host's relay, and start one if there is none.

    The socket listens before the relay has started, so there is nothing to wait for. If two
    processes race there are two relays, which both work and both end.
    """
    host = os.uname().nodename
    relays = records.read(record.folder / RELAYS, dict[str, _Relay]) or {}
    known = relays.get(host, _Relay())
    if known.identity and identity(known.pid) == known.identity:
        return known.port
    relay = None
    try:
        with _listen(known.port) as listener:
            port: int = listener.getsockname()[1]
            relay = _start_relay(record, listener)
        relays[host] = _Relay(port, relay.pid, identity(relay.pid))
        files.replace(record.folder / RELAYS, records.to_json(relays))
    except OSError as error:
        if relay:  # or each repr would leave one more
            relay.kill()
        raise ClusterError(f"The dashboard cannot be served on {host}: {error}") from error
    return port


def _prints_into_notebook() -> bool:
    """Whether this is a kernel, or a program that a cell runs."""
    return notebook.shell() is not None or "JPY_PARENT_PID" in os.environ


def address(
    record: Record, port: int, template: str = PLAIN_LINK, *, owner_only: bool = False
) -> str:
    """Fill Dask's template for links, which may name environment variables, and add the token.

    What is made in a notebook may be saved with it, so there the link is always `owner_only`.
    """
    access = Access(record, owner_only=owner_only or _prints_into_notebook())
    values = {**os.environ, "scheme": "http", "host": HOST, "port": port}
    parts = urlsplit(template.format(**values))
    # Dask's pages begin after the port, or if that is not in the path, with the last part.
    match = re.fullmatch(rf"(.*\b{port}\b[^/]*|.*(?=/)|)/?(.*)", parts.path)
    assert match
    prefix, page = match.groups()
    path = f"{prefix}/{access.folder}/{page or 'status'}"
    query = f"{parts.query}&{PARAMETER}={access.token}".removeprefix("&")
    return parts._replace(path=path, query=query).geturl()


def configured_address(record: Record, port: int, *, owner_only: bool = False) -> str:
    """Return the link that Dask's configuration asks for, or else warn and return the plain one."""
    import dask

    template = dask.config.get("distributed.dashboard.link", None) or PLAIN_LINK
    try:
        return address(record, port, str(template), owner_only=owner_only)
    except (LookupError, ValueError, AttributeError) as error:
        why = f"{error} is not set" if isinstance(error, KeyError) else error
        warnings.warn(f"distributed.dashboard.link {template!r} is ignored: {why}", stacklevel=1)
        return address(record, port, owner_only=owner_only)


def link(record: Record, *, owner_only: bool = False) -> str | None:
    """Return the link while the head runs. It neither waits nor raises, as reprs ask for it."""
    try:
        if not has_head(record):
            return None
        return configured_address(record, relay_port(record), owner_only=owner_only)
    except (ClusterError, OSError) as error:
        warnings.warn(f"There is no dashboard link. {error}", stacklevel=1)
        return None
