"""`dashboard`."""

import getpass
import math
import os
import socket
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import click

from .. import dashboard
from ..base import files
from ..dashboard.access import Access
from ..driver import waiting
from ..errors import ClusterError
from ..jobs import tracker
from ..manage import selection
from ..store.record import Record


def _try_out(record: Record, port: int) -> None:
    headers = {"Authorization": f"token {Access(record).token}"}
    try:
        with closing(HTTPConnection(dashboard.HOST, port, timeout=180)) as connection:
            connection.request("GET", "/health", headers=headers)
            reply = connection.getresponse()
            if reply.status != 200:
                raise ClusterError(reply.read().decode(errors="replace").strip())
    except (OSError, HTTPException) as error:
        log = record.folder / dashboard.LOG
        lines = [f"The dashboard does not answer: {error}", *files.tail(log)[-5:], f"Log: {log}"]
        raise ClusterError("\n".join(lines)) from None


def _this_host() -> str:
    name, full = os.uname().nodename, socket.getfqdn()
    return full if full.startswith(f"{name}.") else name


@click.command("dashboard")
@click.argument("cluster", required=False, metavar="[NAME|WORKDIR]")
def dashboard_command(cluster: str | None) -> None:
    """Print a link to a cluster's dashboard, which works until the cluster ends."""
    record = selection.find(cluster)
    waiting.wait(
        tracker.Tracker(record), lambda *_: dashboard.has_head(record), math.inf, lambda _: None
    )
    port = dashboard.relay_port(record)
    _try_out(record, port)
    link, plain = dashboard.configured_address(record, port), dashboard.address(record, port)
    click.echo(link)
    to_open = "it" if link == plain else plain
    click.echo(f"\nFrom another computer, run this and then open {to_open}")
    click.echo(f"  ssh -N -L {port}:{dashboard.HOST}:{port} {getpass.getuser()}@{_this_host()}")
