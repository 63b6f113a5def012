"""Tells the kernel's kill for memory from any other SIGKILL, by the count that a cgroup keeps."""

import math
import re
import time
from collections.abc import Callable
from pathlib import Path

from . import files

_PROCESSES, _ROOT = Path("/proc"), Path("/sys/fs/cgroup")


def _kills_in(path: Path) -> int | None:
    match = re.search(r"^oom_kill (\d+)", files.read_kernel_text(path), re.M)
    return int(match[1]) if match else None


def counter(pid: int | str = "self") -> Callable[[], int]:
    """Gives the kills in the nearest cgroup of that process that counts them, but never those of
    the whole machine."""
    membership = files.read_kernel_text(_PROCESSES / str(pid) / "cgroup")
    groups = dict(re.findall(r"^\d+:([^:]*):/(.*)$", membership, re.M))
    if "memory" in groups:  # cgroup v1
        controller, name = "memory", "memory.oom_control"
    else:
        controller, name = "", "memory.events"
    own = Path(groups.get(controller, ""))
    paths = (_ROOT / controller / group / name for group in (own, *own.parents[:-1]))
    path = next((path for path in paths if _kills_in(path) is not None), None)
    return lambda: (_kills_in(path) or 0) if path else 0


def count() -> int:
    return counter()()


class RecentKills:
    """Notes when the count last rose. `look` must be called every second or so."""

    def __init__(self) -> None:
        self._count = count()
        self._noticed_at = -math.inf

    def look(self) -> None:
        kills = count()
        if kills > self._count:
            self._count = kills
            self._noticed_at = time.monotonic()

    def is_any_since(self, moment: float) -> bool:
        self.look()
        return self._noticed_at > moment
