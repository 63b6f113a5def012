"""The system's ssh: its command lines, and the forwarding of ports on a connection that is open."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from ..errors import ClusterError

LOOPBACK = "127.0.0.1"
_SECONDS = 30
#: A Ctrl-C that is meant for a cell or for the command must not cut the connection. ssh leaves the
#: signal ignored, and still has the terminal for a password.
_WITHOUT_CTRL_C = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "ssh"]


def _program() -> str:
    if path := shutil.which("ssh"):
        return path
    raise ClusterError("There is no `ssh` on this computer's PATH. Install OpenSSH's client.")


def _ask(*words: str) -> "subprocess.CompletedProcess[str]":
    """Run ssh in a way that makes no login."""
    try:
        return subprocess.run(
            [_program(), *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ClusterError(f"`ssh {' '.join(words)}` did not answer in {_SECONDS} s.") from None


class Ssh:
    """One connection. If the user shares one already, as for a second factor, it is that."""

    def __init__(self, host: str) -> None:
        self._host = host
        lines = _ask("-G", "--", host).stdout.splitlines()
        self._configured = dict(line.partition(" ")[::2] for line in lines)
        self._socket = self._configured.get("controlpath", "none")
        self._own_folder: tempfile.TemporaryDirectory[str] | None = None
        self._forwards: list[str] = []
        self.is_shared = self._socket != "none" and self._control("check").returncode == 0

    def _control(self, order: str, *words: str) -> "subprocess.CompletedProcess[str]":
        # With the user's configuration, an order would also apply to the forwards in there.
        socket = self._socket.replace("%", "%%")
        return _ask("-F", "/dev/null", "-S", socket, "-O", order, *words, "--", self._host)

    def allow_forwards(self) -> None:
        if not self.is_shared:
            # Not in TMPDIR, as a socket's path must be short.
            self._own_folder = tempfile.TemporaryDirectory(prefix="mpicluster-", dir="/tmp")
            self._socket = str(Path(self._own_folder.name, "ssh"))

    def command(self, remote: str) -> list[str]:
        options = ["-T", "-o", "RemoteCommand=none"]
        if self._configured.get("serveraliveinterval") == "0":  # or a cut might never be noticed
            options += ["-o", "ServerAliveInterval=15"]
        if self._own_folder:
            options += ["-S", self._socket, "-o", "ControlMaster=yes", "-o", "ControlPersist=no"]
        return [*_WITHOUT_CTRL_C, _program(), *options, "--", self._host, remote]

    def forward(self, local_port: int, host: str, port: int) -> None:
        forward = f"{LOOPBACK}:{local_port}:[{host}]:{port}"
        done = self._control("forward", "-L", forward)
        if done.returncode:
            raise ClusterError(f"ssh cannot listen on port {local_port}: {done.stderr.strip()}")
        self._forwards.append(forward)

    def end_forwards(self) -> None:
        """A shared connection would keep them."""
        while self._forwards:
            self._control("cancel", "-L", self._forwards.pop())

    def close(self) -> None:
        if self._own_folder:
            self._own_folder.cleanup()
