"""Measures what one node's share of a job uses: its workers, and the programs that tasks run."""

import re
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
        self.cpu_seconds = 0.0

    def sample(self) -> None:
        """A process that has ended lives on in the CPU times of its parent."""
        rank, memory, cpu_seconds = psutil.Process(), 0, 0.0
        for process in (rank, *rank.children(recursive=True)):
            with suppress(psutil.Error):
                cpu_seconds += sum(process.cpu_times()[:4])
                memory += _peak(process)
        self.peak_memory = max(self.peak_memory, memory)
        self.cpu_seconds = max(self.cpu_seconds, cpu_seconds)
