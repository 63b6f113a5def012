"""Measures what one node's workers use."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil


def _peak(process: psutil.Process) -> int:
    """The kernel's high-water mark also catches a spike between two samples."""
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        if match := re.search(r"VmHWM:\s*([0-9]+) kB", status):
            return int(match[1]) * 1024
    return int(process.memory_info().rss)


class Meter:
    def __init__(self) -> None:
        self.peak_memory = 0
        self._cpu_seconds: dict[int, float] = {}

    @property
    def cpu_seconds(self) -> float:
        return sum(self._cpu_seconds.values())

    def sample(self, workers: Iterable[int]) -> None:
        memory = 0
        for pid in (os.getpid(), *workers):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                memory += _peak(process)
                self._cpu_seconds[pid] = sum(process.cpu_times()[:4])
        self.peak_memory = max(self.peak_memory, memory)
