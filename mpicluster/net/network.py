"""Chooses the interfaces on which a job's nodes talk."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from contextlib import suppress

import psutil

from ..errors import ClusterError

#: Name to IPv4 address.
Interfaces = Mapping[str, str]
LOOPBACK = {"lo": "127.0.0.1"}
_FABRICS = ("hsn", "ib", "opa", "hfi", "ipogif", "bxi", "roce")
#: Docker's bridges end in a hash. Others, such as br-ex, can be a host's only way out.
_HOST_ONLY = r"docker|virbr|br-[0-9a-f]{12}|cni|podman|veth|idrac|usb"


def interfaces() -> dict[str, str]:
    stats = psutil.net_if_stats()
    return {
        name: found[0]
        for name, addresses in psutil.net_if_addrs().items()
        if (found := [item.address for item in addresses if item.family == socket.AF_INET])
        and (name not in stats or stats[name].isup)
    }


def _is_usable(name: str, address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_link_local or re.match(_HOST_ONLY, name))


def _named_address() -> str | None:
    with suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return None


def is_fabric(name: str) -> bool:
    return name.startswith(_FABRICS)


def require(wanted: str | None, nodes: Mapping[str, Interfaces]) -> None:
    for host, own in nodes.items():
        if wanted and wanted not in own:
            raise ClusterError(f"{host} has no interface {wanted!r}; it has {', '.join(own)}")


def to_listen_on(own: Interfaces, wanted: str | None) -> dict[str, str]:
    """Best first: the user's choice, a fast fabric, then the one that bears the host's name.
    The head listens on all of them, as the login host may lack the best."""
    named = _named_address() if len(own) > 2 else None
    usable = [name for name, address in own.items() if name == wanted or _is_usable(name, address)]
    usable.sort(key=lambda name: (name != wanted, not is_fabric(name), own[name] != named))
    return {name: own[name] for name in usable} or LOOPBACK


def common(own: Interfaces, nodes: Mapping[str, Interfaces]) -> list[str]:
    """Those of ours that every node has, in our order."""
    return [name for name in own if all(name in other for other in nodes.values())]


def address_towards(host: str) -> str:
    """Ours on the route to a host. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
