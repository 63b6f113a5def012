"""What a worker and a server of functions say to each other, beside a call's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Setting(NamedTuple):
    path: Sequence[str]
    cwd: str
    cpus: Sequence[int]
    function: bytes
    #: The file of a detached run's frozen modules.
    modules: str | None = None


class Reply(NamedTuple):
    value: Any = None
    #: Pickled.
    error: bytes | None = None
    #: The function was not called, as an earlier one has left a message unreceived.
    is_stale: bool = False
    #: It must serve no other call.
    is_spoiled: bool = False
    module_stamps: Mapping[str, int | None] = {}
    cpu_seconds: float = 0
    peak_memory: int = 0
    #: What it holds now.
    memory: int = 0
