"""A launcher's process: what it printed, and what its end means. Also finds the ranks on a node."""

import asyncio
import os
import re
import signal
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ..base import files
from ..base.units import MIB, format_memory
from . import launching

#: Of longer output, half as much is kept of its start and of its end.
OUTPUT_LIMIT = MIB
#: After a rank has failed, the launcher has so long to end the others.
_FAILURE_SECONDS = 1.0
_LAST_LINES = 15
_RANK_FAILED = r"mpicluster: rank (\d+) ended with status (\d+)\n"
#: What launchers add after a failure, which would push out the program's own last lines.
_BANNERS = re.compile(
    r"^={70,}\n(= .*\n)+={70,}\n(YOUR APPLICATION.*\n.*\n.*\n)?"
    r"|^-{70,}\n(Primary job|mpiexec|mpirun|prterun|MPI_ABORT)(.*\n)+?-{70,}\n"
    r"|^(srun: |slurmstepd|\[(proxy|mpiexec)[:@]).*\n",
    re.M,
)
_ABORTS = (
    r"MPI_Abort\(.*, (?P<code>-?\d+)\) - process (?P<rank>\d+)",
    r"(?s)MPI_ABORT was invoked on rank (?P<rank>\d+).{,200}?[Ee]rror ?code:? (?P<code>-?\d+)",
)
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_STOPS = (signal.SIGTERM, signal.SIGKILL)


def _explain(rank: int | None, status: int) -> tuple[int, str]:
    who = "the launcher" if rank is None else f"rank {rank}"
    if status >= 0 and status - 128 not in set(signal.Signals):
        return status, f"{who} exited with status {status}"
    cause = signal.Signals(-status if status < 0 else status - 128)
    return -cause, f"{who} was killed by {cause.name} ({signal.strsignal(cause)})"


class Ranks(NamedTuple):
    """What the ranks of one worker have recorded of themselves."""

    have_started: bool
    #: Each a rank and its status.
    failures: list[tuple[int, int]]


class Ending(NamedTuple):
    #: As `subprocess` has it: negative for a signal.
    status: int
    #: What happened, to follow the name of the program or function.
    words: str
    stdout: str
    stderr: str

    def knowing(self, ranks: Sequence[Ranks]) -> "Ending":
        """With the ranks' own record. A rank that misses one that crashed can fail so fast that
        the launcher tells only of that. After an abort, launchers may drop all that was said."""
        failures = [failure for part in ranks for failure in part.failures]
        crashes = [(rank, status) for rank, status in failures if status - 128 in _CRASHES]
        if crashes and -self.status not in _CRASHES and "MPI_Abort" not in self.words:
            return Ending(*_explain(*crashes[0]), self.stdout, self.stderr)
        if not self.words.startswith("the launcher exited"):
            return self
        if alike := [(rank, status) for rank, status in failures if status == self.status]:
            return Ending(*_explain(*alike[0]), self.stdout, self.stderr)
        if all(part.have_started for part in ranks):
            return self._replace(words=f"{self.words}, as after MPI_Abort with code {self.status}")
        return self

    def last_lines(self) -> str:
        is_explained = self.words.startswith("rank")
        texts = (_BANNERS.sub("", text[-50_000:]) if is_explained else text for text in self[2:])
        tails = (text.splitlines()[-_LAST_LINES:] for text in texts)
        return "".join(f"\n  {line[:500]}" for tail in tails for line in tail if line.strip())


class Output:
    """Bounded. With a folder, what is too long is also kept whole in a file there."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self._name, self._folder = name, folder
        self._kept, self._size = bytearray(), 0
        self._path: str | None = None
        self._whereabouts = ""

    async def add(self, chunk: bytes) -> None:
        was_whole = self._size <= OUTPUT_LIMIT
        self._kept += chunk
        self._size += len(chunk)
        if self._size > OUTPUT_LIMIT:
            if self._folder:
                await asyncio.to_thread(self._store, bytes(self._kept) if was_whole else chunk)
            del self._kept[OUTPUT_LIMIT // 2 : -OUTPUT_LIMIT // 2]

    def _store(self, data: bytes) -> None:
        try:
            if self._path is None:
                handle, self._path = tempfile.mkstemp(f".{self._name}", "mpi-", self._folder)
                os.close(handle)
                self._whereabouts = f"; all of it is in {self._path}"
            with open(self._path, "ab") as file:
                file.write(data)
        except OSError as error:
            self._folder, self._whereabouts = None, f"; it could not be stored: {error}"

    def __str__(self) -> str:
        note = f"\n[mpicluster: cut from {format_memory(self._size)}{self._whereabouts}]\n"
        gap = os.fsencode(note) if self._size > OUTPUT_LIMIT else b""
        half = OUTPUT_LIMIT // 2
        return (self._kept[:half] + gap + self._kept[half:]).decode(errors="replace")


class Process:
    """A launcher, or its helper on another node. It ends with this process at the latest."""

    def __init__(
        self,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        keep_in: Path | None = None,
        show: Callable[[str], object] = len,
    ) -> None:
        self._stdout, self._stderr = Output("stdout", keep_in), Output("stderr", keep_in)
        self._show, self._is_stopped, self._why_stopped = show, False, ""
        self._failed: tuple[int, int] | None = None
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            launching.with_lifeline(argv), 0, None, pipe, pipe, pipe, cwd=cwd, env=env
        )
        self.ended = asyncio.ensure_future(self._follow())

    def stop(self, why: str = "") -> None:
        self._is_stopped, self._why_stopped = True, self._why_stopped or why
        assert self._process.stdin
        with suppress(OSError, ValueError), self._process.stdin as lifeline:
            lifeline.write(b"\n")  # a fork of this process may hold it open

    async def _follow(self) -> Ending:
        process = self._process
        await asyncio.gather(
            self._read(process.stdout, self._stdout), self._read(process.stderr, self._stderr)
        )
        while process.poll() is None:
            await asyncio.sleep(0.002)
        self.stop()
        return self.ending()

    async def _read(self, pipe: object, output: Output) -> None:
        loop, reader, before = asyncio.get_running_loop(), asyncio.StreamReader(MIB), ""
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        while chunk := await reader.read(MIB):
            if output is self._stderr and self._is_stopped:
                continue  # the launcher's complaints about being stopped
            text = chunk.decode(errors="replace")
            if output is self._stdout:
                self._show(text)
            elif not self._failed and (match := re.search(_RANK_FAILED, before + text)):
                self._failed = int(match[1]), int(match[2])
                loop.call_later(_FAILURE_SECONDS, self.stop)
            before = (before + text)[-100:]
            await output.add(chunk)

    def ending(self) -> Ending:
        """Also while it runs, for its output so far."""
        stdout, stderr = str(self._stdout), re.sub(_RANK_FAILED, "", str(self._stderr))
        own = self._process.returncode or 0
        rank, status = self._failed or (None, own)
        if status == 128 + signal.SIGTERM and 0 < own < 128 and own not in _STOPS:
            rank, status = None, own  # the launcher ended that rank, for another's sake
        status, words = _explain(rank, status)
        aborts = (re.search(abort, text) for abort in _ABORTS for text in (stderr, stdout))
        if status and (abort := next(filter(None, aborts), None)):
            status = int(abort["code"]) % 256 or 1
            words = f"rank {abort['rank']} called MPI_Abort with code {abort['code']}"
        if self._why_stopped and status:
            status, words = 1, self._why_stopped
        return Ending(status, words, stdout, stderr)


def ranks_in(folders: Iterable[Path]) -> dict[Path, list[psutil.Process]]:
    """The living ranks of these worlds, with all that they have started."""
    found: dict[Path, list[psutil.Process]] = defaultdict(list)
    for folder in folders:
        for pid in map(int, (files.read_text(folder / "pids") or "").split()):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if any(folder.name in word for word in process.cmdline()):  # ids are reused
                    found[folder].append(process)
    children = defaultdict(list)
    for pid in psutil.pids() if found else ():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
    for processes in found.values():
        for process in processes:  # which grows
            processes += children[process.pid]
    return found


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
