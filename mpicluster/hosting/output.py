"""What the ranks of a task write: kept for its result, and stored as it comes."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path

from ..base import files
from ..base.units import MIB, format_memory
from .wrapped_ranks import STDERR, STDOUT, Wrote

#: Of longer output, half as much is kept of its start and of its end.
OUTPUT_LIMIT = MIB
#: An error shows so many lines of each stream, of so many characters.
_LAST_LINES, _LINE_LENGTH = 15, 200
#: A line with no end is passed on once it is so long.
_LONGEST_LINE = 2**16
#: NFS shows other hosts what was written only once the file is closed.
_OPEN_SECONDS = 2.0


def last_lines(*texts: str) -> str:
    tails = (text[-50_000:].splitlines()[-_LAST_LINES:] for text in texts)
    return "".join(f"\n  {line[:_LINE_LENGTH]}" for tail in tails for line in tail if line.strip())


class OutputFile:
    """Is appended to, off the event loop. It is made once more than `least` bytes have come."""

    def __init__(
        self, path: Path, *, least: int = 0, on_made: Callable[[Path], None] | None = None
    ) -> None:
        self.path, self._least, self._on_made = path, least, on_made
        self._unwritten, self._turn = bytearray(), asyncio.Lock()
        self._file: FileIO | None = None
        self._closing: asyncio.Task[None] | None = None
        self.error: OSError | None = None

    async def write(self, data: bytes) -> None:
        async with self._turn:
            if self.error is None:
                self._unwritten += data
            if len(self._unwritten) > self._least:
                await asyncio.to_thread(self._store)
                if self._closing is None:
                    self._closing = asyncio.ensure_future(self._close_later())
                if self._on_made and not self.error:
                    self._on_made(self.path)
                    self._on_made = None

    def _store(self) -> None:
        data, self._unwritten, self._least = memoryview(self._unwritten), bytearray(), 0
        try:
            if self._file is None:
                files.make_folders(self.path.parent, 0o700)
                self._file = FileIO(self.path, "a", opener=lambda p, f: os.open(p, f, 0o600))
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            self.error = error

    async def _close_later(self) -> None:
        await asyncio.sleep(_OPEN_SECONDS)
        self._closing = None
        await self.close()

    async def close(self) -> None:
        if self._closing:
            self._closing.cancel()
            self._closing = None
        async with self._turn:
            if file := self._file:
                self._file = None
                try:
                    await asyncio.to_thread(file.close)
                except OSError as error:  # NFS tells of a full disk only now
                    self.error = self.error or error


class _Stream:
    """Its start and its end."""

    def __init__(self, file: OutputFile) -> None:
        self.file, self._kept, self._size = file, bytearray(), 0

    def add(self, data: bytes) -> None:
        self._kept += data
        self._size += len(data)
        if self._size > OUTPUT_LIMIT:
            del self._kept[OUTPUT_LIMIT // 2 : -OUTPUT_LIMIT // 2]

    def __str__(self) -> str:
        gap, half, file = "", OUTPUT_LIMIT // 2, self.file
        if self._size > OUTPUT_LIMIT:
            if file.error:
                where = f"it could not be stored: {file.error}"
            else:
                where = f"all of it is in {file.path}"
            gap = f"\n[mpicluster: cut from {format_memory(self._size)}; {where}]\n"
        return (self._kept[:half] + os.fsencode(gap) + self._kept[half:]).decode(errors="replace")


class Output:
    """Of one attempt. `paths` are the user's own files for some streams; the others go to `log`."""

    def __init__(self, ranks: int, log: OutputFile, paths: Mapping[int, str], is_shown: bool):
        self._ranks, self._is_shown, self._log = ranks, is_shown, log
        self._own = {path: OutputFile(Path(path)) for path in paths.values()}
        self._streams = {
            stream: _Stream(self._own[paths[stream]] if stream in paths else log)
            for stream in (STDOUT, STDERR)
        }
        #: By rank and stream, so that the lines of several ranks are not mixed up.
        self._unended: dict[tuple[int, int], bytes] = {}

    async def open(self) -> None:
        """The user's files are emptied, as by a shell's `>`."""
        for file in self._own.values():
            await asyncio.to_thread(file.path.write_bytes, b"")

    async def add(self, events: Iterable[Wrote], *, is_last: bool = False) -> None:
        for_files: dict[OutputFile, bytearray] = {}
        for rank, stream, data in events:
            data = self._unended.pop((rank, stream), b"") + data
            whole = data.rfind(b"\n") + 1
            if self._ranks > 1 and not is_last and 0 < len(data) - whole < _LONGEST_LINE:
                data, self._unended[rank, stream] = data[:whole], data[whole:]
            self._streams[stream].add(data)
            for_files.setdefault(self._streams[stream].file, bytearray()).extend(data)
            if self._is_shown:
                with suppress(OSError, ValueError):
                    print(data.decode(errors="replace"), end="", flush=True)
        for file, joined in for_files.items():
            await file.write(bytes(joined))

    async def close(self) -> None:
        await self.add([Wrote(*source, b"") for source in self._unended], is_last=True)
        for file in (self._log, *self._own.values()):
            await file.close()

    def raise_if_lost(self) -> None:
        """What was meant for the user's own file is a result."""
        for file in self._own.values():
            if file.error:
                raise OSError(file.error.errno, file.error.strerror, str(file.path))

    def texts(self) -> tuple[str, str]:
        return str(self._streams[STDOUT]), str(self._streams[STDERR])
