"""One command of the centre's mpicluster, on one connection. at_centre.sh is the other side."""

import codecs
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from ..base.processes import end_process
from ..errors import ClusterError
from ..show import terminal
from .copies import Copies, at_centre
from .hosts import Host
from .marked_stream import MARK, MarkedStream
from .ssh import Ssh

#: All that the account's own shell reads, which may be tcsh or fish. Each of them takes these
#: quotes as bash does. The user's words come later, on the input.
_REMOTE = (
    f"""exec bash -lc 'printf "{MARK}"; IFS= read -rd "" mpicluster; eval "$mpicluster"'"""
).replace("\x1e", r"\036")
_KEPT_CHARACTERS = 2000
_CLOSING_SECONDS = 2


class ConnectionFailed(ClusterError):
    """ssh did not get through, or was cut off."""


def _expanding(folder: str) -> str:
    """Return shell text for the folder, in which only ~ and variables have a meaning."""
    escaped = re.sub(r'["`\\]', r"\\\g<0>", folder)
    return '"' + re.sub(r"^~(?=/|$)", "$HOME", escaped) + '"'


def _script(host: Host, words: Sequence[str], copies: Copies, size: int) -> bytes:
    values = {
        "mark": MARK,
        "command": host.command,
        "folder": _expanding(host.folder),
        "cwd": at_centre(os.curdir),
        "size": str(size),
        "list": copies.module_list,
    }
    lines = [f"mpicluster_{name}={shlex.quote(value)}" for name, value in values.items()]
    lines.append(f"mpicluster_words=({shlex.join(words)})")
    lines.append(f"mpicluster_files=({shlex.join(copies.places)})")
    lines.append(Path(__file__).with_name("at_centre.sh").read_text())
    return os.fsencode("\n".join(lines))


def _chunks(pipe: IO[bytes] | None) -> Iterator[bytes]:
    assert pipe
    with pipe:
        yield from iter(partial(pipe.read, 2**16), b"")


class Login:
    """Begins to connect at once. Read `output()` to its end, then `status()`; and always close it.

    Attributes:
        shows_errors: Whether what ssh and the command write to stderr is passed on to ours.
    """

    def __init__(
        self,
        host: Host,
        ssh: Ssh,
        words: Sequence[str],
        copies: Copies | None = None,
        *,
        shows_errors: bool = True,
    ) -> None:
        self.host, self.ssh, self.shows_errors = host, ssh, shows_errors
        self.has_begun = False
        self._errors = ""
        archive = copies.archive() if copies and copies.places else b""
        self._request = _script(host, words, copies or Copies(), len(archive)) + b"\0" + archive
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            ssh.command(_REMOTE), bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe
        )
        self._stream = MarkedStream(_chunks(self._process.stdout))
        self._reader = threading.Thread(target=self._read_errors, name="mpicluster", daemon=True)
        self._reader.start()

    def _read_errors(self) -> None:
        for text in codecs.iterdecode(_chunks(self._process.stderr), "utf-8", "replace"):
            self._errors = (self._errors + text)[-_KEPT_CHARACTERS:]
            if self.shows_errors:
                with suppress(OSError, ValueError):  # nobody reads it any more
                    sys.stderr.write(terminal.inert_output(text) if sys.stderr.isatty() else text)
                    sys.stderr.flush()

    def last_errors(self) -> str:
        """Once it has ended."""
        self._reader.join(_CLOSING_SECONDS)  # a connection that persists may hold the pipe
        return "\n".join(self._errors.strip().splitlines()[-8:])

    def _send(self, data: bytes) -> None:
        assert self._process.stdin
        rest = memoryview(data)
        with suppress(OSError, ValueError):  # it has ended, and the output tells why
            while rest:
                rest = rest[self._process.stdin.write(rest) :]

    def interrupt(self) -> None:
        """Pass on a Ctrl-C."""
        self._send(b"INT\n")

    def output(self) -> Iterator[bytes]:
        greeting = b"".join(self._stream.part()).decode(errors="replace")
        if not self._stream.is_at_mark:
            name = self.host.name
            what = f"ssh could not run a command on {name}. Check that `ssh {name} true` works."
            raise self._failure(what, greeting)
        self._send(self._request)
        self.has_begun = True
        yield from filter(None, self._stream.part())

    def status(self) -> int:
        name = self.host.name
        ending = b"".join(self._stream.part()) if self._stream.is_at_mark else b""
        if ending == b"no-command":
            raise ClusterError(
                f"mpicluster was not found on {name}, by `{self.host.command}`. "
                + self.host.how_to_configure()
            )
        if ending == b"no-folder":
            raise ClusterError(
                f"Cannot copy to {self.host.folder} on {name}, so nothing was run. Choose another "
                f"folder with mpicluster.ssh.{name}.folder in Dask's configuration."
            )
        if not ending.isdigit():
            raise self._failure(
                f"The connection to {name} was lost before the command had ended. See what it "
                f"has done with `mpicluster --ssh {name} list --all`."
            )
        return int(ending)

    def _failure(self, what: str, printed: str = "") -> ConnectionFailed:
        errors = self.last_errors()  # which waits until they have all been shown
        evidence = [printed[-_KEPT_CHARACTERS:].strip(), "" if self.shows_errors else errors]
        return ConnectionFailed("\n".join(filter(None, [what, *evidence])))

    def close(self) -> None:
        """A command that still runs there gets a hangup."""
        assert self._process.stdin
        with suppress(ClusterError):
            self.ssh.end_forwards()
        self._process.stdin.close()
        end_process(self._process, _CLOSING_SECONDS if self.has_begun else 0)
        self.ssh.close()
        self._reader.join(_CLOSING_SECONDS / 10)
