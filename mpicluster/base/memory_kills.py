"""Tells the kernel's kill for memory from any other SIGKILL, by the count that a cgroup keeps."""

import math
import re
import time
from pathlib import Path

from . import files

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def count() -> int:
    """Return the kills in the nearest cgroup that counts them, but never of the whole machine."""
    membership = files.read_text(_MEMBERSHIP) or ""
    groups = dict(re.findall(r"^\d+:([^:]*):/(.*)$", membership, re.M))
    if "memory" in groups:  # cgroup v1
        controller, name = "memory", "memory.oom_control"
    else:
        controller, name = "", "memory.events"
    own = Path(groups.get(controller, ""))
    for group in (own, *own.parents[:-1]):
        text = files.read_text(_ROOT / controller / group / name) or ""
        match = re.search(r"^oom_kill (\d+)", text, re.M)
        if match:
            return int(match[1])
    return 0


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
