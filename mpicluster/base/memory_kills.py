"""Tells the kernel's kill for memory from any other SIGKILL, by the count that a cgroup keeps."""

import math
import re
import time
from pathlib import Path

from . import files

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def count() -> int:
    """Of the nearest cgroup that counts, but never of the whole machine."""
    groups = dict(re.findall(r"^\d+:([^:]*):/(.*)$", files.read_text(_MEMBERSHIP) or "", re.M))
    controller, name = ("memory", "oom_control") if "memory" in groups else ("", "events")
    own = Path(groups.get(controller, ""))
    for group in (own, *own.parents[:-1]):
        text = files.read_text(_ROOT / controller / group / f"memory.{name}") or ""
        if match := re.search(r"^oom_kill (\d+)", text, re.M):
            return int(match[1])
    return 0


class RecentKills:
    """`look` must be called every second or so."""

    def __init__(self) -> None:
        self._count, self._noticed_at = count(), -math.inf

    def look(self) -> None:
        if (now := count()) > self._count:
            self._count, self._noticed_at = now, time.monotonic()

    def is_any_since(self, moment: float) -> bool:
        self.look()
        return self._noticed_at > moment
