"""Lets `Client(address)` connect to the user's own clusters. Dask finds `security` by its name in
etc/dask/mpicluster.yaml, so that a process need not import us first."""

from functools import partial
from pkgutil import resolve_name
from typing import Any

from .. import dashboard
from ..errors import ClusterError
from ..net import keys
from ..store import registry

_SETTING = "distributed.client.security-loader"
_OURS = f"{__name__}.security"
#: Ends what the sidebar shows in place of an address, and would put into a cell.
NO_ADDRESS = "(no address yet)"


def register() -> None:
    """Set our loader, as Dask does not read that file after `pip install --user` or `--target`."""
    import dask.config

    if not dask.config.get(_SETTING, None):
        dask.config.set({_SETTING: _OURS})


def _from_sites_loader(info: dict[str, Any]) -> Any:
    """Call the loader that a file in /etc/dask names, which ours has outranked."""
    import dask.config

    for config in reversed(list(dask.config.collect_yaml(dask.config.paths))):
        name = dask.config.get(_SETTING, None, config)
        if name and name != _OURS:
            return resolve_name(name)(info)
    return None


def security(info: dict[str, Any]) -> Any:
    """Return the keys for this address, if it is one of the user's own clusters."""
    from distributed.security import Security

    from ..engine import dashboard_links, setup

    address = info["address"]
    if address.endswith(NO_ADDRESS):
        raise ClusterError(
            "This cell was made while its cluster did not run. "
            "Insert it again once Dask's sidebar shows the scheduler's address."
        )
    for record in reversed(registry.records()):
        try:
            endpoints = record.head().endpoints if dashboard.has_head(record) else []
        except ClusterError:  # a damaged cluster must not keep a client from another
            continue
        if address in [endpoint.address for endpoint in endpoints]:
            setup.in_driver()
            dashboard_links.replace(endpoints, partial(dashboard.link, record))
            return Security(**keys.security_settings(record))
    return _from_sites_loader(info)
