"""Keeps workers on a fabric that their head lacks. They go by their address on the fabric, and also
listen, with the same port, on the route to the head, which connects to them there."""

import errno
import os
from collections.abc import Mapping
from typing import Any

from distributed.comm.addressing import unparse_address, unparse_host_port
from distributed.comm.tcp import BaseTCPConnector
from distributed.core import Server
from tornado.netutil import Resolver

#: Holds the node's address on the route to the head.
SECOND_HOST = "MPICLUSTER_SECOND_HOST"
_PORTS_TO_TRY = 20


class ListensTwice(Server):
    async def listen(self, address: Any = None, *args: Any, **keywords: Any) -> None:  # type: ignore[override]
        for tries_left in reversed(range(_PORTS_TO_TRY)):
            await super().listen(address, *args, **keywords)
            if not (host := os.environ.get(SECOND_HOST)):
                return
            first: Any = self.listeners[-1]
            place = unparse_host_port(host, first.get_host_port()[1])
            try:
                await super().listen(unparse_address(first.prefix[:3], place), *args, **keywords)
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not tries_left:
                    raise
                self.listeners.pop().stop()


class _Detours(Resolver):
    def initialize(self, direct: Resolver, hosts: Mapping[str, str]) -> None:
        self._direct, self._hosts = direct, hosts

    def resolve(self, host: str, *args: Any, **keywords: Any) -> Any:
        return self._direct.resolve(self._hosts.get(host, host), *args, **keywords)


def follow(hosts: Mapping[str, str]) -> None:
    """In the head: connect to each of these hosts by its other address, also those added later."""
    BaseTCPConnector.client.resolver = _Detours(BaseTCPConnector.client.resolver, hosts)
