"""A launcher, or its helper on another node. The ranks' output does not pass through it."""

import asyncio
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..base import files
from . import wrapper
from .endings import LauncherEnd

_SAID_BYTES = 4000
#: A session of its own would also hide it from PBS's accounting, but Python 3.10 has only that.
_OWN_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """A launcher inherits this. At its job's SIGTERM it would kill the ranks while they save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class LauncherProcess:
    def __init__(
        self, argv: Sequence[str], cwd: str, env: Mapping[str, str], folder: Path, *, is_apart: bool
    ) -> None:
        """`is_apart`: a kill of our process group spares it, and so its ranks."""
        self._loop, self._was_stopped = asyncio.get_running_loop(), False
        self.end: asyncio.Future[LauncherEnd] = self._loop.create_future()
        with (
            tempfile.NamedTemporaryFile(dir=folder, prefix="said-", delete=False) as said,
            _sigterm_blocked(),
        ):
            self._said = Path(said.name)
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                cwd=cwd,
                env=env,
                **(_OWN_GROUP if is_apart else {}),
            )
        self.pid = self._process.pid
        threading.Thread(target=self._wait, name="mpicluster-launcher", daemon=True).start()

    def _wait(self) -> None:
        status = self._process.wait()
        said = "\n".join(files.tail(self._said, _SAID_BYTES))
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(
                self.end.set_result, LauncherEnd(status, said, self._was_stopped)
            )

    async def stop(self, patience: float) -> None:
        """End it and its helpers, unless it ends by itself in that time."""
        await asyncio.wait([self.end], timeout=patience)
        if not self.end.done():
            self._was_stopped, helpers = True, wrapper.descendants(self.pid)
            self._process.terminate()  # srun takes it even so
            self._process.send_signal(signal.SIGINT)
            await asyncio.wait([self.end], timeout=1)
            self._process.kill()
            wrapper.send_signal(helpers, signal.SIGKILL)
            await asyncio.wait([self.end], timeout=1)
