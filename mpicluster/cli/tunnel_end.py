"""`tunnel-end`: the centre's end of a laptop's tunnel. It says where the cluster listens, and stays
to say why it has ended."""

import math
import time
from typing import NoReturn
from urllib.parse import urlsplit

import click

from .. import dashboard
from ..base import records
from ..driver import waiting
from ..errors import ClusterError, ClusterFailed, ClusterNotFound
from ..jobs import snapshot, tracker
from ..manage import selection
from ..net import control, keys
from ..remote import offers
from ..remote.offers import Offer
from ..store.record import Record

_LOOK_SECONDS = 2.0


def _tell(offer: Offer) -> None:
    click.echo(offers.PREFIX + records.to_json(offer), nl=False)


def _offer(record: Record, with_scheduler: bool) -> Offer:
    offer = Offer(record.request.name, str(record.folder))
    offer.dashboard_port = dashboard.relay_port(record)
    # The far end of the tunnel is the owner, so a notebook that is saved with it holds no secret.
    link = urlsplit(dashboard.address(record, offer.dashboard_port, owner_only=True))
    offer.dashboard_page = f"{link.path}?{link.query}"
    if with_scheduler:
        endpoint = control.reachable(record, record.head().endpoints, timeout=30)
        offer.host, offer.port = endpoint.host, int(endpoint.address.rpartition(":")[2])
    if with_scheduler and record.request.tls:
        offer.certificate = (record.folder / keys.CERTIFICATE).read_text()
        offer.key = (record.folder / keys.KEY).read_text()
    return offer


def _has_head(observation: tracker.Observation, _: object) -> bool:
    return dashboard.has_head(observation.record)


def _raise_its_end(watched: tracker.Tracker) -> NoReturn:
    first = watched.record.head().endpoints
    while True:
        observation = watched.look()
        info = snapshot.take(observation)
        if info.status == "F":
            raise ClusterFailed(info.error)
        if info.status is None:
            raise ClusterNotFound(f"The cluster has ended: {info.reason}.")
        if observation.head.endpoints != first:
            raise ClusterNotFound("The cluster's head has ended. Connect again, to the next one.")
        time.sleep(_LOOK_SECONDS)


@click.command(offers.COMMAND)
@click.argument("cluster", required=False)
@click.option("--scheduler", is_flag=True)
def tunnel_end_command(cluster: str | None, scheduler: bool) -> None:
    """Not for users."""
    try:
        record = selection.find(cluster, settle=True)
        watched = tracker.Tracker(record)
        waiting.wait(
            watched, waiting.is_running if scheduler else _has_head, math.inf, lambda _: None
        )
        _tell(_offer(record, scheduler))
        _raise_its_end(watched)
    except ClusterError as error:
        _tell(Offer(error=(type(error).__name__, str(error))))
