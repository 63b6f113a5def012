"""`connect`."""

import os
import platform
import sys
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING

from ..engine import clients
from ..errors import ClusterError
from . import edited_modules, hosts
from .copies import Copies
from .ssh import LOOPBACK
from .tunnel import Tunnel

if TYPE_CHECKING:
    from distributed import Client

_MUST_MATCH = ("dask", "distributed")
#: Their objects are pickled too, so a new environment may as well have the same.
_SHOULD_MATCH = ("cloudpickle", "msgpack", "toolz", "tornado", "numpy", "pandas")


def _minor(python: str) -> str:
    return ".".join(python.split(".")[:2])


def check_versions(theirs: Mapping[str, str | None], name: str) -> None:
    """Refuse a cluster on which this computer's pickles could crash, or mean something else."""
    python = _minor(str(theirs["python"]))
    pairs = {"Python": (python, _minor(platform.python_version()))}
    pairs |= {package: (str(theirs[package]), version(package)) for package in _MUST_MATCH}
    differences = [
        f"{what} is {there} there and {here} here"
        for what, (there, here) in pairs.items()
        if there != here
    ]
    if not differences:
        return
    packages = [package for package in (*_MUST_MATCH, *_SHOULD_MATCH) if theirs.get(package)]
    pins = " ".join(f"{package}=={theirs[package]}" for package in packages)
    raise ClusterError(
        f"This environment does not match that of {name}: {'; '.join(differences)}. "
        "Make one that does, in mpicluster's source folder:\n"
        f"  uv venv --python {python} ~/centre-env && uv pip install --python ~/centre-env . {pins}"
    )


def connect(host: str, cluster: str | os.PathLike[str] | None = None) -> "Client":
    """Return a `distributed.Client` of a cluster at a centre, through a tunnel of your own ssh.

    It waits while the cluster is queued. The tunnel is opened again after a cut, and ends with the
    client. Closing the client does not end the cluster. Modules that `--ssh run` has copied are
    renewed, and workers that have imported an older copy are restarted if the cluster is unused.

    Args:
        host: The login host, as you give it to `ssh`.
        cluster: Its name, a job's id, or its workdir there. By default the newest live cluster that
            was started from this folder with `mpicluster --ssh`, else the only live one.

    Raises:
        ClusterNotFound: There is none, it was closed, or several could be meant.
        ClusterFailed: Its job cannot run. The message has the cause.
        ClusterError: ssh failed, or the cluster's Python or Dask is of another version.

    Example:
        >>> with mpicluster.connect("levante", "era5") as client:
        ...     print(client.submit(sum, range(10)).result())
        45
    """
    from ..engine import tunnelled

    target = None if cluster is None else os.fspath(cluster)
    centre, copies = hosts.get(host), Copies()
    copies.add_earlier(centre.name, [os.curdir, *sys.path])
    tunnel = Tunnel(centre, target, with_scheduler=True, copies=copies)
    try:
        offer = tunnel.offer
        address = f"{'tls' if offer.key else 'tcp'}://{LOOPBACK}:{tunnel.port}"
        security = tunnelled.security(offer.certificate, offer.key)
        check_versions(tunnelled.versions(address, security), f"{offer.name} on {host}")
        client = tunnelled.TunnelledClient(address, security, tunnel)
    except BaseException as error:
        tunnel.close()
        if isinstance(error, OSError):
            raise ClusterError(
                f"The scheduler does not answer through {host}: {error}. The centre may forbid "
                "ssh's forwarding of ports; `mpicluster --ssh HOST run` needs none."
            ) from None
        raise
    tunnel.keep_open_aside(on_end=lambda cause: clients.end([client], cause))
    try:
        edited_modules.load_anew(client, copies.places)
    except BaseException:
        client.close()
        raise
    return client
