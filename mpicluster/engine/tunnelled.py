"""A Dask client on a laptop, which sees neither its cluster's files nor its workers."""

import asyncio
import atexit
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from distributed import Client
from distributed.core import rpc
from distributed.security import Security

from . import client_patches, setup

_SECONDS = 30


class _Tunnel(Protocol):
    is_open: bool

    @property
    def dashboard_link(self) -> str: ...

    def close(self) -> None: ...


def security(certificate: str, key: str) -> Security:
    """Dask holds these in memory, but for a moment in a private folder as OpenSSL reads them."""
    setup.in_driver()
    if not key:
        return Security(require_encryption=False)
    return Security(
        require_encryption=True,
        tls_ca_file=certificate,
        tls_client_cert=certificate,
        tls_client_key=key,
    )


def versions(address: str, keys: Security) -> dict[str, str | None]:
    """Return those of the scheduler's Python and packages. Nothing is pickled for that."""

    async def ask() -> dict[str, str | None]:
        arguments = keys.get_connection_args("client")
        async with rpc(address, timeout=_SECONDS, connection_args=arguments) as head:
            try:
                reply = await asyncio.wait_for(head.versions(), 2 * _SECONDS)
            except asyncio.TimeoutError:
                raise TimeoutError("timed out") from None
        return dict(reply["packages"])

    with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread has a loop already
        return thread.submit(asyncio.run, ask()).result()


class TunnelledClient(Client):
    def __init__(self, address: str, keys: Security, tunnel: _Tunnel) -> None:
        self._tunnel = tunnel
        super().__init__(address, security=keys, direct_to_workers=False)
        atexit.register(self.close)  # Dask closes only its default client

    @property
    def dashboard_link(self) -> str:
        return self._tunnel.dashboard_link

    def recover(self) -> Any:
        """Return the futures of lost clients by key, as `MPICluster.recover` does."""
        return client_patches.recover(self)

    def look_at_head(self, _folder: object) -> tuple[None, bool]:
        """In place of `ends.of_head`. It is the tunnel that tells of the cluster's end."""
        return None, self._tunnel.is_open

    async def _close(self, fast: bool = False) -> None:
        try:
            await super()._close(fast)
        finally:
            self._tunnel.close()
            atexit.unregister(self.close)
