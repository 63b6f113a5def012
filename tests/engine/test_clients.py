"""Other threads make and close clients while we look for a cluster's."""

from types import SimpleNamespace
from weakref import WeakSet

from distributed import Client

from mpicluster.engine import clients


class OpenClient:
    status = "running"

    def __init__(self, address):
        self.scheduler = SimpleNamespace(address=address)


def test_a_client_may_close_while_the_heads_report_is_read(monkeypatch):
    staying, closing, foreign = map(OpenClient, ["tls://head", "tls://head", "tls://other"])

    def head():
        closing.status, closing.scheduler = "closed", None
        return SimpleNamespace(endpoints=[SimpleNamespace(address="tls://head")])

    with monkeypatch.context() as patch:
        patch.setattr(Client, "_instances", WeakSet([staying, closing, foreign]))
        assert clients.of(SimpleNamespace(head=head)) == [staying]
