"""The log of what happened to tasks: one event on each line, in format 1.

Each head appends to a file of its own. Events are stored as arrays, so add fields only at the end,
with a default.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..base import files
from ..base.notices import warn_once
from ..base.states import StrEnum
from ..base.units import count, format_clock, format_memory

#: In a head's folder: the log. In the folder of any job: the tasks' own output.
EVENTS, OUTPUT = "tasks.jsonl", "output"


class AttemptState(StrEnum):
    RUNNING = "running"
    DONE = "done"
    REUSED = "reused"
    FAILED = "failed"
    CUT_SHORT = "cut short"


class Unexplained(StrEnum):
    """The errors of attempts that the head saw cut short before it could know the cause."""

    HEAD_LOST = "its head's job was ended"
    JOB_LOST = "its job was lost"
    WORKER_LOST = "its worker was lost"
    RESTARTED = "it had to start again"


class TaskNeeds(NamedTuple):
    """What one attempt of a task asked for. Memory is bytes, and the timeout seconds."""

    pool: str | None = None
    ranks: int | None = None
    cores: int | None = None
    memory: int | None = None
    gpus: float | None = None
    timeout: float | None = None

    def __str__(self) -> str:
        words = []
        if self.ranks and self.ranks > 1:
            words.append(count(self.ranks, "rank"))
        if self.cores:
            words.append(count(self.cores, "core"))
        if self.memory:
            words.append(format_memory(self.memory))
        if self.gpus:
            words.append(f"{self.gpus:g} GPU" if self.gpus <= 1 else f"{self.gpus:g} GPUs")
        if self.timeout:
            words.append(f"timeout {format_clock(self.timeout)}")
        if self.pool:
            words.append(f"pool {self.pool}")
        return ", ".join(words)


class _Event(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Attempt(_Event, tag="attempt"):
    """How an attempt stands. It replaces that of the same key, if that one is still running."""

    key: str
    call: str
    #: The name of its function or program.
    kind: str
    state: AttemptState
    #: The number of its job within the cluster.
    job: int | None = None
    node: str | None = None
    start: float | None = None
    seconds: float | None = None
    needs: TaskNeeds | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    #: Relative to the cluster's folder.
    log: str | None = None
    error: str | None = None
    traceback: str | None = None
    #: Whether another attempt is to follow. If None, one follows only an attempt that is cut short.
    runs_again: bool | None = None


class GivenUp(_Event, tag="given up"):
    """The head has failed a task: after its last attempt was cut short, or before any."""

    key: str
    call: str
    kind: str
    error: str


class Summed(_Event, tag="summed"):
    """Tasks that have succeeded since the last such event, and have no record of their own."""

    #: For each kind, the number of tasks and their seconds.
    pieces: dict[str, tuple[int, float]] = {}
    beyond_cap: dict[str, tuple[int, float]] = {}
    #: Events that could not be stored, as on a full disk.
    lost: int = 0


Event = Attempt | GivenUp | Summed
_encoder, _decoder = msgspec.json.Encoder(), msgspec.json.Decoder(Event)


class Writer:
    def __init__(self, folder: Path) -> None:
        self._path, self._size = folder / EVENTS, 0

    def append(self, events: Sequence[Event]) -> None:
        """After an OSError, call it again with the same events first: they overwrite their part."""
        data = _encoder.encode_lines(events)
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(self._size)
            file.write(data)
        self._size += len(data)


class Reader:
    def __init__(self, folder: Path) -> None:
        self._path, self._offset = folder / EVENTS, 0

    def new_events(self) -> Iterator[Event]:
        """Yield the events that were stored since the last call."""
        if EVENTS not in files.names(self._path.parent):
            return
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):  # it is still being written, or its head was killed
                    return
                self._offset += len(line)
                try:
                    yield _decoder.decode(line)
                except ValueError:
                    warn_once(f"skipped: {self._path} has damaged lines")
