"""Ports on this computer's loopback that lead to a cluster, and are opened again after a cut."""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator

from .. import errors
from ..base import records
from ..base.notices import logger
from ..errors import ClusterError, ClusterFailed, ClusterNotFound
from . import offers
from .copies import Copies
from .hosts import Host
from .login import ConnectionFailed, Login
from .offers import Offer
from .ssh import LOOPBACK, Ssh

#: Between attempts after a cut. A centre may ban an address that logs in too often.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
#: Then the dashboard's command gives up. A client does so after its cluster's `grace`.
_ATTEMPTS = 600


def _free_ports() -> tuple[int, int]:
    with socket.create_server((LOOPBACK, 0)) as one, socket.create_server((LOOPBACK, 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def _offers(login: Login) -> Iterator[Offer]:
    """Yield each offer. It ends only by raising why there are no more."""
    rest, name = b"", login.host.name
    for chunk in login.output():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if text := line.partition(offers.PREFIX.encode())[2]:
                offer: Offer = records.check(json.loads(text), Offer, f"The reply of {name}")
                if offer.error:
                    kind, message = offer.error
                    raise vars(errors).get(kind, ClusterError)(message)
                yield offer
    status, said = login.status(), login.last_errors()
    if "No such command" in said:
        raise ClusterError(f"The mpicluster on {name} is too old for a tunnel. Upgrade it.")
    raise ClusterError(f"mpicluster on {name} has ended with status {status}.\n{said}".strip())


class Tunnel:
    """Waits until the cluster runs, and opens the ports.

    Attributes:
        offer: What the centre has said of the cluster.
        is_open: False during a cut.
    """

    def __init__(
        self, host: Host, cluster: str | None, *, with_scheduler: bool, copies: Copies | None = None
    ) -> None:
        self._host, self._with_scheduler = host, with_scheduler
        self.port, self._dashboard_port = _free_ports()
        self.is_open = False
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._login: Login | None = None
        self._pause, self._opened_at = _FIRST_PAUSE, 0.0
        try:
            self._open(Ssh(host.name), cluster, copies, is_first=True)
        except BaseException:
            self.close()
            raise

    @property
    def dashboard_link(self) -> str:
        return f"http://{LOOPBACK}:{self._dashboard_port}{self.offer.dashboard_page}"

    def _open(
        self, ssh: Ssh, cluster: str | None, copies: Copies | None = None, *, is_first: bool = False
    ) -> None:
        words = [offers.COMMAND, *["--scheduler"] * self._with_scheduler]
        words += [] if cluster is None else ["--", cluster]
        with self._lock:
            if self._closed.is_set():
                return
            ssh.allow_forwards()
            login = self._login = Login(self._host, ssh, words, copies, shows_errors=is_first)
        self._offers = _offers(login)
        self.offer = offer = next(self._offers)
        login.shows_errors = False
        with self._lock:
            if self._closed.is_set():
                return
            ssh.forward(self._dashboard_port, LOOPBACK, offer.dashboard_port)
            if self._with_scheduler:
                ssh.forward(self.port, offer.host, offer.port)
            self.is_open, self._opened_at = True, time.monotonic()

    def _hang_up(self) -> None:
        with self._lock:
            self.is_open = False
            if self._login:
                self._login.close()
                self._login = None

    def _open_again(self) -> None:
        """Raises if the cluster has ended meanwhile, or if there is no use in trying on."""
        if time.monotonic() - self._opened_at > _LONGEST_PAUSE:  # it is not cut again and again
            self._pause = _FIRST_PAUSE
        is_refused, problem = False, ""
        for _ in range(_ATTEMPTS):
            self._hang_up()
            if self._closed.wait(self._pause):
                return
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            try:
                ssh = Ssh(self._host.name)
                if ssh.is_shared or not is_refused:  # more refusals could lock the account
                    self._open(ssh, self.offer.folder)
                    return
            except (ClusterFailed, ClusterNotFound):
                raise
            except ClusterError as error:
                problem = str(error)
                if "Permission denied" in problem and isinstance(error, ConnectionFailed):
                    is_refused = True
                    logger.warning(
                        f"{self._host.name} has refused the login, so it is not tried again. The "
                        "tunnel returns if you open a shared connection (ssh's ControlMaster)."
                    )
        raise ClusterError(f"The tunnel could not be opened again. {problem}")

    def keep_open(self) -> ClusterError | None:
        """Return the reason when the cluster has ended, or None once the tunnel is closed."""
        try:
            while not self._closed.is_set():
                try:
                    next(self._offers)
                except (ClusterFailed, ClusterNotFound):
                    raise
                except ClusterError:
                    self._after_cut()
        except ClusterError as error:
            return None if self._closed.is_set() else error
        return None

    def _after_cut(self) -> None:
        if self._closed.is_set():
            return
        logger.warning(f"the connection to {self._host.name} was cut; opening it again")
        self._open_again()
        if self.is_open:
            logger.info(f"the connection to {self._host.name} is back")

    def keep_open_aside(self, on_end: Callable[[str], None]) -> None:
        def keep() -> None:
            if error := self.keep_open():
                on_end(str(error))

        threading.Thread(target=keep, name="mpicluster", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._hang_up()
